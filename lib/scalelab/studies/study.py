"""A study: a notebook's parameters, and the experiments that its cells measure or find stored."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from scalelab.errors import BadInput
from scalelab.report import display
from scalelab.report.views import Views
from scalelab.results import paths
from scalelab.results.arguments import refuse_unknown
from scalelab.results.findings import busy_machine
from scalelab.results.format import ANSWERS, Result, load_result, new_result, save_result
from scalelab.results.privacy import hide_secrets
from scalelab.results.run import Run, current_run
from scalelab.results.words import machine_line, sentences
from scalelab.studies import parameters, verdicts
from scalelab.studies.experiments import Cell, Experiments
from scalelab.timing.machine import describe_machine, worker_counts
from scalelab.timing.pool import keep_workers

NVML_ROUNDS, NVML_BLOCK_S = 4, 0.9  # NVML can describe only long blocks, so there are fewer of them
NAME = re.compile(rf"(?!(?:index|{'|'.join(ANSWERS)})$)\w[\w .+-]{{0,99}}", re.IGNORECASE)


def load_study(path: paths.PathLike, study: str) -> Result:
    """A stored result, or a folder's, refused unless it is of `study`."""
    path = paths.located(path)
    result = load_result(path / f"{study}.json" if path.is_dir() else path)
    if result.study != study:
        raise BadInput(f"{path} holds a result of {result.study!r}, not of {study}.")
    return result


class StudyViews(Views):
    def explain(self) -> None:
        """Show what no general view can of a shipped study's experiment, such as a fitted model. Otherwise, bars."""
        if not (own := getattr(verdicts.module_of(self.result.study), "EXPLAINED", {}).get(self.name)):
            self.bars()
        elif self.runs.points:
            self.say(*sentences(lambda: " ".join(own(self))))

    def and_reference(self) -> Iterator["StudyViews"]:
        """This experiment and then, for a shipped study on a CPU, the same from its stored GPU run."""
        study = "" if self.result.machine.gpus else verdicts.shipped_name(self.result.study)
        if not study or any(point.status != "skipped" for point in self.runs.points):
            yield self
        if study and (stored := load_study(paths.REFERENCE, study)):
            self.say(f"This needs a GPU to show in full, so a stored run on one {stored.machine.gpus[0].name} follows.")
            yield StudyViews(self.name, lambda: stored, "GPU reference:")


class Study:
    """Checks a notebook's parameters, and measures nothing yet. `namespace` is the notebook's `globals()`."""

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        if not (isinstance(name, str) and NAME.fullmatch(name) and isinstance(namespace, dict)):
            raise BadInput(f'Give Study a name for its files, as in Study("my-study", globals()), and not {name!r}.')
        self._namespace, run = namespace, current_run() or Run()
        self._given = {key: namespace[key] for key in parameters.names_in(namespace)}
        stored = self._given.pop("stored", None) or run.stored
        self.live = not stored
        if stored:
            self.result = load_study(stored, name)
        else:
            chosen = {key: self._given.get(key) or value for key, value in (("profile", "quick"), ("device", "auto"))}
            chosen = parameters.checked(chosen, parameters.COMMON, name)
            if run.results:  # they import torch while this process does
                keep_workers()
            self.result = new_result(name, chosen["profile"], {}, describe_machine(chosen["device"]))
        self.machine = self.result.machine
        self._experiments = Experiments(self.result, run if str(stored) == run.stored else Run())
        self._shipped: dict[str, Callable[[], None]] = {}  # open_study's: what runs each cell of its notebook
        self._checks: list[Callable[[], list[str]]] = []
        self._cautioned: set[tuple[int, str]] = set()
        self.defaults()

    def defaults(self, smoke: dict[str, Any] | None = None, full: dict[str, Any] | None = None, **quick: Any) -> None:
        """Give each parameter that is None its value under the profile. `smoke` and `full` hold what differs there."""
        defaults = quick | ({"smoke": smoke, "full": full}.get(self.result.profile) or {})
        self._values = parameters.resolve(self._given, defaults, self.result, self.live)
        self._namespace.update(self._given)
        filled = {name: self._values[name] for name in [*self._given, *defaults]}
        self._checks[:1] = [parameters.watch(self._namespace, filled)]
        if quick:
            parameters.check_spelling(self._namespace, ["stored", *parameters.COMMON, *quick], self.result.study)
        self._experiments.hand_over()

    def worker_counts(self, most: int) -> list[int]:
        """1, 2, 4 and so on, up to `most` or to the separate GPUs or cores that there are."""
        return worker_counts(self.machine, most)

    def experiment(self, body: Any = None, /, *, name: str = "", utilization: bool = False, **timing: Any) -> Any:
        """Measure the settings that `body` yields, side by side, and return their views.

        With `stored` set, or where a stopped run has this experiment as it is now, `body` is not called. `rounds` and
        `block_s` override the study's, and `utilization` makes blocks long enough to read a GPU's.
        """
        if body is None:
            return partial(self.experiment, name=name, utilization=utilization, **timing)
        if not inspect.isfunction(body) or body.__code__.co_argcount > len(body.__defaults__ or ()):
            raise BadInput("@study.experiment goes above a function that takes no arguments and yields Settings.")
        name, history, source = name or body.__name__, self._namespace.get("In"), ""
        if "get_ipython" in self._namespace:  # In has a cell under %%time as one string
            history = display.shell().history_manager.input_hist_raw
        with suppress(OSError):
            source = history[-1] if history else inspect.getsource(body)
        options = {key: self._values[key] for key in ("rounds", "block_s", "timeout_s")}
        refuse_unknown(timing, [*options, "name", "utilization"], "@study.experiment")
        options = parameters.checked(options | timing, parameters.COMMON, name)
        if utilization and self.machine.gpus:
            options |= {"rounds": min(options["rounds"], NVML_ROUNDS), "block_s": max(options["block_s"], NVML_BLOCK_S)}
        self._experiments.cells[name] = Cell(body, hide_secrets(source).strip(), options)
        if not self._namespace.get("_defining"):
            self._check()
            if self.live and not self._experiments.resume(name, self._values):
                self._experiments.measure(name)
            self._introduce(name)
        return self[name]

    def __getitem__(self, name: str) -> StudyViews:
        refuse_unknown([name], list(self._experiments.cells | self.result.experiments), self.result.study, "experiment")
        return StudyViews(name, partial(self._current, name))

    def record(self, **facts: float) -> None:
        """Inside an experiment: keep these numbers with it."""
        for gathered in self._experiments.open[-1:]:
            gathered.facts |= facts

    def _check(self, measuring: bool = True) -> None:
        """A view of earlier samples is right whatever has changed, but new samples would be recorded wrongly."""
        if (changed := [name for check in self._checks for name in check()]) and self.live and measuring:
            cure = "Set parameters above that cell, then run it again with those below it."
            raise BadInput(f"{changed[0]} changed after the study's cell ran. {cure}")

    def _caution(self, text: str) -> None:
        """Once in a cell, however many views it has."""
        if (once := (len(self._namespace.get("In", [])), text)) not in self._cautioned:
            self._cautioned.add(once)
            display.show_caution(text)

    def _current(self, name: str) -> Result:
        """The result, with this experiment measured if it never was or if it used one that was measured again."""
        experiments, done = self._experiments, self.result.experiments
        if self.live and name in experiments.cells:
            old = experiments.replaced(done[name]) if name in done else []
            self._check(measuring=bool(old) or name not in done)
            if old:
                display.show_caution(f"“{name}” used an earlier “{old[0]}”, so it is measured again.")
            if old or name not in done:
                experiments.measure(name)
            if changed := experiments.edits(name):
                self._caution(f"“{name}” is stale: {', '.join(changed)} changed since it ran. Run its cell again.")
            for gathered in experiments.open[-1:]:
                gathered.notes[name] = done[name].notes["id"]
        return self.result

    def _introduce(self, name: str) -> None:
        """What stands above an experiment's views: reasons for doubt, and its numbers."""
        if not (found := self.result.experiments.get(name)):
            self[name].say(f"The stored result has no “{name}”. Set stored = None to measure it.")
            return
        html = "".join(display.box(f.message, display.AMBER) for f in busy_machine({name: found}, self.machine))
        if changed := [] if self.live else self._experiments.edits(name, self._values):
            self._caution(f"“{name}” is stale: it was measured with another version of {', '.join(changed)}.")
        if changed or name not in self._experiments.cells or "source" not in found.notes:
            source = found.notes.get("source", "This result does not hold it.")
            html += display.folded("The cell that measured these samples", f"<pre>{escape(source)}</pre>")
        for other, each in self.result.experiments.items():
            if self.live and name in self._experiments.replaced(each):
                self._caution(f"“{other}” used the earlier “{name}”, and is measured again when next shown or saved.")
        display.show_html(html + display.folded("The numbers", display.table_html(self.table(name))), "")

    def run(self, experiment: str) -> None:
        """Measure an experiment again, unless the result is a stored one, and show it."""
        views = self[experiment]
        if experiment in self._shipped:
            return self._shipped[experiment]()
        if self.live:
            self._check()
            self._experiments.measure(experiment)
        self._introduce(experiment)
        views.bars()
        views.phases()

    def table(self, experiment: str) -> pd.DataFrame:
        """One row per setting of an experiment that has been run."""
        if experiment not in (done := self.result.experiments):
            raise BadInput(f"{experiment!r} has not been run. These have: {', '.join(done) or 'none'}.")
        return self[experiment].table

    def _finished(self) -> Result:
        for name in [name for name in self._experiments.cells if name in self.result.experiments or self._shipped]:
            self._current(name)
        return self.result

    def verdict(self) -> None:
        """Show the answer. Measures what used an experiment that has run again, or what open_study's has left out."""
        for name in [name for name in self._finished().experiments if name not in self._experiments.cells]:
            self.run(name)  # stored by an edited copy of this notebook
        answer, cautions = verdicts.verdict(self.result)
        boxes = [display.box(answer, lead="Answer:"), *(display.box(c, display.AMBER, "Caution:") for c in cautions)]
        display.show_html("".join(boxes), " ".join([answer, *cautions]))
        if claims := self._shipped.get("the claims"):
            display.show_html("<h3>What the forum said</h3>", "What the forum said")
            claims()

    def save(self, path: paths.PathLike) -> None:
        """Write the result file, which `scalelab report --from` renders. Measures as `verdict` does."""
        save_result(self._finished(), path)

    def report(self, folder: paths.PathLike = "results/report") -> Path:
        """Write the result file, and a page from this notebook as it was last saved. Returns the page's path."""
        from scalelab.studies.runs import report_result

        return report_result(self._finished(), folder, self._namespace.get("__session__"))

    def _repr_html_(self) -> str:
        values = pd.DataFrame({"parameter": list(given := self.result.parameters), "value": map(str, given.values())})
        lead = "This machine:" if self.live else f"Measured {self.result.measured_at} on:"
        table = display.folded(f"The parameters (profile {self.result.profile})", display.table_html(values))
        return display.box(machine_line(self.machine), lead=lead) + table

    def __repr__(self) -> str:
        return f"<Study {self.result.study}, profile {self.result.profile}>"
