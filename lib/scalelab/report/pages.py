"""Writes an executed notebook as a page, and the index over a folder's pages."""

import hashlib
import itertools
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from nbconvert.filters import markdown2html

from scalelab.errors import BadInput
from scalelab.report.notebooks import Notebook, read_notebook
from scalelab.results.format import in_order, write_atomically
from scalelab.results.paths import STUDIES
from scalelab.results.privacy import hide_secrets, scrub

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("scalelab.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
TEMPLATES.filters["markdown"] = lambda text: Markup(markdown2html(text))


def outputs(notebook: Notebook) -> list[dict[str, Any]]:
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def _digest(notebook: Notebook) -> str:
    return hashlib.sha256(json.dumps([cell["source"] for cell in notebook["cells"]]).encode()).hexdigest()[:16]


def _is_output(file: Path) -> bool:
    """Whether scalelab wrote this notebook, and nobody has edited it. The first release did not sign them."""
    with suppress(BadInput, LookupError, AttributeError):
        notebook = read_notebook(file)
        unsigned = "injected-parameters" in str([cell["metadata"] for cell in notebook["cells"]])
        as_run = unsigned and all(cell.get("execution_count", 1) for cell in notebook["cells"]) and _digest(notebook)
        return notebook["metadata"]["scalelab"].get("digest", as_run) == _digest(notebook)
    return False


def _index_is_ours(out: Path) -> bool:
    return not (index := out / "index.html").exists() or b"<title>scalelab report</title>" in index.read_bytes()


def write_page(notebook: Notebook, name: str, out: Path, summary: dict[str, Any], index: bool = True) -> Path:
    """Write NAME.html and NAME.ipynb. A notebook of that name that is the user's stays, and ours gets another name."""
    notebook = json.loads(hide_secrets(json.dumps(notebook, ensure_ascii=False)))
    names = itertools.chain([f"{name}.ipynb"], (f"{name}.output-{number}.ipynb" for number in itertools.count(1)))
    file = next(out / each for each in names if not os.path.lexists(out / each) or _is_output(out / each))
    if file.stem != name:
        print(f"{out / name}.ipynb is yours, so the notebook with outputs is {file.name}.", file=sys.stderr)
    cells, title = [dict(cell) for cell in notebook["cells"]], name
    first = next((cell for cell in cells if cell["cell_type"] == "markdown"), {"source": ""})
    if heading := re.match(r"\s*# +(.+)", first["source"]):
        title, first["source"] = heading[1], "" if summary.get("tool") else first["source"][heading.end() :]
    summary = {"title": title, "name": name, "notebook": file.name} | summary
    notebook["metadata"]["scalelab"] = summary | {"digest": _digest(notebook)}
    page = TEMPLATES.get_template("page.html").render(cells=cells, index=index and _index_is_ours(out), **summary)
    write_atomically(file, json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")
    write_atomically(out / f"{name}.html", page)
    return out / f"{name}.html"


def write_index(out: Path, failures: dict[str, str]) -> Path | None:
    """It is built from the notebooks in `out`, so it holds earlier runs too, and agrees with their pages."""
    if not _index_is_ours(out):
        print(f"{out / 'index.html'} is not scalelab's, so it stays, and there is no index.", file=sys.stderr)
        return None
    entries: dict[str, dict[str, Any]] = {}
    for file in sorted(out.glob("*.ipynb"), key=_is_output):  # an unedited output is the latest, and comes last
        with suppress(BadInput, LookupError):
            notebook = read_notebook(file)
            entry = {"name": file.stem, "title": file.stem, "notebook": file.name} | notebook["metadata"]["scalelab"]
            cells = sorted(notebook["cells"], key=lambda cell: "key-figure" not in cell["metadata"].get("tags", []))
            figures = [each for each in outputs({"cells": cells}) if "image/png" in each.get("data", {})]
            if (out / f"{entry['name']}.html").exists():
                entries[entry["name"]] = entry | {"figures": figures[:1]}
    for name, failure in failures.items():
        entries[name] = entries.get(name, {"name": name, "title": name}) | {"failure": scrub(failure)}
    absent = [study for study in STUDIES if study not in entries] if entries.keys() & set(STUDIES) else []
    page = TEMPLATES.get_template("index.html").render(entries=map(entries.get, in_order(entries)), absent=absent)
    write_atomically(out / "index.html", page)
    return out / "index.html"
