"""Whether two launches computed the same thing in their first steps."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from scalelab.diagnose.wire import Message

LEEWAY = 3  # times what two runs of the original differ by


class Gap(NamedTuple):
    loss: float  # the largest relative difference in any step
    weights: float  # of the updates, relative to their size; the median over the tensors

    def within(self, floor: "Gap", noise: "Gap | None" = None) -> bool:
        return all(
            own <= max(least, LEEWAY * usual) for own, least, usual in zip(self, floor, noise or NONE, strict=True)
        )

    def __str__(self) -> str:
        return f"{percent(self.loss)} in the loss and {percent(self.weights)} in the updates"


NONE, SAME, ROUNDED = Gap(0, 0), Gap(1e-5, 1e-3), Gap(0.01, 0.1)  # what float32 and bfloat16 are always allowed
WORST = 1e6  # stands for a NaN, or for weights that cannot be paired


def percent(share: float) -> str:
    return (
        "0%" if not share else "under 0.01%" if share < 1e-4 else f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"
    )


def losses(record: Message) -> list[float]:
    return list(map(float, record["losses"]))


def _apart(original: list[str], other: list[str], order: float) -> float:
    if len(original) != len(other):
        return WORST
    first, second = np.array(original, float), np.array(other, float)
    known = np.isfinite(first)  # a GradScaler's first steps may overflow
    if not np.isfinite(second[known]).all():
        return WORST
    difference, size = (
        float(np.linalg.norm(each[known], order)) if known.any() else 0 for each in (first - second, first)
    )
    return min(WORST, difference / size) if size else float(difference > 0)


def gap(original: list[Message], other: list[Message]) -> Gap:
    """From each rank's record. The rank that differs most counts."""
    found = []
    for one, two in zip(original, other, strict=False):
        moves = [_apart(*pair, 2) for pair in zip(one["moves"], two["moves"], strict=False) if any(map(float, pair[0]))]
        weights = WORST if len(one["moves"]) != len(two["moves"]) or WORST in moves else statistics.median(moves or [0])
        found.append(Gap(_apart(one["losses"], two["losses"], math.inf), weights))
    return Gap(*map(max, zip(*found, strict=True)))
