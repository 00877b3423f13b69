"""Watches a launch's first steps, untouched, to learn what a step is and how long a block must be."""

import itertools
import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from scalelab.diagnose import samples, steps
from scalelab.diagnose.failures import quoted
from scalelab.diagnose.launch import Launch
from scalelab.diagnose.wire import Message
from scalelab.errors import RunFailed

BLOCK_STEPS, LEAST_BLOCK_S, MOST_BLOCK_S = 4, 0.1, 0.25
UNEVEN_BLOCK_STEPS = 12  # where batches differ in size
WARMUP_STEPS, WARMUP_SHARE = 32, 0.05  # of the budget; three times as much of both where there are stalls
WATCHED_STEPS, WATCH_S = 8, 0.5
FETCHING_SHARE = 0.15  # of a short step can go to taking a batch that is ready
LONG_SAVE_S, LONG_SAVE_STEPS = 3, 10  # a checkpoint beyond both is timed apart: no block could hold its period
SHORT_EPOCH_STEPS = 12  # a block holds whole epochs up to here; the start of a longer one is timed apart


@dataclass
class StepStats:
    """What its first steps showed of a launch of the script."""

    passes_per_step: int
    step_s: float
    reports: list[Message]  # each rank's, from inside/watch.py
    global_batch: int
    repetition: str
    apart: bool = False  # its ranks do not exchange gradients
    load_share: float = 0
    block_steps: int = 1
    period: int = 1  # of its stalls; a block holds whole ones
    epoch_steps: float | None = None
    counted_batches: int = 0  # in an epoch of a stream that has run out
    keeps_up: dict[str, bool] = field(default_factory=dict)  # whether loader workers do, by remedy
    always_evaluates: bool = False  # it calls eval() in most steps, so that is no sign of an evaluation
    evaluations_s: list[float] = field(default_factory=list)
    checkpoints_s: set[float] = field(default_factory=set)
    epoch_stalls_s: list[float] = field(default_factory=list)  # at an epoch's start, beside loading
    epoch_waits_s: list[float] = field(default_factory=list)  # for its first batch

    @property
    def loader(self) -> dict[str, Any]:
        """The training loader, if every rank has one that can be steered."""
        loaders = [report["loader"] for report in self.reports]
        return loaders[0] if all(each and each["steerable"] for each in loaders) else {}

    @property
    def long_epochs(self) -> bool:
        return bool(self.loader) and (self.epoch_steps or 0) > SHORT_EPOCH_STEPS

    def note_period(self, period: int) -> None:
        """Of a stall that the lines have shown."""
        if self.period % period:
            self.period, self.block_steps = period, period * max(1, round(BLOCK_STEPS / period))

    def note_epoch(self, batches: int | None) -> None:
        """A stream's length shows only when it runs out."""
        if batches and self.loader:
            self.epoch_steps = batches / samples.batches_per_step(self.reports[0], self.passes_per_step)

    def note_end(self, replies: list[Message]) -> None:
        self.counted_batches = replies[0]["batches_in_epoch"] or self.counted_batches
        self.note_epoch(self.counted_batches)

    def note_loading(self, remedy: Message, replies: list[Message], load_share: float) -> None:
        """From steps that began with an empty queue."""
        self.keeps_up[str(remedy)] = all(reply["ahead"] for reply in replies) and load_share < FETCHING_SHARE

    def kept(self, ranks: list[list[steps.Step]], untouched: bool) -> list[int]:
        """The steps that count. An evaluation or a long checkpoint does not, and a long epoch's start is spread."""
        held_up = set() if self.always_evaluates else steps.evaluations(ranks, self.passes_per_step)
        starts = {n for rank in ranks for n, step in enumerate(rank) if step.opens_epoch and self.long_epochs}
        long_s = max(LONG_SAVE_S, LONG_SAVE_STEPS * self.step_s)
        saves = {n: step.total_s for rank in ranks for n, step in enumerate(rank) if step.saves}
        saves = {number: seconds for number, seconds in saves.items() if seconds > long_s}
        self.checkpoints_s |= {seconds for number, seconds in saves.items() if number not in held_up}
        starts -= saves.keys()
        kept = [number for number in range(len(ranks[0])) if number not in held_up | starts | saves.keys()]
        if kept and untouched:

            def beyond_usual(number: int) -> float:
                beside_loading = [min(rank[n].total_s - rank[n].load_s for rank in ranks) for n in [number, *kept]]
                return beside_loading[0] - statistics.fmean(beside_loading[1:])

            self.evaluations_s += [beyond_usual(n) for n in held_up if any(rank[n].evaluates for rank in ranks)]
            self.epoch_stalls_s += map(beyond_usual, starts - held_up)
            self.epoch_waits_s += [max(rank[number].load_s for rank in ranks) for number in starts]
        return kept


def warm_up(launch: Launch, base: Message) -> tuple[int, float, list[Message]]:
    """Run a launch through its watched steps. Returns passes per step, a step's time and the ranks' reports."""
    began, pass_s, updates = time.monotonic(), 0.0, list[list[int]]()

    def advance(passes: int, usual_s: float | None) -> None:
        nonlocal pass_s, updates
        replies = launch.run(base | {"passes": passes, "goes_on": True}, usual_s)
        pass_s = max(sum(seconds for _, seconds in reply["spans"]) for reply in replies) / passes
        updates = [each for reply in replies for each in reply.get("updates", [])] or updates

    def stepped() -> int:
        return max(map(len, updates), default=0)

    with launch.budget.aside():  # the first update belongs to start-up, and so does compiling
        while stepped() < (3 if "compiles" in launch.notes else 1):
            if time.monotonic() - began > launch.startup_limit_s():
                output = quoted(launch.cluster.call(0, "outputs", launch.number)[0])
                raise RunFailed(
                    f"The script made {launch.passes} backward passes, but never updated its weights.{output}"
                )
            advance(1 + launch.passes // 8, None)
    began = time.monotonic()
    while stepped() < 2 or (stepped() < WATCHED_STEPS and time.monotonic() - began < WATCH_S):
        advance(1 + launch.passes // 16, pass_s)
    gaps = [statistics.multimode(b - a for a, b in itertools.pairwise(each)) for each in updates if len(each) > 1]
    passes_per_step = min(map(min, gaps))
    if behind := (max(updates, key=len)[-1] - launch.passes) % passes_per_step:  # so that blocks end where steps do
        advance(behind, behind * pass_s)
    reports = launch.ask("watch")
    if "compiles" in launch.notes:  # it may compile once more, now that the watch has gone
        with launch.budget.aside():
            advance(2 * passes_per_step, None)
    return passes_per_step, pass_s * passes_per_step, reports


def first_look(launch: Launch, base: Message) -> StepStats:
    passes, step_s, reports = warm_up(launch, base)
    repetition = samples.repetition(reports, passes, lambda: launch.ask("dataset"))
    return StepStats(
        passes, step_s, reports, samples.global_batch(reports, passes), repetition, samples.train_apart(reports)
    )


def observe(launch: Launch, stats: StepStats, base: Message) -> None:
    """Fill in the rest of `stats`. It is usable even if the script ends or the time runs out on the way."""
    ranks: list[list[steps.Step]] = [[] for _ in launch.hellos]
    stats.note_epoch(stats.loader.get("length"))
    began, allowed_s = time.monotonic(), WARMUP_SHARE * launch.budget.seconds

    def times_s() -> list[float]:
        return [steps.joint_s(ranks, [number]) for number in stats.kept(ranks, untouched=False)]

    def wanted() -> int:
        seen = times_s()
        more = 3 if seen and max(seen) > 1.5 * statistics.median(seen) + 0.01 and _stalls(seen) < 3 else 1
        by_time = (more * allowed_s - (time.monotonic() - began)) / stats.step_s
        return int(min(by_time, more * max(WARMUP_STEPS, 0.5 / stats.step_s) - len(ranks[0]), 4 + len(ranks[0])))

    replies: list[Message] = []
    try:
        launch.ask("rest", stats.step_s)  # its loader's queue has filled while it waited for other launches to start
        while (count := wanted()) > 0:
            untimed = int(not replies and stats.loader.get("workers", 0) > 0)
            order = base | {
                "untimed": untimed * stats.passes_per_step,
                "passes": count * stats.passes_per_step,
                "goes_on": True,
            }
            replies = launch.run(order, count * stats.step_s)
            for rank, reply in zip(ranks, replies, strict=True):
                rank += steps.split(reply, stats.passes_per_step)
            stats.always_evaluates = len(steps.evaluations(ranks, 1)) > 0.9 * len(ranks[0])
            stats.note_end(replies)
            stats.step_s = statistics.fmean(times_s() or [stats.step_s])
        launch.ask("rest", stats.step_s)
    finally:
        _conclude(stats, ranks)
        if replies:
            stats.note_loading({}, replies, stats.load_share)


def _stalls(times_s: list[float]) -> int:
    return sum(each > (max(times_s) + statistics.median(times_s)) / 2 for each in times_s)


def _conclude(stats: StepStats, ranks: list[list[steps.Step]]) -> None:
    usual = max(math.ceil(LEAST_BLOCK_S / stats.step_s), min(BLOCK_STEPS, round(MOST_BLOCK_S / stats.step_s)), 1)
    kept = stats.kept(ranks, untouched=True)
    if any(len({tuple(shape[1:]) for _, shape, _ in report["inputs"]}) > 1 for report in stats.reports):
        usual = max(usual, min(UNEVEN_BLOCK_STEPS, round(2 * MOST_BLOCK_S / stats.step_s)))
    stats.block_steps = steps.block_length([steps.joint_s(ranks, [number]) for number in kept], usual)
    if kept:
        stats.load_share = max(sum(rank[n].load_s for n in kept) / sum(rank[n].total_s for n in kept) for rank in ranks)
    if stats.epoch_steps and not stats.long_epochs:
        stats.period = math.ceil(stats.epoch_steps)
    elif stats.block_steps > usual:
        stats.period = stats.block_steps
    elif stats.load_share > 0.02:  # loader workers deliver in bursts, one batch each
        stats.period = stats.loader.get("workers") or 1
    stats.block_steps = stats.period * max(1, round(stats.block_steps / stats.period))
