"""`open_study`: a shipped notebook as a study whose experiments run one at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from scalelab.errors import BadInput
from scalelab.report.notebooks import HEADING, Notebook, declared, read_notebook
from scalelab.results.arguments import refuse_unknown
from scalelab.results.paths import NOTEBOOKS, STUDIES
from scalelab.results.run import current_run
from scalelab.studies.cells import new_namespace, run_cell
from scalelab.studies.lineage import definitions
from scalelab.studies.parameters import latest_names, watch
from scalelab.studies.study import CLAIMS, DEFINING, Study


def open_study(study: str, parameters: Mapping[str, Any] | None = None) -> Study:
    """Check a shipped study's parameters, and measure nothing yet. In a notebook, pass `globals()`.

    Beside the study's own parameters, `profile` sets their defaults, and `stored` names a result file to show instead.
    """
    refuse_unknown([study], STUDIES, "scalelab", "study")
    if not isinstance(parameters, Mapping | None):
        raise BadInput("parameters is a dict of values by name, or a notebook's globals().")
    given = dict(parameters or {})
    if "In" in given:
        own, injected = latest_names(given)
        if not own:
            raise BadInput("Run the parameters cell first. Its first line must begin with “# Parameters”.")
        given = {name: given.get(name) for name in own + injected}
    notebook = read_notebook(NOTEBOOKS / f"{study}.ipynb")
    refuse_unknown(given, declared(notebook), study)
    others = [name for name, value in given.items() if value is not None and name not in ("profile", "stored")]
    if given.get("stored") and others and not current_run().stored:
        raise BadInput(f"stored measures nothing, so it does not go with {', '.join(others)}.")
    opened = _defined(notebook, given)
    if isinstance(parameters, dict) and "In" in parameters:
        opened._changed_parameters = watch(parameters, {})
    return opened


def _defined(notebook: Notebook, given: dict[str, Any]) -> Study:
    """Run what stands above the first experiment, and from there on only the definitions."""
    namespace = new_namespace()
    sources = [cell.source for cell in notebook.code_cells]
    for source in sources:
        if "@study.experiment" in source:
            namespace[DEFINING] = True
        run_cell(source, namespace, definitions(source) if DEFINING in namespace else None)
        if HEADING.match(source):
            namespace |= given
    del namespace[DEFINING]
    study = namespace["study"]
    cells = {name: cell.source for name, cell in study._experiments.cells.items()}
    cells[CLAIMS] = "\n".join(source for source in sources if ".claim(" in source)
    study._shipped = {name: partial(run_cell, source, namespace) for name, source in cells.items()}
    return study
