"""What the lines of the user's source cost: each on its own, and grouped under the call that leads to them."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import NamedTuple

from scalelab.results.findings import Where
from scalelab.results.format import Experiment, LineCost, Place
from scalelab.results.points import maybe
from scalelab.results.stats import Estimate, exact, mean

MOSTLY = 0.75
Proven = tuple[list[LineCost], float]  # a cause's lines, and the seconds that an experiment gives it


class Line(NamedTuple):
    where: Where
    code: str
    seconds: Estimate  # per step
    parts: list[LineCost]  # the costliest first

    @property
    def heart(self) -> Where:
        """The line within it that costs most."""
        return Where(*self.parts[0].stack[-1])

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for part in self.parts if part.seconds >= self.parts[0].seconds / 3 for rank in part.ranks})

    @property
    def late_s(self) -> float:
        """Of its seconds, what the usual rank does not spend on it."""
        return sum(part.late_share * part.seconds for part in self.parts)

    def who_and_when(self, world_size: int) -> str:
        """Such as "on rank 0, every 10 steps". Empty for a line that every rank runs in every step."""
        ranks = self.ranks
        named = ", ".join(map(str, ranks[:4])) + " and more" * (len(ranks) > 4)
        who = [f"on {'ranks' if len(ranks) > 1 else 'rank'} {named}"] if len(ranks) < world_size else []
        return ", ".join(who + [f"every {self.parts[0].every} steps"] * (self.parts[0].every > 1))


def _sum_s(costs: Iterable[LineCost]) -> float:
    return sum(cost.seconds for cost in costs)


def total(costs: list[LineCost]) -> Estimate:
    each = [astuple(maybe(mean, cost.samples_s) or exact(cost.seconds)) for cost in costs]
    return Estimate(*map(sum, zip(*each, strict=True))).clipped(0, math.inf)


def scaled(costs: list[LineCost], whole_s: float, proven: Iterable[Proven]) -> list[LineCost]:
    """So that they add up to an untraced step: tracing slows a step, and the machine's speed drifts.

    What an experiment has measured gets that cost, a line that sleeps keeps its own, and the others share the rest.
    """
    factors = {id(cost): 1.0 for cost in costs if cost.sleeps}
    for own, seconds in proven:
        factors |= dict.fromkeys(map(id, own), seconds / (_sum_s(own) or 1))
    fixed_s = sum(factors.get(id(cost), 0) * cost.seconds for cost in costs)
    rest_s = _sum_s(cost for cost in costs if id(cost) not in factors)
    factor = (whole_s - fixed_s) / (rest_s or 1)
    if fixed_s > whole_s:  # its sleep was longer while it was traced
        factors = {}
        factor = whole_s / _sum_s(costs)
    return [
        cost.model_copy(update={"samples_s": [factors.get(id(cost), factor) * each for each in cost.samples_s]})
        for cost in costs
    ]


class Source:
    def __init__(self, experiment: Experiment, costs: list[LineCost]) -> None:
        self.experiment = experiment
        self.costs = sorted((cost for cost in costs if cost.stack[-1][0]), key=lambda cost: -cost.seconds)
        self.lines = self._grouped(self.costs, lambda cost: cost.stack[-1])  # without the user's lines that each calls

    def code(self, file: str, line: int) -> str:
        return self.experiment.source.get(file, {}).get(line, "").strip()

    def _grouped(self, costs: Iterable[LineCost], place_of: Callable[[LineCost], Place]) -> list[Line]:
        """The costliest first."""
        groups: dict[Place, list[LineCost]] = defaultdict(list)
        for cost in costs:
            groups[place_of(cost)].append(cost)
        lines = [Line(Where(*place), self.code(*place), total(parts), parts) for place, parts in groups.items()]
        return sorted(lines, key=lambda line: -line.seconds.value)

    def _by_call(self, wanted: Callable[[LineCost], bool]) -> list[Line]:
        """The wanted costs, each under the outermost line that leads to little else."""

        def outermost(cost: LineCost) -> Place:
            for depth, place in enumerate(cost.stack, 1):
                within = [each for each in self.costs if each.stack[:depth] == cost.stack[:depth]]
                trains = any(each.kind == "backward" for each in within)
                if not trains and _sum_s(filter(wanted, within)) >= MOSTLY * _sum_s(within):
                    return place
            return cost.stack[-1]

        return self._grouped(filter(wanted, self.costs), outermost)

    def beside_training(self) -> list[Line]:
        def is_update(cost: LineCost) -> bool:
            """A script without an optimizer has lines of its own for that."""
            code = " ".join(self.code(*place) for place in cost.stack[-2:])
            return "optimizer" not in self.experiment.places and bool(
                re.search(r"grad|\blr\b|_\(|[-+*]=|\.data\b", code)
            )

        return self._by_call(lambda cost: cost.kind == "other" and cost.part != "trainer" and not is_update(cost))

    def loading(self) -> Where | None:
        """The call that makes the batches."""
        return next((line.where for line in self._by_call(lambda cost: cost.kind == "input")), None)

    def straggling(self, imbalance_s: float) -> Line | None:
        """The line that the late rank spends time on and the usual one does not, if it is much of the imbalance."""
        lines = self._by_call(lambda cost: cost.late_share >= MOSTLY)
        return next((line for line in lines[:1] if line.late_s >= imbalance_s / 3), None)
