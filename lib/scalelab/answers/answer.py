"""What the tools' answers share: each is text, JSON, a file and a page."""

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, get_args

from scalelab.errors import BadInput
from scalelab.report import display, needs_jupyter
from scalelab.report.notebooks import Action, Summary, read_notebook, with_parameters
from scalelab.results.findings import Finding, Severity
from scalelab.results.format import Stored, save_result
from scalelab.results.paths import NOTEBOOKS, PathLike, expanded
from scalelab.results.run import NotebookRun, inside_a_run, running


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def by_severity(findings: list[Finding]) -> list[Finding]:
    """Problems first. Within a severity, the order stays."""
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def aligned(rows: list[list[str]], justify: Callable[[str, int], str]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  ".join(map(justify, cells, widths)).rstrip() for cells in rows]


def actions_of(findings: list[Finding], step_s: float) -> list[Action]:
    """The problems, and whatever else has a remedy that was timed."""
    return [
        Action(ids=[each.id], what=each.message, how=each.remedy, gain=step_s / (each.step_s_after or math.inf))
        for each in findings
        if each.remedy and (each.severity == "problem" or 0 < (each.step_s_after or 0) < step_s)
    ]


class Answer:
    """Print it, or let a notebook show it."""

    STORED: ClassVar[type[Stored]]
    PARTS: ClassVar[tuple[str, ...]]  # each has a method _show_PART

    def __init__(self, result: Any) -> None:
        self.result = result

    def as_dict(self) -> dict[str, Any]:
        """What the command prints with --json."""
        raise NotImplementedError

    def _heading(self) -> tuple[str, str, str]:
        """A page's kind, title and answer."""
        raise NotImplementedError

    def _actions(self) -> list[Action]:
        """For the index of a report."""
        return []

    def save(self, path: PathLike) -> None:
        """Write the result file, which `load_answer` reads."""
        save_result(self.result, path)

    def report(self, folder: PathLike) -> Path:
        """Write the result file, and the page and notebook that show it. Returns the page's path."""
        name = self.result.study
        out = expanded(folder)
        page = out / f"{name}.html"
        if inside_a_run(page):
            return page
        self.save(out / f"{name}.json")
        page.unlink(missing_ok=True)  # an earlier page would pass for this one
        needs_jupyter()
        from scalelab.report.execute import execute
        from scalelab.report.pages import write_index, write_page

        notebook = with_parameters(read_notebook(NOTEBOOKS / f"{name}.ipynb"), {"stored": f"{name}.json"})
        with running(NotebookRun()):
            notebook = execute(notebook, out)
        kind, title, answer = self._heading()
        has_index = (out / "index.html").exists()
        summary = Summary(name=name, kind=kind, title=title, answer=answer, tool=True, actions=self._actions())
        summary.script = getattr(self.result, "parameters", {}).get("script", "")
        write_page(notebook, out, summary, has_index)
        if has_index:
            write_index(out, {})
        return page

    def show(self, part: str | None = None) -> None:
        """In a notebook, show "answer", one of `PARTS`, or all of them."""
        parts = ["answer", *self.PARTS]
        if part and part not in parts:
            raise BadInput(f"There is no part {part!r}. There are {', '.join(parts)}.")
        for each in [part] if part else parts:
            getattr(self, f"_show_{each}")()

    def _show_answer(self) -> None:
        display.show_html(display.box(self._heading()[2]), str(self))

    def _show_command(self) -> None:
        """For a tool that runs one."""
        command = self.result.parameters.get("command")
        if command:
            display.show_html(display.code(f"$ {command}"), command)

    def _ipython_display_(self) -> None:
        self.show()

    def __repr__(self) -> str:
        return str(self)
