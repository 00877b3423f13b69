"""Estimates with 95% Student t intervals over rounds.

At 3 to 5 rounds a nominal 95% bootstrap covers only 76 to 85%, so there is no bootstrap here.
"""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from scalelab.errors import BadInput

CONFIDENCE = 0.95
ByRound = Mapping[int, float]


class NotMeasured(BadInput):
    """The samples that a figure needs are not there. The message is a sentence that says why."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def inverse(self) -> "Estimate":
        return Estimate(1 / self.value, 1 / self.high, 1 / self.low)

    def clipped(self, low: float, high: float) -> "Estimate":
        return Estimate(*(min(high, max(low, each)) for each in (self.value, self.low, self.high)))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def side_of(self, threshold: float) -> int:
        """1 if the whole interval is above the threshold, -1 if it is below, and 0 if we cannot tell."""
        return (self.low > threshold) - (self.high < threshold)


def exact(value: float) -> Estimate:
    """For a quantity that is counted once, such as memory."""
    return Estimate(value, value, value)


def mean(values: Iterable[float]) -> Estimate:
    from scipy.special import stdtrit  # slow to import, and no worker needs it

    values = list(values)
    if len(values) < 2:
        raise NotMeasured("Fewer than two rounds gave a value.")
    centre = statistics.fmean(values)
    error = statistics.stdev(values) / math.sqrt(len(values))
    margin = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2)) * error
    return Estimate(centre, centre - margin, centre + margin)


def from_logs(logs: Estimate) -> Estimate:
    return Estimate(*(math.exp(min(each, 300)) for each in (logs.value, logs.low, logs.high)))


def geometric(values: Iterable[float]) -> Estimate:
    """For times, rates and ratios, whose noise multiplies."""
    return from_logs(mean(map(math.log, values)))


def ratio(top: ByRound, bottom: ByRound) -> Estimate:
    """Taken round by round, so that drift between rounds cancels."""
    return geometric(top[number] / bottom[number] for number in top if number in bottom)
