"""Measures trials in rounds. Starts the script again when it ends or breaks, and repeats rounds that others disturb."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from scalelab.errors import RunFailed
from scalelab.harness import tracing, warmup
from scalelab.harness.budget import Budget
from scalelab.harness.failures import Ended, Hung, ScriptFailed, last_line
from scalelab.harness.load import Load, Stretch, others_cores
from scalelab.harness.messages import AS_IT_IS
from scalelab.harness.progress import say
from scalelab.harness.training import Training
from scalelab.harness.trial import Trial, Unsuited
from scalelab.results.format import Experiment, Point
from scalelab.results.words import plural
from scalelab.timing.schedule import in_rounds

T = TypeVar("T")
MOST_REPEATED_S = 60
REPEATED_SHARE = 0.5  # of the budget, if that is less


def rule_out(trial: Trial, failure: RunFailed) -> None:
    trial.ruled_out = f"the script failed during that experiment ({last_line(failure)})"
    trial.has_hung = isinstance(failure, Hung)


class Bench:
    def __init__(self, load: Load, budget: Budget) -> None:
        self.load = load
        self.budget = budget
        self.stretches: list[Stretch] = []  # of the rounds that count
        self.last_stretches: list[Stretch] = []  # of the last round, which count once the next begins
        self.was_busy = False  # in the last round
        self.repeats_s: list[float] = []
        self.restarts = 0
        self._broken = False

    def rounds(self, groups: Sequence[Sequence[Trial]], has_time: Callable[[int], bool]) -> Iterator[int]:
        """As `in_rounds`. A round that other programs have disturbed is repeated if there is time for that round."""

        def is_spoilt(order: list[Trial], number: int) -> bool:
            began_s = self.budget.spent()
            self.measure(order, number)
            may_repeat = self.load.repeated_s < min(MOST_REPEATED_S, REPEATED_SHARE * self.budget.seconds)
            if not (self.was_busy and may_repeat and has_time(number)):
                return False
            self.forget(order, number)
            self.repeats_s.append(self.budget.spent() - began_s)
            self.load.repeated_s += self.repeats_s[-1]
            if self.load.on_gpu:
                self.load.watch_gpus(max((trial.training.launch.ranks for trial in order), key=len))
            return True

        return in_rounds(groups, is_spoilt)

    def measure(self, order: list[Trial], number: int) -> None:
        """A block of each."""
        self.stretches += self.last_stretches
        self.last_stretches = []
        # A short script may end in every round, and no stretch in which it does is of use.
        for part in [[trial] for trial in order] if self.restarts else [order]:
            with self.load.watched(self.last_stretches):
                for trial in part:
                    trial.ruled_out = trial.ruled_out or (trial.needs.ruled_out if trial.needs else "")
                    if not trial.ruled_out:
                        say(f"Measuring round {number + 1}: {plural(trial.workers, 'worker')}, {trial.label}")
                        self._block(trial, number)
        self.was_busy = self.load.disturbs(self.last_stretches, max(trial.training.wanted_cores for trial in order))

    def forget(self, trials: list[Trial], number: int) -> None:
        """The last round."""
        self.last_stretches = []
        for trial in trials:
            trial.samples = [sample for sample in trial.samples if sample.round != number]

    def _block(self, trial: Trial, number: int) -> None:
        may_hang = trial.training.launch.may_hang
        for _ in range(3):  # an evaluation may take up a whole block
            if not may_hang:  # a failure to start is then no trial's doing
                self._revive(trial.training)
            try:
                self._revive(trial.training)
                began = time.monotonic()
                has_sample = trial.run_block(number)
                overrun = (time.monotonic() - began) / trial.usual_s()
                trial.overrun = overrun if trial.overrun else min(overrun, 1.5)
                if has_sample:
                    return
            except Unsuited as reason:
                trial.ruled_out = str(reason)
                return
            except Ended as ending:
                warmup.check_restartable(trial.training, ending)
            except ScriptFailed as failure:
                if not may_hang:
                    if trial.switches._replace(fabric=None) == AS_IT_IS:
                        raise
                    if self._broken:  # a second time, so it is likely the script's own doing
                        raise RunFailed(
                            f"{failure}\nIt failed twice, this time in the “{trial.name}” experiment."
                        ) from None
                    self._broken = True
                rule_out(trial, failure)
                return

    def _revive(self, training: Training) -> None:
        if not training.launch.is_alive:
            training.restarts_left -= 1
            self.restarts += 1
            training.launch.start()
            with self.budget.aside():
                warmup.warm_up(training.launch)

    def retried(self, training: Training, measure: Callable[[], T]) -> T:
        """Starts the script again if it ends on the way."""
        while True:
            self._revive(training)
            try:
                return measure()
            except Ended as ending:
                warmup.check_restartable(training, ending)

    def trace(self, training: Training) -> str:
        """Times its lines, or returns a clause that says why not."""
        most_steps = tracing.MOST_BLOCKS * tracing.MOST_STEPS
        for _ in range(2):
            if 4 * training.step_s > self.budget.left():
                return "the budget was too small"
            self._revive(training)
            try:
                tracing.trace(training, most_steps)
                return ""
            except Ended as ending:
                warmup.check_restartable(training, ending)
                most_steps = max(2, training.launch.passes // training.passes_per_step - 2 * warmup.WATCHED_STEPS)
            except ScriptFailed as failure:
                return f"the script failed while they were traced ({last_line(failure)})"
        return "the script ended too soon"

    def survey(self, training: Training, look: Callable[[Training], object]) -> None:
        """What a look finds is an extra, so the script is started again if it fails or ends during one."""
        if self.budget.left() > 2 * training.step_s:
            with suppress(ScriptFailed):
                self.retried(training, lambda: look(training))

    def experiment(self, points: list[Point], trainings: list[Training]) -> Experiment:
        """With the facts that tell whether the machine was busy."""
        stretches = self.stretches + self.last_stretches
        facts: dict[str, float] = {
            "wanted_cores": max(training.wanted_cores for training in trainings),
            "allowed_cores": max([stretch.cores for stretch in stretches] or [self.load.cluster.nodes[0].cores]),
            "batch_known": all(training.global_batch for training in trainings),
        }
        return Experiment(
            points=points, other_cpu_cores=others_cores(stretches), other_gpu_pct=self.load.gpu_pct, facts=facts
        )
