"""A study's experiments: measures each, takes it from a stopped run, and knows when its samples have gone stale."""

import secrets
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from scalelab.errors import BadInput, Interrupted
from scalelab.results.format import Experiment, Result, load_result, save_result, six_digits
from scalelab.results.run import NotebookRun
from scalelab.results.words import machine_line
from scalelab.studies import digests
from scalelab.studies.digests import Inputs, changes, digest, inputs, own_modules, variables
from scalelab.studies.lineage import history, made_anew, outdated
from scalelab.timing.pool import keep_workers, worker_pool
from scalelab.workloads.recipe import Workload


class ExperimentCell(NamedTuple):
    body: Callable[[], Any]
    source: str
    options: dict[str, Any]  # rounds, block_s and timeout_s


class Experiments:
    def __init__(self, result: Result, run: NotebookRun) -> None:
        self.result = result
        self.done = result.experiments
        self.cells: dict[str, ExperimentCell] = {}
        self.gathered = Experiment(points=[])  # by the one being measured: facts, and the ids of those that it read
        self._run = run
        self._unfinished: Result | None = None  # what a stopped run would resume from
        self._cells_run: dict[str, int] = {}  # when each was measured

    def edits(self, name: str, ignored: Iterable[str] = (), of: Experiment | None = None) -> list[str]:
        """What has changed in the notebook, and in the user's modules, since an experiment was measured."""
        then = of or self.done.get(name)
        cell = self.cells.get(name)
        if not (then and cell):
            return []
        now = own_modules(inputs(then).modules) | variables(cell.body)
        used = [f"“{each}”" for each in inputs(then).experiments if self.edits(each, ignored)]
        return list(dict.fromkeys(changes(then, cell.source, now, ignored) + self._rebuilt(name) + used))

    def _workloads(self, name: str) -> list[str]:
        body = self.cells[name].body
        return [each for each in variables(body) if isinstance(body.__globals__[each], Workload)]

    def _rebuilt(self, name: str) -> list[str]:
        """The same code can make other data, so for a workload it counts which cells have run since."""
        made = history(self.cells[name].body.__globals__)
        since = self._cells_run.get(name, sys.maxsize)
        return [source for each in self._workloads(name) for source in made_anew(each, made, since)]

    def outdated(self, name: str) -> str:
        """Where scalelab runs the notebook, every cell runs once and in order."""
        body = self.cells[name].body
        return "" if self._run.results else outdated(variables(body), self._workloads(name), history(body.__globals__))

    def replaced(self, experiment: Experiment) -> list[str]:
        """The experiments that it used, and that have been measured again since or are due to be."""
        return [
            name
            for name, used_id in inputs(experiment).experiments.items()
            if name not in self.done or self.done[name].notes.get("id") != used_id or self.replaced(self.done[name])
        ]

    def measure(self, name: str) -> None:
        from scalelab.timing.experiment import measure

        body, source, options = self.cells[name]
        advice = self.outdated(name)
        if advice:
            raise BadInput(f"{advice}, and then this one.")
        before = variables(body)
        outer = self.gathered  # a body that reads another experiment may have that one measured
        self.gathered = gathered = Experiment(points=[])
        if self._run.results:
            keep_workers()
        try:
            with worker_pool():
                experiment = body()
                if not isinstance(experiment, Experiment):
                    settings = list(experiment) if isinstance(experiment, Iterable) else [experiment]
                    experiment = measure(settings, self.result.machine, f"{self.result.study}: {name}", **options)
        except KeyboardInterrupt:
            raise Interrupted(f"The workers have ended, and “{name}” was not kept. Run the cell again.") from None
        finally:
            self.gathered = outer
        self._cells_run[name] = len(body.__globals__.get("In", [])) - 1
        # What the body itself changes, such as a cache, is no edit.
        steady = dict(sorted(before.items() & variables(body).items()))
        rests_on = Inputs(names=steady, modules=own_modules(list(sys.modules)), experiments=gathered.notes)
        experiment.facts |= gathered.facts
        experiment.notes.update(source=source, id=secrets.token_hex(6), inputs=rests_on.model_dump_json())
        # Rounded now, so that a page says the same when it is made again from the file.
        self._keep(name, Experiment(**six_digits(experiment.model_dump(mode="json"))))

    def resume(self, name: str, parameters: dict[str, Any]) -> bool:
        """Take an experiment from a stopped run of the same library, parameters and machine, if it is not stale."""
        if not self._run.checkpoints or name in self.done:
            return False
        if not self._unfinished:
            machine = machine_line(self.result.machine)  # rounded, since total memory differs from boot to boot
            identity = digest([digests.library(), parameters, machine])
            self._checkpoint = Path(self._run.checkpoints, f"{self.result.study}.{identity}.json")
            self._unfinished = self.result.model_copy(deep=True)
            with suppress(BadInput):  # no checkpoint, or a damaged one
                if not self._run.fresh:
                    self._unfinished = load_result(self._checkpoint)
        kept = self._unfinished.experiments.get(name)
        if (
            not kept
            or kept.notes["source"] != self.cells[name].source
            or self.edits(name, of=kept)
            or self.replaced(kept)
        ):
            return False
        self.result.measured_at = when = self._unfinished.measured_at
        print(f"{self.result.study}: resuming with {name} of {when}. --fresh starts anew.", file=sys.stderr)
        self._keep(name, kept)
        return True

    def _keep(self, name: str, experiment: Experiment) -> None:
        self.done[name] = experiment
        if self._unfinished:
            self._unfinished.experiments[name] = experiment
            save_result(self._unfinished, self._checkpoint)
        self.hand_over()

    def hand_over(self) -> None:
        """Leave the result for the scalelab that runs this notebook."""
        if self._run.results and self.done:
            save_result(self.result, Path(self._run.results, f"{self.result.study}.json"))
