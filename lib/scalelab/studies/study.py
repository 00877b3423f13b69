"""What a notebook calls: opens a study, measures or loads each experiment, and shows it."""

import ast
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from scalelab import __version__
from scalelab.analysis.verdict import verdict
from scalelab.errors import BadInput
from scalelab.report import display
from scalelab.results import paths
from scalelab.results.findings import busy_machine
from scalelab.results.format import Result, load_result, save_result
from scalelab.results.table import table
from scalelab.results.words import machine_line
from scalelab.studies.catalog import module_of

PARAMETERS_HEADING = "# Parameters"  # begins a notebook's own parameters cell, and the one that papermill adds


def load_study(path: Path, study: str) -> Result:
    """A stored result, or a folder's, refused unless it is the whole of `study`."""
    result = load_result(path / f"{study}.json" if path.is_dir() else path)
    if result.study != study:
        raise BadInput(f"{path} holds a result of {result.study!r}, not of {study}.")
    if missing := [name for name in module_of(study, "analysis").SECTIONS if name not in result.experiments]:
        raise BadInput(f"{path} is unfinished: it lacks {', '.join(missing)}.")
    return result


def open_study(study: str, parameters: Mapping[str, Any] | None = None) -> "Study":
    """Check a study's parameters, and measure nothing yet. In a notebook, pass `globals()`.

    Beside the study's own parameters, `profile` sets their defaults, and `stored` names a result file to show instead.
    """
    given = _from_cells(parameters) if parameters and "get_ipython" in parameters else dict(parameters or {})
    profile, stored = given.pop("profile", None) or "quick", given.pop("stored", None)
    if stored:
        if others := [name for name, value in given.items() if value is not None]:
            raise BadInput(f"stored measures nothing, so it does not go with {', '.join(others)}.")
        return Study(load_study(paths.located(stored), study), None)
    from scalelab.studies.session import Session

    session = Session(study, profile, given)
    return Study(session.result, session)


def _from_cells(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that the latest parameters cells set, so that a misspelt one is noticed, not ignored."""
    names: list[str] = []
    for cell in reversed(namespace["In"]):
        if cell.startswith(PARAMETERS_HEADING):
            assigned = [node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name)]
            names += [node.id for node in assigned if isinstance(node.ctx, ast.Store)]
            if cell.partition("\n")[0] != PARAMETERS_HEADING:  # the notebook's own; older runs of it do not count
                break
    if not names:
        raise BadInput(f"Run the parameters cell first. Its first line must begin with “{PARAMETERS_HEADING}”.")
    return {name: namespace[name] for name in names if name in namespace and not name.startswith("_")}


class Study:
    """Made by `open_study`."""

    def __init__(self, result: Result, session: Any) -> None:
        self.result, self._session = result, session
        self._analysis = module_of(result.study, "analysis")
        self._figures = module_of(result.study, "report.figures")

    @property
    def live(self) -> bool:
        """Whether this study measures, or shows a stored result."""
        return self._session is not None

    def run(self, experiment: str) -> None:
        """Measure an experiment, unless the result is a stored one, and show its figures and what they say."""
        if experiment not in self._analysis.SECTIONS:
            raise BadInput(f"There is no experiment {experiment!r}. There are {', '.join(self._analysis.SECTIONS)}.")
        if self.live:
            self._session.run(experiment)
        self._show(self.result, experiment)
        numbers = display.folded("The numbers", display.table_html(self.table(experiment)))
        display.show_html(numbers + self._source(experiment), "")
        wants_reference = getattr(self._figures, "wants_reference", lambda *_: False)
        if wants_reference(self.result, experiment):
            reference = load_study(paths.REFERENCE, self.result.study)
            text = f"A CPU cannot show all of this, so here is the stored run on {machine_line(reference.machine)}."
            display.show_html(display.box(text, display.AMBER, "GPU reference, not this machine."), text)
            self._show(reference, experiment)

    def _show(self, result: Result, experiment: str) -> None:
        own = result is self.result
        for index, panel in enumerate(self._figures.FIGURES[experiment](result)):
            display.show_panel(panel, key=own and (experiment, index) == self._figures.KEY)
        said = self._analysis.SECTIONS[experiment](result)
        busy = busy_machine({experiment: result.experiments[experiment]}, result.machine)
        html = display.bullets(said, display.BLUE if own else display.AMBER)
        display.show_html(html + "".join(map(display.finding_html, busy)), "\n".join(said))

    def _source(self, experiment: str) -> str:
        """The experiment's own function, read as text so that rendering needs no torch."""
        if self.result.scalelab != __version__:
            return ""
        source = (Path(__file__).parent / "studies" / f"{self.result.study.replace('-', '_')}.py").read_text("utf-8")
        [function] = [n for n in ast.parse(source).body if getattr(n, "name", "") == experiment.replace("-", "_")]
        code = escape(ast.get_source_segment(source, function) or "")
        return display.folded("The experiment's code", f"<pre>{code}</pre>")

    def table(self, experiment: str) -> pd.DataFrame:
        """One row per setting of an experiment that has been run."""
        if experiment not in self.result.experiments:
            raise BadInput(
                f"{experiment!r} has not been run. These have: {', '.join(self.result.experiments) or 'none'}."
            )
        return table(self.result.experiments[experiment])

    def _finish(self) -> None:
        for experiment in self._analysis.SECTIONS if self.live else []:
            self._session.need(experiment)

    def verdict(self) -> None:
        """Show the answer, and how each of the forum's answers fared. Measures any experiment that was skipped."""
        self._finish()
        found = verdict(self.result)
        display.show_html(display.verdict_html(found), found.answer)

    def save(self, path: str | Path) -> None:
        """Write the result file, which `scalelab report --from` renders. Measures any experiment that was skipped."""
        self._finish()
        save_result(self.result, Path(path))

    def _repr_html_(self) -> str:
        result = self.result
        values = pd.DataFrame({"parameter": list(result.parameters), "value": map(str, result.parameters.values())})
        lead = "This machine:" if self.live else f"Measured {result.measured_at} on:"
        return display.box(machine_line(result.machine), lead=lead) + display.folded(
            f"The parameters (profile {result.profile})", display.table_html(values)
        )

    def __repr__(self) -> str:
        return f"<Study {self.result.study}, profile {self.result.profile}>"
