"""Two curves against batch size: where a step stops being free, and where a larger batch stops saving steps."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from scalelab.results.format import Point
from scalelab.results.points import ok, rates, samples_per_s, step_times
from scalelab.results.stats import Estimate, NotMeasured, geometric
from scalelab.results.words import rounded


@dataclass(frozen=True)
class Knee:
    batch: Estimate
    where: Literal["below", "within", "above"]  # the measured batch sizes, with a factor of two to spare

    def words(self, noun: str = "sample") -> str:
        if self.where == "within":
            return f"Below about {rounded(self.batch)[0]} {noun}s, most of a step is a fixed cost that no split lowers."
        if self.where == "below":
            return "Even at the smallest batch, much of a step grows with the batch."
        return "Even at the largest batch, much of a step may be fixed cost."


def knee(points: list[Point]) -> Knee:
    """Where the flat line through the smallest batch's step time meets the best rate's proportional line."""
    points = sorted(ok(points), key=lambda point: point.global_batch)
    if len(points) < 2:
        raise NotMeasured("A knee needs at least two batch sizes that ran.")
    floor_s = step_times(points[0])
    best = rates(max(points, key=lambda point: samples_per_s(point).value))
    batch = geometric(floor_s[number] * best[number] for number in floor_s if number in best)
    if batch.value < 2 * points[0].global_batch:
        return Knee(batch, "below")
    return Knee(batch, "above" if batch.value > points[-1].global_batch / 2 else "within")


def fit_critical_batch(steps: dict[int, float]) -> tuple[float, float]:
    """Fit steps = fewest × (1 + critical / batch) on a log scale (McCandlish et al.). Returns (critical, fewest)."""
    candidates = np.geomspace(min(steps) / 30, max(steps) * 30, 2000)
    log_fewest = np.log(list(steps.values())) - np.log1p(candidates[:, None] / list(steps))
    best = log_fewest.var(axis=1).argmin()
    return float(candidates[best]), math.exp(log_fewest[best].mean())
