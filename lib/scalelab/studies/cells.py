"""Runs a notebook's cells in this process, with no Jupyter: all of them, or for `open_study` one at a time."""

import ast
import linecache
from collections.abc import Mapping
from functools import partial
from typing import Any

from scalelab.errors import BadInput
from scalelab.report import notebooks
from scalelab.report.run import current_run
from scalelab.results import paths
from scalelab.results.arguments import refuse_unknown
from scalelab.results.paths import STUDIES
from scalelab.studies import inputs
from scalelab.studies import parameters as named
from scalelab.studies.study import Study


def new_namespace() -> dict[str, Any]:
    """What is defined under this name travels to workers whole, as it does from a kernel."""
    return {"__name__": "__main__", "In": [], "display": print}


def run_cell(source: str, namespace: dict[str, Any], only: list[ast.stmt] | None = None) -> None:
    """Run a cell, or only some of its statements."""
    code, file = notebooks.plain_python(source), f"<cell {inputs.digest(source)}>"
    linecache.cache[file] = len(code), None, [f"{line}\n" for line in code.splitlines()], file
    namespace["In"].append(source)
    exec(compile(code if only is None else ast.Module(only, []), file, "exec"), namespace)


def open_study(study: str, parameters: Mapping[str, Any] | None = None) -> Study:
    """Check a shipped study's parameters, and measure nothing yet. In a notebook, pass `globals()`.

    Beside the study's own parameters, `profile` sets their defaults, and `stored` names a result file to show instead.
    """
    refuse_unknown([study], list(STUDIES), "scalelab", "study")
    if not isinstance(parameters, Mapping | None):
        raise BadInput("parameters is a dict of values by name, or a notebook's globals().")
    notebook, given, outer = notebooks.read_notebook(paths.NOTEBOOKS / f"{study}.ipynb"), dict(parameters or {}), None
    if "In" in given and isinstance(outer := parameters, dict):
        given = {name: given[name] for name in _latest_parameters(given["In"]) if name in given}
    refuse_unknown(given, list(notebooks.declared(notebook)), study)
    others = [name for name, value in given.items() if value is not None and name not in ("profile", "stored")]
    if given.get("stored") and others and not current_run():
        raise BadInput(f"stored measures nothing, so it does not go with {', '.join(others)}.")

    namespace, runners = new_namespace() | {"_defining": True}, {}
    for cell in notebooks.code_cells(notebook):
        lines, opened = notebooks.statements(source := cell["source"]), namespace.get("study")
        before, defined = (
            set(opened._cells if opened else []),
            [isinstance(line, ast.FunctionDef | ast.ClassDef) for line in lines],
        )
        if before or "study.experiment" in source:  # from here on, what follows a cell's definitions would measure
            lines = (
                lines[: len(defined) - defined[::-1].index(True)]
                if any(defined)
                else [line for line in lines if isinstance(line, ast.Import | ast.ImportFrom)]
            )
        run_cell(source, namespace, lines)
        if cell in notebooks.parameter_cells(notebook):
            namespace |= {"stored": None} | given
        runners |= dict.fromkeys(set(opened._cells if opened else []) - before, partial(run_cell, source, namespace))
    del namespace["_defining"]
    namespace["study"]._runners = runners
    if isinstance(outer, dict):
        namespace["study"]._checks.append(named.watch(outer, {}))
    return namespace["study"]


def _latest_parameters(history: list[str]) -> list[str]:
    """Those of the latest parameters cell and of papermill's after it, so that a misspelt one counts until it is mended."""
    names: list[str] = []
    for cell in (cell for cell in reversed(history) if notebooks.HEADING.match(cell)):
        names += [name for name, _ in notebooks.assignments(cell)]
        if not cell.startswith("# Parameters\n"):
            break
    if not names:
        raise BadInput("Run the parameters cell first. Its first line must begin with “# Parameters”.")
    return names
