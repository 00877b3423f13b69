"""Runs a notebook into an output folder: its result alone, or with papermill its page too."""

import os
import sys
import tempfile
import traceback
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from scalelab.errors import BadInput, RunFailed
from scalelab.report import needs_jupyter, notebooks
from scalelab.results import paths
from scalelab.results.format import Result, load_result, save_result
from scalelab.results.privacy import shareable
from scalelab.results.run import Run, inside_a_run, running
from scalelab.results.words import machine_line
from scalelab.studies import cells, digests, verdicts

UNFINISHED = ".unfinished"


class Task(NamedTuple):
    name: str  # the study's, as far as it is known before the notebook runs
    notebook: notebooks.Notebook
    home: Path  # the notebook's folder, whose modules it can import
    folder: Path  # where it runs
    values: dict[str, Any]
    stored: Path | None = None  # a result, or its folder, to show instead of measuring


def task_of_file(path: Path) -> Task:
    """A notebook runs in its own folder, as in Jupyter. A shipped one runs where the user is."""
    notebook, home = notebooks.read_notebook(path), path.resolve().parent
    folder = Path.cwd() if home == paths.NOTEBOOKS else home
    return Task(notebooks.study_name(notebook) or path.stem, notebook, home, folder, {})


def task_of_result(result: Result) -> Task:
    """The shipped notebook, or else one of general views. The code that a result holds is shown, and never run."""
    if (shipped := paths.NOTEBOOKS / f"{result.study}.ipynb").exists():
        return task_of_file(shipped)
    opening = f"from scalelab import Study\n\nstudy = Study({result.study!r}, globals())\nstudy"
    sources = ["# Parameters\nstored = None", opening, *(f"study.run({name!r})" for name in result.experiments)]
    return Task(result.study, {"cells": list(map(notebooks.new_cell, sources))}, paths.NOTEBOOKS, Path.cwd(), {})


def _run_cells(notebook: notebooks.Notebook, folder: Path) -> None:
    from scalelab.timing.pool import worker_pool

    namespace, modules = cells.new_namespace(), set(sys.modules)
    with chdir(folder), redirect_stdout(sys.stderr), worker_pool():
        try:
            for number, cell in enumerate(notebooks.code_cells(notebook), 1):
                if notebooks.plain_python(cell["source"]) != cell["source"]:
                    print(f"Code cell {number}: its lines with % or ! need Jupyter, and are left out.")
                cells.run_cell(cell["source"], namespace)
        except (BadInput, RunFailed):
            raise
        except Exception as error:
            trace = traceback.format_exception(error)
            own = next((at for at, text in enumerate(trace) if '"<cell ' in text), 0)
            raise RunFailed(f"Its notebook stopped at code cell {number}:\n{''.join(trace[own:])}") from None
        finally:  # the next notebook may have a model.py of its own
            for name in {file.removesuffix(".py") for file in digests.own_modules()} - modules:
                del sys.modules[name]


def refuse_to_replace(name: str, out: Path) -> None:
    """A study of the user's may share its name with other files of theirs."""
    for file, sign in ((out / f"{name}.json", b'"scalelab"'), (out / f"{name}.html", b"scalelab</title>")):
        if name not in paths.STUDIES and file.is_file() and sign not in file.read_bytes()[:2000]:
            raise BadInput(f"{file} is not scalelab's, and stays. Choose another output folder or study name.")


def run_task(task: Task, out: Path, page: bool, fresh: bool = False) -> tuple[str, str]:
    """Returns the study's name and its answer. Nothing in `out` is replaced until the whole notebook has run."""
    refuse_to_replace(task.name, out)
    source = str(task.stored.resolve()) if task.stored else ""
    values = task.values | {"stored": source or None}
    notebook = notebooks.with_parameters(task.notebook, values)
    imports = os.pathsep.join(filter(None, [str(task.home), os.environ.get("PYTHONPATH")]))
    with (
        tempfile.TemporaryDirectory(prefix="scalelab-") as folder,
        patch.dict(os.environ, PYTHONPATH=imports),
        patch.object(sys, "path", [str(task.home), *sys.path]),
        running(Run(folder, str(out.resolve() / UNFINISHED), source, fresh)),
    ):
        if page:
            from scalelab.report.execute import execute

            notebook = execute(notebook, task.folder)
        else:
            _run_cells(notebook, task.folder)
        results = sorted(map(load_result, Path(folder).glob("*.json")), key=lambda each: each.study != task.name)
    if not page and not any(result.experiments for result in results):
        raise BadInput(f"{task.name} has no @study.experiment, so there is nothing to measure.")
    for result in results:
        save_result(result, out / f"{result.study}.json")
    name = results[0].study if results else task.name
    if not page:
        return name, str(out / f"{name}.json")
    from scalelab.report.pages import write_page

    summary = _summary(results[0], notebook) if results else {"kind": "A notebook"}
    shown = shareable(values) | {"stored": f"{name}.json" if source else None}
    write_page(notebooks.with_parameters(notebook, shown), name, out, summary)
    return name, " ".join([f"{name}:", summary.get("answer", ""), *summary.get("cautions", []), "\n"])


def _summary(result: Result, notebook: notebooks.Notebook) -> dict[str, Any]:
    """A study without a verdict of its own leads with the first comparisons that its notebook makes."""
    from scalelab.report.pages import outputs

    def said(role: str) -> list[str]:
        marked = [each for each in outputs(notebook) if each.get("metadata", {}).get("scalelab") == role]
        return list({line: 0 for each in marked for line in each["data"]["text/plain"].splitlines()})

    answer, cautions = verdicts.verdict(result)
    own = "" if verdicts.has_own(result) else " ".join(said("comparison")[: verdicts.MOST_SENTENCES])
    summary = {"kind": "A scalelab study", "answer": own or answer, "cautions": cautions + said("caution")}
    return summary | result.model_dump(include={"measured_at", "profile"}) | {"machine": machine_line(result.machine)}


def report_result(result: Result, folder: paths.PathLike, saved: str | None = None) -> Path:
    """The page of a result that is in memory, from the notebook `saved` if that is the study's."""
    if inside_a_run(page := (out := paths.expanded(folder)) / f"{result.study}.html"):
        return page
    refuse_to_replace(result.study, out)
    save_result(result, stored := out / f"{result.study}.json")
    needs_jupyter()
    from scalelab.report.pages import write_index

    task = task_of_result(result)
    with suppress(BadInput):
        task = own if saved and (own := task_of_file(Path(saved))).name == result.study else task
    run_task(task._replace(stored=stored), out, page=True)
    write_index(out, {})
    return page
