"""Turns the ranks' marks into step times."""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from numpy.lib.stride_tricks import sliding_window_view

from scalelab.harness.messages import BlockReport

LOADING = ("load", "new-epoch")


@dataclass
class Step:
    """One step of one rank."""

    total_s: float = 0
    load_s: float = 0
    collectives_s: list[float] = field(default_factory=list)
    evaluates: bool = False
    opens_epoch: bool = False
    saves: bool = False


Ranks = list[list[Step]]


def split(report: BlockReport, passes_per_step: int) -> list[Step]:
    steps = [Step()]
    passes = itertools.count(1)
    for phase, seconds in report.spans:
        step = steps[-1]
        step.total_s += seconds
        step.load_s += seconds if phase in LOADING else 0
        step.evaluates |= phase == "evaluate"
        step.opens_epoch |= phase == "new-epoch"
        if phase == "collective":
            step.collectives_s.append(seconds)
        if phase == "backward-end" and next(passes) % passes_per_step == 0:
            steps.append(Step())
    for saved in report.saved:
        if saved >= 0:
            steps[saved // passes_per_step].saves = True
    return steps[:-1]


def evaluations(ranks: Ranks, passes_per_step: int) -> set[int]:
    """The steps that an evaluation on any rank held up."""
    numbers = {number for rank in ranks for number, step in enumerate(rank) if step.evaluates}
    if passes_per_step > 1:  # the other ranks may notice only at the next all-reduce
        numbers |= {number + 1 for number in numbers if number + 1 < len(ranks[0])}
    return numbers


def own_s(rank: list[Step], kept: Iterable[int]) -> float:
    """A rank's mean step without its time in collectives."""
    return statistics.fmean(rank[number].total_s - sum(rank[number].collectives_s) for number in kept)


def taking_turns_s(ranks: Ranks, kept: list[int]) -> float:
    """What waiting for each step's slowest rank would add to the slowest rank's own mean step."""
    slowest_s = statistics.fmean(max(own_s(rank, [number]) for rank in ranks) for number in kept)
    return max(0, slowest_s - max(own_s(rank, kept) for rank in ranks))


def collectives_s(ranks: Ranks, kept: list[int]) -> float:
    """A step's timed collectives without the waiting: the last rank to arrive does not wait, and stays the shortest."""
    stays = (stay for n in kept for stay in zip(*(rank[n].collectives_s for rank in ranks), strict=False))
    return sum(map(min, stays)) / len(kept)


def joint_s(ranks: Ranks, kept: list[int]) -> float:
    """The job's mean step. Of a timed collective, the waiting stays in and the exchange itself is taken out."""
    return max(statistics.fmean(rank[number].total_s for number in kept) for rank in ranks) - collectives_s(ranks, kept)


def block_length(times_s: list[float], least: int) -> int:
    """The shortest block from `least` steps up that holds the same share of stalls wherever it starts."""

    def spread(length: int) -> float:
        return float(sliding_window_view(times_s, length).mean(1).std()) / statistics.fmean(times_s)

    if len(times_s) < 2 * least or spread(least) < 0.06:
        return least
    # Longer blocks average out any noise, at a cost in time. Only a period does much better than that.
    scores = {length: spread(length) * length**0.5 for length in range(least, len(times_s) // 2 + 1)}
    best = min(scores.values())
    return next(n for n in scores if scores[n] <= 1.5 * best) if best < scores[least] / 2.5 else least
