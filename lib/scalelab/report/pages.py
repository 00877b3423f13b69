"""Writes an executed notebook as a page, and the index over a folder's pages."""

import hashlib
import itertools
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from nbconvert.filters import markdown2html

from scalelab.errors import BadInput
from scalelab.report.display import TEMPLATES
from scalelab.report.notebooks import Action, Notebook, Summary, read_notebook
from scalelab.results.format import in_order, write_atomically
from scalelab.results.paths import STUDIES
from scalelab.results.privacy import hide_secrets, scrub
from scalelab.results.words import times

TEMPLATES.filters.update(markdown=markdown2html, scrub=scrub, times=times)
LEADING = ("tuning", "diagnosis", "rehearsal")  # the surest figures first


def _digest(notebook: Notebook) -> str:
    return hashlib.sha256(json.dumps([cell.source for cell in notebook.cells]).encode()).hexdigest()[:16]


def _is_output(file: Path) -> bool:
    """Whether scalelab wrote this notebook, and nobody has edited it."""
    with suppress(BadInput):
        notebook = read_notebook(file)
        return notebook.summary.digest == _digest(notebook)
    return False


def _index_is_ours(index: Path) -> bool:
    return not index.exists() or b"<title>scalelab report</title>" in index.read_bytes()


def write_page(notebook: Notebook, out: Path, summary: Summary, has_index: bool = True) -> None:
    """Write NAME.html and NAME.ipynb. A notebook of that name that is the user's stays, and ours gets another name."""
    file = out / f"{summary.name}.ipynb"
    numbers = itertools.count(1)
    while os.path.lexists(file) and not _is_output(file):
        file = out / f"{summary.name}.output-{next(numbers)}.ipynb"
    if file.stem != summary.name:
        print(f"{out / summary.name}.ipynb is yours, so the notebook with outputs is {file.name}.", file=sys.stderr)
    notebook = Notebook.model_validate_json(hide_secrets(notebook.as_text()))
    first = next((cell for cell in notebook.cells if cell.cell_type == "markdown"), None)
    heading = re.match(r"\s*# +(.+)", first.source) if first else None
    summary.title = summary.title or (heading[1] if heading else summary.name)
    summary.notebook = file.name
    summary.digest = _digest(notebook)
    notebook.summary = summary
    write_atomically(file, notebook.as_text())
    if first and heading:  # the page has a title of its own, and a tool's page needs no introduction
        first.source = "" if summary.tool else first.source[heading.end() :]
    index = has_index and _index_is_ours(out / "index.html")
    hidden = {"not-on-page", "built-in"} if summary.mine else {"not-on-page"}
    cells = [cell for cell in notebook.cells if hidden.isdisjoint(cell.metadata.tags)]
    has_key = any("key-figure" in cell.metadata.tags for cell in cells) and not summary.tool
    page = TEMPLATES.get_template("page.html").render(
        summary, cells=cells, index=index, key_figure=has_key and notebook.key_figure
    )
    write_atomically(out / f"{summary.name}.html", page)


def _ranked(tools: list[Summary]) -> list[tuple[Action, Summary]]:
    """The largest gain first. What an earlier page answers for the same script is not said again."""
    actions: list[tuple[Action, Summary]] = []
    for tool in tools:
        answered = {name for action, other in actions if other.script == tool.script for name in action.ids}
        actions += [(action, tool) for action in tool.actions if answered.isdisjoint(action.ids)]
    return sorted(actions, key=lambda each: -each[0].gain)


def write_index(out: Path, failures: dict[str, str]) -> Path:
    """It is built from the notebooks in `out`, so it holds earlier runs too. Returns what the reader should open."""
    index = out / "index.html"
    if not _index_is_ours(index):
        print(f"{index} is not scalelab's, so it stays, and there is no index.", file=sys.stderr)
        return out
    pages = {}
    for file in sorted(out.glob("*.ipynb"), key=_is_output):  # an unedited output is the latest, and comes last
        with suppress(BadInput):
            notebook = read_notebook(file)
            if (out / f"{notebook.summary.name}.html").exists():
                pages[notebook.summary.name] = notebook
    tools = {name: pages[name].summary for name in LEADING if name in pages}
    names = list(dict.fromkeys([*tools, *in_order(pages | failures)]))
    absent = [study for study in STUDIES if study not in names] if set(names) & set(STUDIES) and not tools else []
    page = TEMPLATES.get_template("index.html").render(
        names=names, pages=pages, failures=failures, absent=absent, tools=tools, actions=_ranked(list(tools.values()))
    )
    write_atomically(index, page)
    return index
