"""A study: a notebook's parameters, and the experiments that its cells measure or find stored."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from scalelab.errors import BadInput
from scalelab.report import display
from scalelab.report.run import Run, current_run
from scalelab.report.views import Views
from scalelab.results import paths
from scalelab.results.arguments import refuse_unknown
from scalelab.results.findings import busy_machine
from scalelab.results.format import ANSWERS, Experiment, Result, load_result, new_result, save_result, six_digits
from scalelab.results.privacy import hide_secrets, shareable
from scalelab.results.words import machine_line, sentences
from scalelab.studies import inputs, parameters, staleness, verdicts
from scalelab.timing.machine import describe_machine, worker_counts

NVML_ROUNDS, NVML_BLOCK_S = 4, 0.9  # NVML can describe only long blocks, so there are fewer of them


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
        yield self
        if not self.result.machine.gpus and (study := verdicts.shipped_name(self.result.study)):
            stored = load_study(paths.REFERENCE, study)
            reference = StudyViews(self.name, lambda: stored, reference=True)
            reference.say(
                f"A CPU cannot show all of this, so here is the stored run on {machine_line(stored.machine)}."
            )
            yield reference


class Study:
    """Checks a notebook's parameters, and measures nothing yet. `namespace` is the notebook's `globals()`."""

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w .+-]{0,99}", name)) or name.lower() in (
            "index",
            *ANSWERS,
        ):
            raise BadInput(
                f'A study cannot be called {name!r}. Its files take its name, so choose one like "wide-layers".'
            )
        if not isinstance(namespace, dict):
            raise BadInput("The second argument of Study is the notebook's globals().")
        self._namespace, self._run = namespace, current_run() or Run()
        self._cells: dict[str, staleness.Cell] = {}
        self._runners: dict[str, Callable[[], None]] = {}  # open_study's, which run a shipped notebook's cells
        self._using: list[dict[str, Experiment]] = []  # what each experiment that is being measured has read
        self._facts: dict[str, float] = {}
        self._kept: Result | None = None
        self._cautioned: set[Any] = set()
        self._checks: list[Callable[[], None]] = []
        self._given = {key: namespace[key] for key in parameters.names_in(namespace)}
        stored = self._given.pop("stored", None) or self._run.stored
        self.live = not stored
        self._reports = bool(self._run.results) and str(stored) == self._run.stored
        if stored:
            self.result = load_study(stored, name)
        else:
            given = {key: value for key, value in self._given.items() if value is not None}
            given = parameters.checked({"profile": "quick", "device": "auto"} | given, parameters.COMMON, name)
            self.result = new_result(name, given["profile"], {}, describe_machine(given["device"]))
        self.machine = self.result.machine
        self._fill({})

    def defaults(self, smoke: dict[str, Any] | None = None, full: dict[str, Any] | None = None, **quick: Any) -> None:
        """Give each parameter that is None its value under the profile. `smoke` and `full` hold what differs there."""
        self._fill(quick | ({"smoke": smoke, "full": full}.get(self.result.profile) or {}))
        parameters.check_spelling(self._namespace, ["stored", *parameters.COMMON, *quick], self.result.study)

    def _fill(self, defaults: dict[str, Any]) -> None:
        result, (rounds, block_s) = self.result, parameters.PROFILES.get(self.result.profile, (16, 0.05))
        given = {name: value for name, value in self._given.items() if value is not None}
        values = dict.fromkeys(self._given) | {"device": "auto", "rounds": rounds, "block_s": block_s, "timeout_s": 300}
        values |= defaults | given | {"profile": result.profile}
        if self.live:
            values |= {name: parameters.installed(value) for name, value in defaults.items() if name not in given}
            own = parameters.SHIPPED if verdicts.shipped_name(result.study) else {}
            values = parameters.checked(
                values, parameters.COMMON | {k: own[k] for k in defaults if k in own}, result.study
            )
            result.parameters = shareable({name: value for name, value in values.items() if name != "profile"})
        else:  # the views must see the values that were measured. A path or an object was not stored whole
            for name, then in result.parameters.items():
                keep = shareable(given.get(name), name) == then or re.search("…/|<secret>", str(then))
                values[name] = given[name] if name in given and keep else then
        self._values = values
        self._namespace.update(self._given)
        filled = {name: values[name] for name in [*self._given, *defaults]}
        self._checks[:1] = [parameters.watch(self._namespace, filled)]
        self._hand_over()

    def worker_counts(self, most: int) -> list[int]:
        """1, 2, 4 and so on, up to `most` or to the separate GPUs or cores that there are."""
        return worker_counts(self.machine, most)

    def experiment(
        self, body: Any = None, *, name: str = "", rounds: int = 0, block_s: float = 0, utilization: bool = False
    ) -> Any:
        """Measure the settings that `body` yields, side by side, and return their views.

        With `stored` set, or where a stopped run has this experiment as it is now, `body` is not called.
        `utilization` makes blocks long enough for a GPU's utilisation to be read.
        """
        if body is None:
            return partial(self.experiment, name=name, rounds=rounds, block_s=block_s, utilization=utilization)
        if not inspect.isfunction(body) or any(
            p.default is p.empty for p in inspect.signature(body).parameters.values()
        ):
            raise BadInput("@study.experiment goes above a function that takes no arguments and yields Settings.")
        name, history, source = name or body.__name__, self._namespace.get("In"), ""
        with suppress(OSError):
            source = history[-1] if history else inspect.getsource(body)
        options = {"rounds": rounds or self._values["rounds"], "block_s": block_s or self._values["block_s"]}
        if utilization and self.machine.gpus:
            options = {"rounds": min(options["rounds"], NVML_ROUNDS), "block_s": max(options["block_s"], NVML_BLOCK_S)}
        self._cells[name] = staleness.Cell(body, hide_secrets(source).strip(), options)
        if not self._namespace.get("_defining"):
            self._check()
            if self.live and not self._resume(name):
                self._measure(name)
            self._introduce(name)
        return self[name]

    def __getitem__(self, name: str) -> StudyViews:
        refuse_unknown([name], list(self._cells | self.result.experiments), self.result.study, "experiment")
        return StudyViews(name, partial(self._current, name))

    def record(self, **facts: float) -> None:
        """Inside an experiment: keep these numbers with it."""
        self._facts |= facts

    def _check(self) -> None:
        for check in self._checks if self.live else []:
            check()

    def _measure(self, name: str) -> None:
        from scalelab.timing.experiment import measure
        from scalelab.timing.pool import keep_workers, worker_pool

        cell, title, outer_facts = self._cells[name], f"{self.result.study}: {name}", self._facts
        options = parameters.checked(cell.options, parameters.COMMON, title) | {"timeout_s": self._values["timeout_s"]}
        self._check()
        if self._run.results:
            keep_workers()
        self._facts, variables = {}, inputs.variables(cell.body)
        self._using.append(used := {})
        try:
            with worker_pool():
                if not isinstance(found := cell.body(), Experiment):
                    found = measure(
                        list(found) if hasattr(found, "__iter__") else [found], self.machine, title, **options
                    )
            found.facts |= self._facts
        finally:
            self._facts = outer_facts
            self._using.pop()
        # What the body itself changes, such as a cache, is no edit.
        steady = dict(variables.items() & inputs.variables(cell.body).items())
        found.notes |= staleness.notes(cell, steady, used)
        self._keep(name, Experiment.model_validate(six_digits(found.model_dump(mode="json"))))

    def _keep(self, name: str, experiment: Experiment) -> None:
        self.result.experiments[name] = experiment
        if self._kept:
            self._kept.experiments[name] = experiment
            save_result(self._kept, self._checkpoint)
        self._hand_over()

    def _hand_over(self) -> None:
        if self._reports:
            save_result(self.result, Path(self._run.results, f"{self.result.study}.json"))

    def _resume(self, name: str) -> bool:
        """Take an experiment from a stopped run of the same library, parameters and machine, if it is not stale."""
        if self._run.checkpoints and not self._kept:
            identity = inputs.digest([inputs.library_digest(), inputs.describe(self._values), self.machine])
            self._checkpoint = Path(self._run.checkpoints, f"{self.result.study}.{identity}.json")
            self._kept = self.result.model_copy(update={"experiments": {}})
            with suppress(BadInput):  # no checkpoint, or a damaged one
                self._kept = self._kept if self._run.fresh else load_result(self._checkpoint)
        if not self._kept or name in self.result.experiments or not (kept := self._kept.experiments.get(name)):
            return False
        cell = self._cells[name]
        if (
            kept.notes.get("source") != cell.source
            or staleness.edits(kept, cell)
            or staleness.replaced(kept, self.result.experiments)
        ):
            return False
        print(
            f"{self.result.study}: resuming with {name} of {self._kept.measured_at}. --fresh starts anew.",
            file=sys.stderr,
        )
        self.result.measured_at = self._kept.measured_at
        self._keep(name, kept)
        return True

    def _current(self, name: str) -> Result:
        """The result, with this experiment measured if it never was or if it used one that was measured again."""
        experiments, cell = self.result.experiments, self._cells.get(name)
        if self.live and cell:
            self._check()
            if name in experiments and (old := staleness.replaced(experiments[name], experiments)):
                self[name].say(f"“{name}” used an earlier “{old[0]}”, so it is measured again.")
                del experiments[name]
            if name not in experiments:
                self._measure(name)
            if changed := staleness.edits(experiments[name], cell):
                self._caution(
                    f"“{name}” is stale: {', '.join(changed)} changed after it was measured. Run its cell again."
                )
        for used in self._using[-1:] if name in experiments else []:
            used[name] = experiments[name]
        return self.result

    def _caution(self, text: str) -> None:
        if (once := (len(self._namespace.get("In", [])), text)) not in self._cautioned:
            self._cautioned.add(once)
            display.show_caution(text)

    def _stale_in_store(self, name: str) -> list[str]:
        if name not in self._cells or not (stored := self.result.experiments.get(name)):
            return []
        used = [f"“{each}”, which it used," for each in staleness.used(stored) if self._stale_in_store(each)]
        return staleness.edits(stored, self._cells[name], self._values) + used

    def _introduce(self, name: str) -> None:
        """What stands above an experiment's views: reasons for doubt, and its numbers."""
        if not (found := self.result.experiments.get(name)):
            return self._caution(f"The stored result has no “{name}”. Set stored = None to measure it.")
        html = "".join(map(display.finding_html, busy_machine({name: found}, self.machine)))
        if changed := [] if self.live else self._stale_in_store(name):
            self._caution(f"“{name}” is stale: {', '.join(changed)} changed after the stored samples were measured.")
        if (source := found.notes.get("source")) and (changed or name not in self._cells):
            html += display.folded("The cell that measured these samples", f"<pre>{escape(source)}</pre>")
        for other, each in self.result.experiments.items() if self.live else []:
            if name in staleness.replaced(each, self.result.experiments):
                self._caution(
                    f"“{other}” used the earlier “{name}”. It is measured again when it is next shown or saved."
                )
        display.show_html(html + display.folded("The numbers", display.table_html(self.table(name))), "")

    def run(self, experiment: str) -> None:
        """Measure an experiment again, unless the result is a stored one, and show it."""
        views = self[experiment]
        if experiment in self._runners:
            return self._runners[experiment]()
        if self.live:
            self._measure(experiment)
        self._introduce(experiment)
        views.explain()
        if any(len(sample.phases_s) > 2 for point in views.runs.points for sample in point.samples):
            views.phases()

    def table(self, experiment: str) -> pd.DataFrame:
        """One row per setting of an experiment that has been run."""
        if experiment not in (done := self.result.experiments):
            raise BadInput(f"{experiment!r} has not been run. These have: {', '.join(done) or 'none'}.")
        return self[experiment].table

    def _finished(self) -> Result:
        for name in list(self._cells):
            self._current(name)
        return self.result

    def verdict(self) -> None:
        """Show the answer, and for a shipped study how the forum's answers fared. Measures what is missing or stale."""
        for name in [name for name in self._finished().experiments if name not in self._cells]:
            self.run(name)  # stored by an edited copy of this notebook
        verdicts.show(verdicts.verdict(self.result))

    def save(self, path: paths.PathLike) -> None:
        """Write the result file, which `scalelab report --from` renders. Measures what is missing or stale."""
        save_result(self._finished(), path)

    def report(self, folder: paths.PathLike = "results/report") -> Path:
        """Write the result file, and a page from this notebook as it was last saved. Returns the page's path."""
        from scalelab.studies.runs import report_result

        return report_result(self._finished(), folder, self._namespace.get("__session__"))

    def _repr_html_(self) -> str:
        values = pd.DataFrame(
            [(name, str(value)) for name, value in self.result.parameters.items()], columns=["parameter", "value"]
        )
        lead = "This machine:" if self.live else f"Measured {self.result.measured_at} on:"
        table = display.folded(f"The parameters (profile {self.result.profile})", display.table_html(values))
        return display.box(machine_line(self.machine), lead=lead) + table

    def __repr__(self) -> str:
        return f"<Study {self.result.study}, profile {self.result.profile}>"
