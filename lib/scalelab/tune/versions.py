"""Runs versions of the script, and times them against each other."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from scalelab.errors import RunFailed
from scalelab.harness import survey, warmup
from scalelab.harness.bench import Bench
from scalelab.harness.budget import Budget
from scalelab.harness.failures import LOST, Crashed, Crowded, Ended, ScriptFailed
from scalelab.harness.launch import Launch
from scalelab.harness.load import Load
from scalelab.harness.messages import (
    AS_IT_IS,
    PASSES_PER_STEP,
    RECORDED,
    REST,
    SETUP,
    Block,
    LoaderChange,
    Note,
    Recorded,
    Seeded,
    Switches,
)
from scalelab.harness.progress import say
from scalelab.harness.setup import Setup
from scalelab.harness.training import Training
from scalelab.harness.trial import Trial
from scalelab.results.format import Experiment
from scalelab.results.points import speedup
from scalelab.results.stats import Estimate, NotMeasured

CHECKED_STEPS = 5
FIRST_EPOCH_STEPS = 3
LONG_EPOCH_END_S = 30  # beyond ten steps; every launch would pay it
FEWEST_ROUNDS = 3
OBSERVING_S = 1.5
CONTEXT_BYTES = 2**30
MOST_ROUNDS = 30
LAUNCHES_IN_TURN = 4
WHOLE_EPOCH_BLOCKS = 4  # a block grows this many times to hold a whole epoch
PROOF_BURSTS = 6  # a block begins with an empty queue, which costs loader workers that barely keep up one wait
T = TypeVar("T")
FIRST = Seeded({}, CHECKED_STEPS, 0, FIRST_EPOCH_STEPS, calm=True, inspects=True)  # before a step is known
Settled = Callable[[Estimate, int], bool]  # by a speed-up, and the rounds behind it


@dataclass(eq=False)
class Version:
    name: str
    sources: dict[str, bytes] = field(default_factory=dict)  # by real path
    arguments: list[str] = field(default_factory=list)
    steps_s: list[float] = field(default_factory=list)  # in each comparison so far, of any of its launches
    nudge: int = 0
    passes: int = 0  # in a step, if not the original's
    calm: bool = True  # its first steps can go without dropout
    switches: Switches = AS_IT_IS
    records: list[Recorded] = field(default_factory=list)  # each rank's
    training: Training = field(init=False)  # once it has been started to be timed

    def again(self, name: str = "", nudge: int = 0) -> "Version":
        return Version(name or self.name, self.sources, self.arguments, self.steps_s, nudge, self.passes, self.calm)

    def with_loader(self, change: LoaderChange) -> "Version":
        """In the same launch."""
        version = Version(self.name, switches=Switches(loader=change))
        version.training = self.training
        return version


class Versions:
    like: Launch  # this and the load, once it follows a launch
    load: Load

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.passes = self.period = 1
        self.together = True  # whether the versions fit side by side
        self.epoch_steps = FIRST_EPOCH_STEPS  # so that the checked steps cross an epoch's end
        self.start_s = 0.0  # the original's
        self.lengths: dict[int, int] = {}  # of the samples, as any launch has read them
        self.setups: list[Setup] = []  # each rank's, of the original
        self.original = Version("original")
        self._launches: list[Launch] = []

    def follow(self, like: Launch, load: Load) -> None:
        """Later launches are varied from this one."""
        self.like = like
        self.load = load
        load.repeated_s = 0
        self._launches.append(like)

    def stop(self, *but: Version) -> None:
        for launch in set(self._launches) - {each.training.launch for each in but}:
            launch.stop()

    def start(
        self, *versions: Version, timed: bool = True, beside: Version | None = None, rival: Version | None = None
    ) -> None:
        """Records their first steps. If they are to be `timed`, it also learns how long a block must be.

        They start at once if they fit, since nothing is timed until all of them wait. Meanwhile another version can
        make its first steps `beside` them, and a `rival` that has stopped starts again.
        """
        launches = [self.launch(each) for each in versions]
        try:
            if self.together:
                for launch in launches:
                    launch.begin()
                if beside:
                    with suppress(RunFailed):
                        self._start(beside, False, self.launch(beside))
                if rival and not rival.training.launch.is_alive:
                    self.revived(rival, lambda: rival.training.launch.ask(REST))
                for launch in launches:
                    launch.start()
            for version, launch in zip(versions, launches, strict=True):
                self._start(version, timed, launch)
        except Crowded:
            self._take_turns()
            for version in versions:
                self._start(version, timed, self.launch(version))

    def record_first(self, launch: Launch) -> None:
        """The diagnosis's launch, seeded as FIRST, makes the original's first steps. That saves a start-up."""
        began = time.monotonic()
        with suppress(ScriptFailed):
            updates: list[int] = []
            while not updates and time.monotonic() - began < launch.startup_limit_s():
                updates = max(launch.run(Block(1, goes_on=True), None)[0].updates, key=len)
            self.passes = min(updates, default=launch.passes)
            launch.ask(PASSES_PER_STEP, self.passes)
            step_s = (time.monotonic() - began) * self.passes / max(1, launch.passes - 1)
            patience_s = LONG_EPOCH_END_S + 10 * step_s
            self._record(self.original, launch, patience_s)
            self.together = launch.has_room_for(2)
        record = next(iter(self.original.records), None)
        if not record or (record.was_cut and not (record.crossed and record.epoch_end_s < patience_s)):
            self.epoch_steps = 0  # the script does not go on after a short epoch, or takes long to
            self.original.records = []
            launch.stop()
        self.start_s = launch.started_s + time.monotonic() - began + OBSERVING_S
        launch.request = launch.request._replace(seeded=None)  # to restart

    def take_over(self, diagnosed: Training, period: int) -> None:
        """The original is started again only if its first steps could not be recorded."""
        original = self.original
        self.period = period
        if original.records and self.passes == diagnosed.passes_per_step:
            original.training = diagnosed
            diagnosed.restarts_left = math.inf
        else:
            say("Starting the script with fixed seeds")
            self.passes = diagnosed.passes_per_step
            self.start(original)
            original.training.waste = diagnosed.waste

    def launch(self, version: Version, **changes: Any) -> Launch:
        """One that has not started. It records the checked steps, unless `changes` to its `Seeded` say otherwise."""
        passes = version.passes or self.passes
        seeded = Seeded(version.sources, CHECKED_STEPS, passes, self.epoch_steps, version.nudge, calm=version.calm)
        seeded = seeded._replace(inspects=version is self.original, **changes)
        self._launches.append(self.like.varied(seeded=seeded, arguments=tuple(version.arguments)))
        return self._launches[-1]

    def revived(self, version: Version, ask: Callable[[], T]) -> T:
        return Bench(self.load, self.budget).retried(version.training, ask)

    def has_room_for(self, count: int, version: Version) -> bool:
        memory = version.training.memory
        return self.together and count * (memory.reserved_bytes + CONTEXT_BYTES) < 0.8 * memory.capacity_bytes

    def _take_turns(self) -> None:
        say("They do not fit side by side, and will run in turn")
        self.together = False

    def _record(self, version: Version, launch: Launch, patience_s: float = 0) -> None:
        passes = version.passes or self.passes
        launch.run(Block(FIRST_EPOCH_STEPS * passes - launch.passes, goes_on=True), None)
        launch.budget = Budget(math.inf, patience_s or self.budget.startup_s, self.budget.deadline)
        try:
            launch.run(Block(CHECKED_STEPS * passes - launch.passes, goes_on=True), None)
        finally:
            launch.budget = self.budget
        version.records = launch.ask(RECORDED)
        if version is self.original:
            self.setups = launch.ask(SETUP)
        seeded = launch.request.seeded
        assert seeded
        launch.request = launch.request._replace(seeded=seeded._replace(inspects=False, epoch_steps=0, calm=False))

    def _start(self, version: Version, timed: bool, launch: Launch) -> None:
        if not self.together:
            self.stop()
        if not launch.passes:
            launch.start()
        if version.arguments and Note.GOT_ARGUMENTS not in launch.notes:
            launch.stop()
            raise Crashed(LOST)
        self._record(version, launch)
        if not timed:
            launch.stop()
            return
        try:
            self.adopt(version, launch)
        except Ended:  # it may have had steps enough with its first epoch whole
            if not version.records[0].was_cut:
                raise
            launch.start()
            self.adopt(version, launch)

    def adopt(self, version: Version, launch: Launch) -> None:
        """Prepares a launch that has been started for its blocks."""
        version.training = warmup.first_look(launch)
        if version.passes not in (0, version.training.passes_per_step):
            raise Crashed(
                f"A step then had {version.training.passes_per_step} micro-batches, and not {version.passes}."
            )
        version.training.restarts_left = math.inf  # a short script may end in every block
        if len(launch.cluster.inboxes) == 1 and self.together and not launch.has_room_for(2):
            self._take_turns()
        warmup.observe(version.training, OBSERVING_S)
        version.training.lengths = self.lengths
        survey.note_memory(version.training)
        version.training.note_period(self.period)

    def compare(
        self, versions: Sequence[Version], block_s: float, seconds: float, settled: Settled, proof: bool = False
    ) -> Experiment:
        """Rounds, until each speed-up over the first version is `settled`, or the time is up."""
        trials = {each: Trial(each.training, each.name, each.switches, each.name) for each in versions}
        trainings = [version.training for version in versions]
        for training in trainings:
            _lengthen(training, block_s, proof * seconds / len(versions) / FEWEST_ROUNDS)
        bench = Bench(self.load, self.budget)
        self.load.watch_gpus(trainings[0].launch.ranks)
        if self.together or len(set(trainings)) == 1:
            try:
                self._side_by_side(bench, list(trials.values()), seconds, settled)
            except Crowded:
                self._take_turns()
                return self.compare(versions, block_s, seconds, settled, proof)
        else:
            for version, number in _in_turn(list(versions), proof):
                self.stop(version)
                bench.measure([trials[version]], number)
        for trial in trials.values():
            if trial.ruled_out:
                raise NotMeasured(trial.ruled_out)
        experiment = bench.experiment([trial.point() for trial in trials.values()], trainings)
        experiment.facts["in_turn"] = float(not self.together)
        for point, training in zip(experiment.points, trainings, strict=True):
            if len(training.sample_shapes) == 1:
                point.tags["sample"] = " × ".join(map(str, *training.sample_shapes))
        return experiment

    def _side_by_side(self, bench: Bench, trials: list[Trial], seconds: float, settled: Settled) -> None:
        began_s = self.budget.spent()
        spare_s = seconds + 3 * sum(trial.cost_s() for trial in trials)
        for done in bench.rounds([trials], lambda _: self.budget.left() > spare_s):
            base, *others = (trial.point() for trial in trials)
            is_late = (self.budget.spent() - began_s - sum(bench.repeats_s)) * (done + 1) / done > seconds
            if done >= FEWEST_ROUNDS and (
                is_late or done >= MOST_ROUNDS or all(settled(speedup(each, base), done) for each in others)
            ):
                return


def _in_turn(versions: list[Version], proof: bool) -> list[tuple[Version, int]]:
    """One launch lives at a time, the last to be started first. A proof goes there and back, so that drift cancels."""
    if proof:
        return [(each, n) for n in range(LAUNCHES_IN_TURN) for each in (versions if n % 2 else versions[::-1])]
    return [(each, n) for each in versions[::-1] for n in range(LAUNCHES_IN_TURN)]


def _lengthen(training: Training, block_s: float, most_s: float) -> None:
    """A block holds whole periods, and a whole epoch if that is short: its first batches come in a burst."""
    wanted = math.ceil(block_s / training.step_s)
    if not training.keeps_up.get(None):
        wanted = max(wanted, min(PROOF_BURSTS * training.loader_workers, int(most_s / training.step_s)))
    epoch = math.ceil(training.epoch_steps)
    period = epoch if training.loader_workers and 0 < epoch <= WHOLE_EPOCH_BLOCKS * wanted else training.period
    training.block_steps = period * max(1, round(wanted / period))
