"""What the lines of the user's source cost: each on its own, and grouped under the call that leads to them."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

from scalelab.results.findings import Where
from scalelab.results.format import Experiment, LineCost, Place, Point
from scalelab.results.points import maybe, step_times
from scalelab.results.stats import Estimate, exact, mean

MOSTLY = 0.75


@dataclass(frozen=True)
class Line:
    where: Where
    code: str
    seconds: Estimate  # per step
    ranks: tuple[int, ...]
    every: int
    late_s: float  # of its seconds, what the usual rank does not spend on it
    parts: tuple[LineCost, ...]  # the costliest first, scaled to the step

    @property
    def heart(self) -> Where:
        """The line within it that costs most."""
        return Where(*self.parts[0].stack[-1])


def _sum_s(costs: Iterable[LineCost]) -> float:
    return sum(cost.seconds for cost in costs)


def scaled(experiment: Experiment, top: Point) -> list[LineCost]:
    """So that they add up to an untraced step: tracing slows a step, and the machine's speed drifts."""
    costs, times = experiment.lines, list(step_times(top).values()) if top.samples else []
    if not costs or not times:
        return [cost for cost in costs if cost.stack[-1][0]]
    start_s = statistics.fmean(sample.phases_s.get("epoch-start", 0) for sample in top.samples)
    factor = max(0, min(statistics.fmean(times), statistics.median(times)) - start_s) / _sum_s(costs)
    # The start of a long epoch is timed apart, and belongs to the line that asks the loader for a batch.
    asks = next((cost for cost in costs if cost.kind == "input" and cost.part), None)
    return [
        cost.model_copy(update={"samples_s": [factor * each + start_s * (cost is asks) for each in cost.samples_s]})
        for cost in costs
        if cost.stack[-1][0]
    ]


def total(costs: Iterable[LineCost]) -> Estimate:
    each = [astuple(maybe(mean, cost.samples_s) or exact(cost.seconds)) for cost in costs]
    return Estimate(*map(sum, zip(*each, (0.0, 0.0, 0.0), strict=True))).clipped(0, float("inf"))


def _grouped(experiment: Experiment, costs: Iterable[LineCost], place_of: Callable[[LineCost], Place]) -> list[Line]:
    groups: dict[Place, list[LineCost]] = defaultdict(list)
    for cost in sorted(costs, key=lambda cost: cost.seconds, reverse=True):
        groups[place_of(cost)].append(cost)
    found = []
    for (file, line), parts in groups.items():
        ranks = sorted({rank for part in parts if part.seconds >= parts[0].seconds / 3 for rank in part.ranks})
        late_s, code = sum(part.late_share * part.seconds for part in parts), experiment.source.get(file, {})
        found.append(
            Line(
                Where(file, line),
                code.get(line, "").strip(),
                total(parts),
                (*ranks,),
                parts[0].every,
                late_s,
                (*parts,),
            )
        )
    return sorted(found, key=lambda line: -line.seconds.value)


def by_line(experiment: Experiment, costs: list[LineCost]) -> list[Line]:
    """Without the user's other lines that each one calls. The costliest first."""
    return _grouped(experiment, costs, lambda cost: cost.stack[-1])


def by_call(experiment: Experiment, costs: list[LineCost], wanted: Callable[[LineCost], bool]) -> list[Line]:
    """The wanted costs, each under the outermost line that leads to little else. The costliest first."""
    under: dict[tuple[Place, ...], list[LineCost]] = defaultdict(list)
    for cost in costs:
        for depth in range(len(cost.stack)):
            under[(*cost.stack[: depth + 1],)].append(cost)

    def outermost(cost: LineCost) -> Place:
        for depth, place in enumerate(cost.stack):
            within = under[(*cost.stack[: depth + 1],)]
            trains = any(each.kind == "backward" for each in within)
            if not trains and _sum_s(filter(wanted, within)) >= MOSTLY * _sum_s(within):
                return place
        return cost.stack[-1]

    return _grouped(experiment, filter(wanted, costs), outermost)


def beside_training(experiment: Experiment, costs: list[LineCost]) -> list[Line]:
    def is_update(cost: LineCost) -> bool:
        """A script without an optimizer has lines of its own for that."""
        code = " ".join(experiment.source.get(file, {}).get(line, "") for file, line in cost.stack[-2:])
        return "optimizer" not in experiment.places and bool(re.search(r"grad|\blr\b|_\(|[-+*]=|\.data\b", code))

    return by_call(experiment, costs, lambda c: c.kind == "other" and c.part != "trainer" and not is_update(c))


def loading(experiment: Experiment, costs: list[LineCost]) -> Where | None:
    """The call that makes the batches."""
    return next((line.where for line in by_call(experiment, costs, lambda cost: cost.kind == "input")), None)


def straggling(experiment: Experiment, costs: list[LineCost], imbalance_s: float) -> Line | None:
    """The line that the late rank spends time on and the usual one does not, if it is much of the imbalance."""
    found = by_call(experiment, costs, lambda cost: cost.late_share >= MOSTLY)
    return next((line for line in found[:1] if line.late_s >= imbalance_s / 3), None)


def place(experiment: Experiment, *topics: str) -> Where | None:
    """The line that made the first of these settings that is known."""
    return next((Where(*experiment.places[topic]) for topic in topics if topic in experiment.places), None)


def who_and_when(line: Line, ranks: int) -> str:
    """Such as "on rank 0, every 10 steps". Empty for a line that every rank runs in every step."""
    named = ", ".join(map(str, line.ranks[:4])) + (" and more" if len(line.ranks) > 4 else "")
    who = f"on {'ranks' if len(line.ranks) > 1 else 'rank'} {named}" if len(line.ranks) < ranks else ""
    return ", ".join(filter(None, [who, f"every {line.every} steps" if line.every > 1 else ""]))
