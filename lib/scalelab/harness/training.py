"""A launch whose first steps have been watched: what a step is, how long it takes, and which steps count."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from scalelab.harness import batches, steps
from scalelab.harness.launch import Launch
from scalelab.harness.messages import EPOCH_START_S, BlockReport, LoaderChange, LoaderInfo, Memory, Note, Watched
from scalelab.harness.setup import Knob
from scalelab.results.format import LineCost, Place, Usage

NO_MEMORY = Memory(0, 0)
BLOCK_STEPS = 4
SLOW_STEP_S = 0.8
MOST_RESTARTS = 6
FETCHING_SHARE = 0.15  # of a short step can go to taking a batch that is ready
LONG_SAVE_S = 3  # a checkpoint beyond this and beyond ten steps is timed apart: no block could hold its period
SHORT_EPOCH_STEPS = 12  # a block holds whole epochs up to here; the start of a longer one is timed apart


class BatchSizes(NamedTuple):
    uneven_steps: int = 0  # in which the ranks' inputs differed in size
    larger_was_late: int = 0  # in how many of those
    size_ratio: float = 1


@dataclass(eq=False)
class Training:
    launch: Launch
    passes_per_step: int
    step_s: float
    ranks: list[Watched]
    global_batch: int = 0  # if it is known
    replicas: int = 1  # the ranks with samples of their own that a rehearsed one stands for
    repetition: str = ""
    trains_apart: bool = False  # its ranks do not exchange gradients
    load_share: float = 0
    block_steps: int = 1
    period: int = 1  # of its stalls; a block holds whole ones
    restarts_left: float = MOST_RESTARTS
    counted_batches: int = 0  # in an epoch of a stream that has run out
    always_evaluates: bool = False  # it calls eval() in most steps, so that is no sign of an evaluation
    keeps_up: dict[LoaderChange | None, bool] = field(default_factory=dict)  # whether loader workers do
    first_batch_s: dict[LoaderChange | None, float] = field(default_factory=dict)  # of an epoch that we began
    epoch_waits_s: list[float] = field(default_factory=list)  # for the first batch of the script's own epochs
    epoch_stalls_s: list[float] = field(default_factory=list)  # at their start, beside loading
    evaluations_s: list[float] = field(default_factory=list)
    checkpoints_s: set[float] = field(default_factory=set)
    unsynced_s: list[list[float]] = field(default_factory=list)  # each rank's step, in each block with no all-reduce
    # What tracing has shown:
    lines: list[LineCost] = field(default_factory=list)
    batch_sizes: BatchSizes = field(default_factory=BatchSizes)
    places: dict[str, Place] = field(default_factory=dict)
    waste: list[str] = field(default_factory=list)  # what it does that a block can leave out
    debug_variables: list[str] = field(default_factory=list)
    # What a survey has shown:
    usage: Usage = field(default_factory=Usage)
    memory: Memory = NO_MEMORY
    knobs: dict[str, Knob] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)  # of samples, by index

    @property
    def loader(self) -> LoaderInfo | None:
        """The training loader, if every rank has one that can be steered."""
        return self.ranks[0].loader if all(rank.loader and rank.loader.steerable for rank in self.ranks) else None

    @property
    def loader_workers(self) -> int:
        return self.loader.workers if self.loader else 0

    @property
    def epoch_steps(self) -> float:
        """0 if unknown. A stream's length shows only when it runs out."""
        if not self.loader:
            return 0
        length = self.counted_batches or self.loader.length or 0
        return length / batches.batches_per_step(self.loader, self.passes_per_step)

    @property
    def long_epochs(self) -> bool:
        return self.epoch_steps > SHORT_EPOCH_STEPS

    @property
    def wanted_cores(self) -> int:
        threads = self.launch.first.threads if self.launch.first.device == "cpu" else 1
        return max(self.launch.ranks_per_machine.values()) * (threads + self.loader_workers)

    @property
    def sample_shapes(self) -> set[tuple[int, ...]]:
        """Of the first rank's input to the model, beyond its first axis."""
        return {tuple(batch.shape[1:]) for batch in self.ranks[0].inputs}

    @property
    def is_uneven(self) -> bool:
        return any(len({tuple(batch.shape[1:]) for batch in rank.inputs}) > 1 for rank in self.ranks)

    @property
    def is_slow(self) -> bool:
        """So slow that one step is a fair sample, and a few more are a long wait."""
        return self.step_s > SLOW_STEP_S

    @property
    def compiles(self) -> bool:
        return Note.COMPILES in self.launch.notes

    @property
    def updates_in_turn(self) -> bool:
        """Its optimizers step after different passes, as a GAN's do. Those passes are no micro-batches."""
        return len({each[-1] % self.passes_per_step for each in self.ranks[0].updates if each}) > 1

    @property
    def syncs_per_step(self) -> int:
        """How often DDP all-reduces for one update. Only accumulation counts: a GAN's passes each have an update."""
        first = self.ranks[0]
        if not first.synced or self.updates_in_turn:
            return 1
        return sum(done > first.passes - self.passes_per_step for done in first.synced)

    @property
    def exchanges_nothing(self) -> bool:
        return self.trains_apart or (len(self.ranks) > 1 and not self.launch.first.backend)

    def epoch_start_s(self, change: LoaderChange | None = None) -> float:
        """The wait for an epoch's first batch: in the script's own new epochs, or else in one that we began."""
        if self.epoch_waits_s and not change:
            return statistics.fmean(self.epoch_waits_s)
        return self.first_batch_s.get(change, 0)

    def time_epoch_start(self, change: LoaderChange | None = None) -> None:
        """Begin an epoch to see how long its first batch takes, if that matters and is not known yet."""
        if not self.loader or not self.epoch_steps or self.epoch_start_s(change):
            return
        if max(self.loader.first_wait_s, self.epoch_start_s()) >= 0.01 * self.step_s * self.epoch_steps:
            usual_s = self.loader.first_wait_s + self.step_s
            tries = range(2 if usual_s < 0.02 * self.launch.budget.seconds else 1)
            times_s = [max(self.launch.ask(EPOCH_START_S, change, usual_s=usual_s)) for _ in tries]
            self.first_batch_s[change] = statistics.fmean(times_s)

    def note_period(self, period: int) -> None:
        """Of a stall that the lines have shown."""
        if self.period % period:
            self.period = period
            self.block_steps = period * max(1, round(BLOCK_STEPS / period))

    def note_loading(self, change: LoaderChange | None, reports: list[BlockReport], load_share: float) -> None:
        """From steps that began with an empty queue."""
        self.keeps_up[change] = all(report.loaders_are_ahead for report in reports) and load_share < FETCHING_SHARE

    def split(self, reports: list[BlockReport]) -> steps.Ranks:
        self.counted_batches = reports[0].batches_in_epoch or self.counted_batches
        return [steps.split(report, self.passes_per_step) for report in reports]

    def per_step(self, amounts: Iterable[int]) -> float:
        """Of the first rank's watched inputs."""
        return sum(amounts) / len({batch.passes for batch in self.ranks[0].inputs}) * self.passes_per_step

    def steps_s(self, ranks: steps.Ranks) -> list[float]:
        """Each of the job's steps that counts."""
        return [steps.joint_s(ranks, [number]) for number in self.kept(ranks)]

    def kept(self, ranks: steps.Ranks, untouched: bool = False) -> list[int]:
        """The steps that count. An evaluation or a long checkpoint does not, and a long epoch's start is spread."""
        held_up = set() if self.always_evaluates else steps.evaluations(ranks, self.passes_per_step)
        numbered = [each for rank in ranks for each in enumerate(rank)]
        long_s = max(LONG_SAVE_S, 10 * self.step_s)
        saves = {number: step.total_s for number, step in numbered if step.saves and step.total_s > long_s}
        starts = {number for number, step in numbered if step.opens_epoch and self.long_epochs} - saves.keys()
        self.checkpoints_s |= {saves[number] for number in saves.keys() - held_up}
        kept = sorted(set(range(len(ranks[0]))) - held_up - starts - saves.keys())
        if kept and untouched:
            beside_loading = [min(step.total_s - step.load_s for step in each) for each in zip(*ranks, strict=True)]
            usual_s = statistics.fmean(beside_loading[number] for number in kept)
            evaluating = {number for number, step in numbered if step.evaluates} & held_up
            self.evaluations_s += [beside_loading[number] - usual_s for number in evaluating]
            self.epoch_stalls_s += [beside_loading[number] - usual_s for number in starts - held_up]
            self.epoch_waits_s += [max(rank[number].load_s for rank in ranks) for number in starts]
        return kept
