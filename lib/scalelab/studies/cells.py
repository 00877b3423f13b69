"""Runs a notebook's cells in this process, with no Jupyter: all of them, or for `open_study` one at a time."""

import ast
import linecache
from collections.abc import Mapping
from functools import partial
from typing import Any

from scalelab.errors import BadInput
from scalelab.report import notebooks
from scalelab.results import paths
from scalelab.results.arguments import refuse_unknown
from scalelab.results.paths import STUDIES
from scalelab.results.run import current_run
from scalelab.studies.digests import definitions, digest
from scalelab.studies.parameters import watch
from scalelab.studies.study import Study


def new_namespace() -> dict[str, Any]:
    """What is defined under this name travels to workers whole, as it does from a kernel."""
    return {"__name__": "__main__", "In": [], "display": print}


def run_cell(source: str, namespace: dict[str, Any], only: list[ast.stmt] | None = None) -> None:
    """Run a cell, or only some of its statements."""
    code, file = notebooks.plain_python(source), f"<cell {digest(source)}>"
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
    notebook, given = notebooks.read_notebook(paths.NOTEBOOKS / f"{study}.ipynb"), dict(parameters or {})
    if in_notebook := "In" in given:
        given = {name: given[name] for name in _latest_parameters(given["In"]) if name in given}
    refuse_unknown(given, list(notebooks.declared(notebook)), study)
    others = [name for name, value in given.items() if value is not None and name not in ("profile", "stored")]
    if given.get("stored") and others and not current_run():
        raise BadInput(f"stored measures nothing, so it does not go with {', '.join(others)}.")
    opened = _defined(notebook, given)
    if in_notebook and isinstance(parameters, dict):
        opened._checks.append(watch(parameters, {}))
    return opened


def _defined(notebook: notebooks.Notebook, given: dict[str, Any]) -> Study:
    """Run what stands above the first experiment, and from there on only the definitions."""
    namespace: dict[str, Any] = new_namespace() | {"_defining": True}
    sources = [cell["source"] for cell in notebooks.code_cells(notebook)]
    first = next(at for at, source in enumerate(sources) if "@study.experiment" in source)
    for at, source in enumerate(sources):
        run_cell(source, namespace, None if at < first else definitions(source))
        if notebooks.HEADING.match(source):
            namespace |= {"stored": None} | given
    del namespace["_defining"]
    study: Study = namespace["study"]
    runners = {name: cell.source for name, cell in study._experiments.cells.items()}
    runners["the claims"] = "\n".join(source for source in sources if ".claim(" in source)
    study._shipped = {name: partial(run_cell, source, namespace) for name, source in runners.items()}
    return study


def _latest_parameters(history: list[str]) -> list[str]:
    """Of the latest parameters cell and of papermill's after it, so that a misspelt one counts until it is mended."""
    names: list[str] = []
    for cell in (cell for cell in reversed(history) if notebooks.HEADING.match(cell)):
        names += [name for name, _ in notebooks.assignments(cell)]
        if not cell.startswith("# Parameters\n"):
            break
    if not names:
        raise BadInput("Run the parameters cell first. Its first line must begin with “# Parameters”.")
    return names
