"""Runs a notebook into an output folder: its result alone, or with papermill its page too."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from scalelab.errors import BadInput
from scalelab.report import needs_jupyter
from scalelab.report.notebooks import Notebook, Summary, new_cell, read_notebook, study_name, with_parameters
from scalelab.results.format import Result, load_result, save_result
from scalelab.results.paths import NOTEBOOKS, STUDIES, PathLike, expanded
from scalelab.results.privacy import shareable
from scalelab.results.run import NotebookRun, inside_a_run, running
from scalelab.results.words import machine_line
from scalelab.studies.cells import run_cells
from scalelab.studies.verdicts import MOST_SENTENCES, has_own, verdict

UNFINISHED = ".unfinished"


@dataclass
class NotebookTask:
    name: str  # the study's, as far as it is known before the notebook runs
    notebook: Notebook
    home: Path = NOTEBOOKS  # the notebook's folder, whose modules it can import
    values: dict[str, Any] = field(default_factory=dict)
    stored: Path | None = None  # a result, or its folder, to show instead of measuring
    fresh: bool = False  # not to resume a stopped run

    @property
    def folder(self) -> Path:
        """A notebook runs in its own folder, as in Jupyter. A shipped one runs where the user is."""
        return Path.cwd() if self.home == NOTEBOOKS else self.home

    def measure(self, out: Path) -> str:
        """Write the result file. Returns its path."""
        _, result = self._run(run_cells, out)
        if not result:
            raise BadInput(f"{self.name} has no @study.experiment, so there is nothing to measure.")
        return str(out / f"{self.name}.json")

    def report(self, out: Path, kernel: Any = None) -> str:
        """Write the result file and the page. Returns the answer. Only the shipped notebooks share a `kernel`."""
        from scalelab.report.execute import execute
        from scalelab.report.pages import write_page

        notebook, result = self._run(partial(execute, kernel=kernel if self.home == NOTEBOOKS else None), out)
        summary = _summary(result, notebook) if result else Summary(name=self.name)
        shown = shareable(self.values) | {"stored": self.stored and f"{self.name}.json"}
        write_page(with_parameters(notebook, shown), out, summary)
        return " ".join([f"{self.name}:", summary.answer, *summary.cautions, "\n"])

    def _run(self, run: Callable[[Notebook, Path], Any], out: Path) -> tuple[Any, Result | None]:
        """Nothing in `out` is replaced until the whole notebook has run."""
        _refuse_to_replace(self.name, out)
        stored = self.stored and str(self.stored.resolve())
        imports = os.pathsep.join(filter(None, [str(self.home), os.environ.get("PYTHONPATH")]))
        with (
            TemporaryDirectory(prefix="scalelab-") as folder,
            patch.dict(os.environ, PYTHONPATH=imports),
            patch("sys.path", [str(self.home), *sys.path]),
            running(NotebookRun(folder, str(out.resolve() / UNFINISHED), stored or "", self.fresh)),
        ):
            executed = run(with_parameters(self.notebook, self.values | {"stored": stored}), self.folder)
            results = {file.stem: load_result(file) for file in Path(folder).glob("*.json")}
        for name, result in results.items():
            save_result(result, out / f"{name}.json")
            if self.name not in results:
                self.name = name
        return executed, results.get(self.name)


def task_of_file(path: Path) -> NotebookTask:
    notebook = read_notebook(path)
    return NotebookTask(study_name(notebook) or path.stem, notebook, path.resolve().parent)


def task_of_result(result: Result) -> NotebookTask:
    """The shipped notebook, or else one of general views. The code that a result holds is shown, and never run."""
    if result.study in STUDIES:
        return task_of_file(NOTEBOOKS / f"{result.study}.ipynb")
    opening = f"from scalelab import Study\n\nstudy = Study({result.study!r}, globals())\nstudy"
    sources = [opening, *(f"study.run({name!r})" for name in result.experiments)]
    return NotebookTask(result.study, Notebook(cells=[new_cell(source) for source in sources]))


def _refuse_to_replace(name: str, out: Path) -> None:
    """A study of the user's may share its name with other files of theirs."""
    for suffix, sign in {"json": b'"scalelab"', "html": b"scalelab</title>"}.items():
        file = out / f"{name}.{suffix}"
        if name not in STUDIES and file.is_file() and sign not in file.read_bytes()[:2000]:
            raise BadInput(f"{file} is not scalelab's, and stays. Choose another output folder or study name.")


def _summary(result: Result, notebook: Notebook) -> Summary:
    """A study without a verdict of its own leads with the first comparisons that its notebook makes."""

    def said(role: str) -> list[str]:
        shown = [each for cell in notebook.cells for each in cell.outputs if each.get("metadata") == {"scalelab": role}]
        return list(dict.fromkeys(line for each in shown for line in each["data"]["text/plain"].splitlines()))

    answer, cautions = verdict(result)
    if not has_own(result):
        answer = " ".join(said("comparison")[:MOST_SENTENCES]) or answer
    return Summary(
        kind="A scalelab study",
        name=result.study,
        answer=answer,
        cautions=cautions + said("caution"),
        profile=result.profile,
        mine=result.parameters.get("mine", ""),
        measured_at=result.measured_at,
        machine=machine_line(result.machine),
    )


def report_result(result: Result, folder: PathLike, saved: str = "") -> Path:
    """The page of a result that is in memory, from the notebook `saved` if that is the study's."""
    out = expanded(folder)
    page = out / f"{result.study}.html"
    if inside_a_run(page):
        return page
    _refuse_to_replace(result.study, out)
    task = task_of_result(result)
    with suppress(BadInput):
        own = task_of_file(Path(saved))
        if own.name == result.study:
            task = own
    task.stored = out / f"{result.study}.json"
    save_result(result, task.stored)
    needs_jupyter()
    from scalelab.report.pages import write_index

    task.report(out)
    write_index(out, {})
    return page


def forget_unfinished(tasks: list[NotebookTask], out: Path) -> None:
    """Remove what a stopped run of these tasks left to resume from."""
    measured = [task.name for task in tasks if not task.stored]
    for checkpoint in (out / UNFINISHED).glob("*.json"):
        if checkpoint.stem.rpartition(".")[0] in measured:
            checkpoint.unlink()
    with suppress(OSError):  # other studies still have theirs
        (out / UNFINISHED).rmdir()
