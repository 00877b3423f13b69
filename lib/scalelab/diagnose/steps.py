"""Turns the ranks' marks into step times."""

import itertools
import statistics
from dataclasses import dataclass, field

import numpy as np

from scalelab.diagnose.wire import Message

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


def split(reply: Message, passes_per_step: int) -> list[Step]:
    steps, passes = [Step()], 0
    for phase, seconds in reply["spans"]:
        step = steps[-1]
        step.total_s += seconds
        step.load_s += seconds if phase in LOADING else 0
        step.evaluates |= phase == "evaluate"
        step.opens_epoch |= phase == "new-epoch"
        if phase == "collective":
            step.collectives_s.append(seconds)
        if phase == "backward-end" and (passes := passes + 1) % passes_per_step == 0:
            steps.append(Step())
    for passes in reply.get("saved", []):
        if passes >= 0:
            steps[passes // passes_per_step].saves = True
    return steps[:-1]


def evaluations(ranks: list[list[Step]], passes_per_step: int) -> set[int]:
    """The steps that an evaluation on any rank held up."""
    found = {number for rank in ranks for number, step in enumerate(rank) if step.evaluates}
    if passes_per_step > 1:  # the other ranks may notice only at the next all-reduce
        found |= {number + 1 for number in found if number + 1 < len(ranks[0])}
    return found


def own_s(rank: list[Step], kept: list[int]) -> float:
    """A rank's mean step without its time in collectives."""
    return statistics.fmean(rank[number].total_s - sum(rank[number].collectives_s) for number in kept)


def taking_turns_s(ranks: list[list[Step]], kept: list[int]) -> float:
    """What waiting for each step's slowest rank would add to the slowest rank's own mean step."""
    slowest_s = statistics.fmean(max(own_s(rank, [number]) for rank in ranks) for number in kept)
    return max(0, slowest_s - max(own_s(rank, kept) for rank in ranks))


def exchange_s(ranks: list[list[Step]], kept: list[int]) -> float:
    """A step's timed collectives without the waiting: the last rank to arrive does not wait, and stays the shortest."""
    stays = (stay for n in kept for stay in zip(*(rank[n].collectives_s for rank in ranks), strict=False))
    return sum(map(min, stays)) / len(kept)


def joint_s(ranks: list[list[Step]], kept: list[int]) -> float:
    """The job's mean step. Of a timed collective, the waiting stays in and the exchange itself is taken out."""
    return max(statistics.fmean(rank[number].total_s for number in kept) for rank in ranks) - exchange_s(ranks, kept)


def block_length(times_s: list[float], least: int) -> int:
    """The shortest block from `least` steps up that holds the same share of stalls wherever it starts."""

    totals = list(itertools.accumulate(times_s, initial=0))

    def spread(length: int) -> float:
        means = [(end - start) / length for start, end in zip(totals, totals[length:], strict=False)]
        return float(np.std(means)) * len(times_s) / totals[-1]

    if len(times_s) < 2 * least or spread(least) < 0.06:
        return least
    # Longer blocks average out any noise, at a cost in time. Only a period does much better than that.
    scores = {length: spread(length) * length**0.5 for length in range(least, len(times_s) // 2 + 1)}
    best = min(scores.values())
    return next(n for n in scores if scores[n] <= 1.5 * best) if best < scores[least] / 2.5 else least
