"""Whether two launches computed the same thing in their first steps."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from scalelab.harness.messages import Recorded
from scalelab.tune.versions import CHECKED_STEPS

LEEWAY = 3  # times what two runs of the original differ by


class Gap(NamedTuple):
    loss: float  # the largest relative difference in any step
    weights: float  # of the updates, relative to their size; the median over the tensors

    def within(self, floor: "Gap", noise: "Gap") -> bool:
        return all(own <= max(least, LEEWAY * usual) for own, least, usual in zip(self, floor, noise, strict=True))

    def __str__(self) -> str:
        return f"{percent(self.loss)} in the loss and {percent(self.weights)} in the updates"


SAME = Gap(1e-5, 1e-3)  # what float32 is always allowed
ROUNDED = Gap(0.01, 0.1)  # and bfloat16
WORST = 1e6  # stands for a NaN, or for weights that cannot be paired


def percent(share: float) -> str:
    return (
        "0%" if not share else "under 0.01%" if share < 1e-4 else f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"
    )


def largest(gaps: list[Gap]) -> Gap:
    return Gap(*np.max([(0, 0), *gaps], axis=0).tolist())


def _apart(original: list[float], other: list[float], order: float) -> float:
    if len(original) != len(other):
        return WORST
    first, second = np.array([original, other])[:, np.isfinite(original)]  # a GradScaler's first steps may overflow
    if not np.isfinite(second).all():
        return WORST
    if not first.any():
        return float(second.any())
    return min(WORST, float(np.linalg.norm(first - second, order) / np.linalg.norm(first, order)))


def by_step(losses: list[float], passes: int) -> list[float]:
    return list(map(sum, zip(*[iter(losses)] * passes, strict=False)))


def checked_losses(record: Recorded) -> list[float]:
    """One for each of the checked steps."""
    return by_step(record.losses, max(1, len(record.losses) // CHECKED_STEPS))


def gap(original: list[Recorded], other: list[Recorded]) -> Gap:
    """From each rank's record. The rank that differs most counts."""
    gaps = []
    for one, two in zip(original, other, strict=False):
        moves = [_apart(first, second, 2) for first, second in zip(one.moves, two.moves, strict=False) if any(first)]
        weights = WORST if len(one.moves) != len(two.moves) or WORST in moves else statistics.median(moves or [0])
        losses = [each.losses for each in (one, two)]
        if len(one.losses) != len(two.losses):  # in other micro-batches, whose losses add up to a step's
            losses = [checked_losses(one), checked_losses(two)]
        gaps.append(Gap(_apart(losses[0], losses[1], math.inf), weights))
    return largest(gaps)
