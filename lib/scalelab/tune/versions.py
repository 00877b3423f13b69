"""Runs versions of the script, and times them against each other."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from scalelab.diagnose import warmup
from scalelab.diagnose.describe import wanted_cores
from scalelab.diagnose.failures import Crashed, Crowded, Ended, Hung
from scalelab.diagnose.launch import Budget, Launch
from scalelab.diagnose.load import Load
from scalelab.diagnose.plan import Run, Trial
from scalelab.diagnose.runner import TrialRunner, observe
from scalelab.diagnose.startup import fit_together
from scalelab.diagnose.wire import Message
from scalelab.results.format import Experiment
from scalelab.results.points import speedup
from scalelab.results.stats import Estimate
from scalelab.tune.inside.facts import Setup

CHECKED_STEPS, FIRST_EPOCH_STEPS = 5, 3
LONG_EPOCH_END_S = 30  # beyond ten steps; every launch would pay it
FEWEST_ROUNDS, MOST_ROUNDS, LAUNCHES_IN_TURN = 3, 30, 4
WHOLE_EPOCH_BLOCKS = 4  # a block grows this many times to hold a whole epoch
PROOF_BURSTS = 6  # a block begins with an empty queue, which costs loader workers that barely keep up one wait
LOST = 'The command does not pass added arguments on to the script. In a shell script, end its line with "$@".'
Settled = Callable[[Estimate, int], bool]  # by a speed-up, and the rounds behind it


@dataclass(eq=False)
class Version:
    name: str
    sources: dict[str, bytes] = field(default_factory=dict)  # by real path
    arguments: list[str] = field(default_factory=list)
    nudge: int = 0  # if not 0, it rounds its first weights, and this seeds its dropout
    inspects: bool = False  # it reports its setups
    collects: bool = False  # it calls gc.collect() in its loop, and reports whether that frees tensors
    patience_s: float = 0  # for the end of its shortened epoch, if that is less than for start-up
    run: Run | None = None
    records: list[Message] = field(default_factory=list)  # each rank's first steps, from inside/seeds.py
    setups: list[Setup] = field(default_factory=list)  # each rank's, of the original alone
    steps_s: list[float] = field(default_factory=list)  # in each comparison so far, of any of its launches

    def again(self, name: str = "") -> "Version":
        return Version(name or self.name, self.sources, self.arguments, steps_s=self.steps_s)


class Bench:
    def __init__(self, launch: Launch, passes_per_step: int, period: int, load: Load) -> None:
        self.launch, self.passes, self.period, self.load = launch, passes_per_step, period, load
        self.budget, self.say = launch.budget, load.say
        self.together = True  # whether the versions fit side by side
        self.shortens = True  # whether the first epoch is ended early, so that the checked steps cross its end
        self._alive: list[Launch] = []

    def stop(self, *but: Version) -> None:
        for launch in self._alive:
            if not any(each.run and each.run.launch is launch for each in but):
                launch.stop()

    def start(self, version: Version, timed: bool = True) -> None:
        """Records its first steps. If it is to be `timed`, it also learns how long a block must be."""
        try:
            self._start(version, timed)
        except Crowded:
            self._take_turns()
            self._start(version, timed)

    def start_original(self, collects: bool, step_s: float) -> Version:
        """Again with whole epochs, if the script does not go on after a short one, or takes long to."""
        original = Version("original", inspects=True, collects=collects)
        original.patience_s = LONG_EPOCH_END_S + 10 * step_s
        try:
            self.start(original)
            record = original.records[0]
            if not record["was_cut"] or (record["crossed"] and record["epoch_end_s"] < original.patience_s):
                return original
        except (Crashed, Ended, Hung):
            pass
        self.say("Starting it again, with its first epoch left whole")
        self.stop()
        self.shortens = False
        original.patience_s = 0
        self.start(original)
        return original

    def _take_turns(self) -> None:
        self.say("They do not fit side by side, and will run in turn")
        self.together = False

    def _start(self, version: Version, timed: bool) -> None:
        if not self.together:
            self.stop()
        plugin: Message = {"module": "scalelab.tune.inside", "passes": CHECKED_STEPS * self.passes}
        plugin["sources"] = {path: text.decode("latin-1") for path, text in version.sources.items()}
        plugin |= {"arguments": version.arguments, "nudge": version.nudge}
        plugin |= {"inspects": version.inspects, "collects": version.collects}
        plugin["epoch_batches"] = FIRST_EPOCH_STEPS * self.passes if self.shortens else 0
        launch = replace(self.launch, plugin=plugin, arguments=version.arguments, number=None, notes=set())
        self._alive = [*(each for each in self._alive if each.number is not None), launch]
        launch.start()
        if version.arguments and "got-arguments" not in launch.notes:
            launch.stop()
            raise Crashed(LOST)
        with self.budget.aside():  # with whatever it compiles
            launch.run({"passes": FIRST_EPOCH_STEPS * self.passes - 1, "goes_on": True}, None)
            launch.budget = Budget(math.inf, version.patience_s or self.budget.startup_s)
            launch.run({"passes": plugin["passes"] - launch.passes, "goes_on": True}, None)
            launch.budget = self.budget
            version.records = launch.ask("record")
            if version.inspects:
                version.setups = TypeAdapter(list[Setup]).validate_python(launch.ask("setup"))
        launch.plugin = plugin | {"inspects": False, "epoch_batches": 0}  # a restart is only timed
        if not timed:
            launch.stop()
            return
        try:
            self.adopt(version, launch)
        except Ended:  # it may have had steps enough with its first epoch whole
            if not version.records[0]["was_cut"]:
                raise
            launch.start()
            self.adopt(version, launch)

    def adopt(self, version: Version, launch: Launch) -> None:
        """Prepares a launch that has been started for its blocks."""
        self._alive = list(dict.fromkeys([*self._alive, launch]))
        version.run = run = Run(launch, {}, warmup.first_look(launch, {}))
        if len(self._alive) == 1 and self.together and not fit_together(launch, 2):
            self._take_turns()
        observe(run)
        run.stats.note_period(self.period)

    def compare(
        self, versions: Sequence[Version], block_s: float, seconds: float, settled: Settled, proof: bool = False
    ) -> Experiment:
        """Rounds, until each speed-up over the first version is `settled`, or the time is up."""
        runner, trials = TrialRunner(), []
        for version in versions:
            assert version.run
            _lengthen(version.run, block_s, proof * seconds / len(versions) / FEWEST_ROUNDS)
            trials.append(Trial(version.run, version.name, {}, version.run.launch.workers))
        self.load.stretches.clear()
        self.load.watch_gpus(trials[0].run.launch.hellos)
        try:
            if self.together:
                self._rounds(runner, trials, seconds, settled)
        except Crowded:
            self._take_turns()
            runner = TrialRunner()
        for trial, number in [] if self.together else _in_turn(trials, proof):
            self.stop(versions[trials.index(trial)])
            self._block(runner, trial, number)
        facts = {"wanted_cores": wanted_cores(trials[-1].run), "in_turn": not self.together}
        facts["allowed_cores"] = max((cores for *_, cores in self.load.stretches), default=1)
        facts["batch_known"] = all(trial.run.stats.global_batch for trial in trials)
        return Experiment(
            points=[runner.point(trial).model_copy(update={"tags": _sample_shape(trial.run)}) for trial in trials],
            other_cpu_cores=self.load.cores(),
            other_gpu_pct=self.load.gpu_pct,
            facts={name: float(value) for name, value in facts.items()},
        )

    def _rounds(self, runner: TrialRunner, trials: list[Trial], seconds: float, settled: Settled) -> None:
        """A round that other programs have disturbed is repeated, while there is time to spare."""
        done, until = 0, self.budget.spent() + seconds
        while done < MOST_ROUNDS:
            first, began = len(self.load.stretches), self.budget.spent()
            for trial in random.sample(trials, len(trials)):
                self._block(runner, trial, done)
            took_s = self.budget.spent() - began
            has_time = self.load.may_repeat(self.budget.seconds) and self.budget.left() > seconds + 3 * took_s
            if self.load.disturbs(first, wanted_cores(trials[-1].run)) and has_time:
                runner.forget(trials, done)
                self.load.repeat(first, took_s, trials[0].run.launch.hellos)
                until += took_s
                continue
            done, (base, *others) = done + 1, map(runner.point, trials)
            is_late = self.budget.spent() + took_s > until
            if done >= FEWEST_ROUNDS and (is_late or all(settled(speedup(each, base), done) for each in others)):
                return

    def _block(self, runner: TrialRunner, trial: Trial, number: int) -> None:
        self.say(f"Measuring round {number + 1}: {trial.name}")
        if (launch := trial.run.launch) not in self._alive:
            self._alive.append(launch)
        starts, trial.run.restarts = runner.starts, 0
        with self.load.stretch(lambda: starts == runner.starts and launch.number is not None):
            runner.measure(trial, number)


def _sample_shape(run: Run) -> dict[str, str]:
    """Of the model's input beyond its first axis, if that never changed."""
    shapes = {" × ".join(map(str, shape[1:])) for _, shape, _ in run.stats.reports[0]["inputs"]}
    return {"sample": shapes.pop()} if len(shapes) == 1 else {}


def _in_turn(trials: list[Trial], proof: bool) -> list[tuple[Trial, int]]:
    """One launch lives at a time, the last to be started first. A proof goes there and back, so that drift cancels."""
    if proof:
        return [(trial, n) for n in range(LAUNCHES_IN_TURN) for trial in (trials if n % 2 else trials[::-1])]
    return [(trial, n) for trial in trials[::-1] for n in range(LAUNCHES_IN_TURN)]


def _lengthen(run: Run, block_s: float, most_s: float) -> None:
    """A block holds whole periods, and a whole epoch if that is short: its first batches come in a burst."""
    stats = run.stats
    wanted, epoch = math.ceil(block_s / stats.step_s), math.ceil(stats.epoch_steps or 0)
    if not stats.keeps_up.get("{}"):
        wanted = max(wanted, min(PROOF_BURSTS * stats.loader.get("workers", 0), int(most_s / stats.step_s)))
    period = epoch if stats.loader.get("workers") and 0 < epoch <= WHOLE_EPOCH_BLOCKS * wanted else stats.period
    stats.block_steps = period * max(1, round(wanted / period))
