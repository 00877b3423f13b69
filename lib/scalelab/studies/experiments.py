"""A study's experiments: measures each, takes it from a stopped run, and knows when its samples have gone stale."""

import json
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from scalelab.errors import BadInput
from scalelab.results.format import Experiment, Result, load_result, save_result, six_digits
from scalelab.results.run import Run
from scalelab.results.words import machine_line
from scalelab.studies import digests
from scalelab.studies.digests import changes, inputs


class Cell(NamedTuple):
    body: Callable[[], Any]
    source: str
    options: dict[str, Any]  # rounds, block_s and timeout_s


class Experiments:
    def __init__(self, result: Result, run: Run) -> None:
        self.result, self.done, self._run, self.cells = result, result.experiments, run, dict[str, Cell]()
        self.open: list[Experiment] = []  # for each that is being measured, the facts and the ids that it has gathered
        self._kept: Result | None = None

    def edits(self, name: str, ignored: Iterable[str] = (), of: Experiment | None = None) -> list[str]:
        """What has changed in the notebook, and in the user's modules, since an experiment was measured."""
        if name not in self.cells or not (then := of or self.done.get(name)):
            return []
        now = digests.own_modules(list(inputs(then, "modules"))) | digests.variables(self.cells[name].body)
        used = [f"“{each}”" for each in inputs(then, "experiments") if self.edits(each, ignored)]
        return changes(then, self.cells[name].source, now, ignored) + used

    def replaced(self, experiment: Experiment) -> list[str]:
        """The experiments that it used, and that have been measured again since or are due to be."""
        used, done = inputs(experiment, "experiments"), self.done
        return [n for n in used if n not in done or done[n].notes.get("id") != used[n] or self.replaced(done[n])]

    def measure(self, name: str) -> None:
        from scalelab.timing.experiment import measure
        from scalelab.timing.pool import keep_workers, worker_pool

        (body, source, options), title = self.cells[name], f"{self.result.study}: {name}"
        if self._run.results:
            keep_workers()
        before = digests.variables(body)
        self.open.append(gathered := Experiment(points=[]))
        try:
            with worker_pool():
                if not isinstance(found := body(), Experiment):
                    settings = list(found) if isinstance(found, Iterable) else [found]
                    found = measure(settings, self.result.machine, title, **options)
        finally:
            self.open.pop()
        # What the body itself changes, such as a cache, is no edit.
        steady = dict(sorted(before.items() & digests.variables(body).items()))
        rests_on = {"variables": steady, "modules": digests.own_modules(), "experiments": gathered.notes}
        found.facts |= gathered.facts
        found.notes |= {"source": source, "id": uuid.uuid4().hex[:12], "inputs": json.dumps(rests_on)}
        # Rounded now, so that a page says the same when it is made again from the file.
        self._keep(name, Experiment.model_validate(six_digits(found.model_dump(mode="json"))))

    def resume(self, name: str, parameters: dict[str, Any]) -> bool:
        """Take an experiment from a stopped run of the same library, parameters and machine, if it is not stale."""
        if self._run.checkpoints and not self._kept:
            machine = machine_line(self.result.machine)  # rounded, since total memory differs from boot to boot
            identity = digests.digest([digests.library(), digests.describe(parameters), machine])
            self._checkpoint = Path(self._run.checkpoints, f"{self.result.study}.{identity}.json")
            self._kept = self.result.model_copy(update={"experiments": {}})
            with suppress(BadInput):  # no checkpoint, or a damaged one
                self._kept = self._kept if self._run.fresh else load_result(self._checkpoint)
        if not self._kept or name in self.done or not (kept := self._kept.experiments.get(name)):
            return False
        if kept.notes.get("source") != self.cells[name].source or self.edits(name, of=kept) or self.replaced(kept):
            return False
        self.result.measured_at = when = self._kept.measured_at
        print(f"{self.result.study}: resuming with {name} of {when}. --fresh starts anew.", file=sys.stderr)
        self._keep(name, kept)
        return True

    def _keep(self, name: str, experiment: Experiment) -> None:
        self.done[name] = experiment
        if self._kept:
            self._kept.experiments[name] = experiment
            save_result(self._kept, self._checkpoint)
        self.hand_over()

    def hand_over(self) -> None:
        if self._run.results:
            save_result(self.result, Path(self._run.results, f"{self.result.study}.json"))
