"""Picks points out of an experiment, and reads quantities off them."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scalelab.results.format import Experiment, Point, Result
from scalelab.results.stats import ByRound, Estimate, NotMeasured, geometric, mean, ratio

MATERIAL = 1.1  # a ratio below this explains no slowdown that anyone would ask about
GOOD_EFFICIENCY = 0.8  # of linear scaling
INPUT_BOUND_PCT = 20  # of a step spent waiting for input
STATUS_WORDS = {"out-of-memory": "out of memory", "timeout": "over the time limit", "skipped": "cannot run here"}


def splits_batch(point: Point) -> bool:
    """Whether its workers were given one batch to split."""
    return bool(point.facts.get("split"))


def traits(point: Point) -> dict[str, Any]:
    """What can tell a point from others of its name, the most telling first."""
    batches = [("batch", point.global_batch // point.workers), ("global_batch", point.global_batch)]
    own = {key: value for key, value in point.tags.items() if key != "lr"} | {"workers": point.workers}
    own |= dict(batches[::-1] if splits_batch(point) else batches)
    fields = ("loader_workers", "threads", "worker_kind", "workload", "strategy", "status", "name")
    return own | {field: getattr(point, field) for field in fields} | point.tags


def select(experiment: Experiment, name: str | None = None, /, **wanted: Any) -> list[Point]:
    """The points with this name and these fields or tags, whatever their status."""
    if name is not None:
        wanted["name"] = name
    return [point for point in experiment.points if wanted.items() <= traits(point).items()]


def named(experiment: Experiment, names: list[str], **wanted: Any) -> list[Point]:
    """The points that ran under any of these names, in the names' order."""
    return [point for name in names for point in ok(select(experiment, name, **wanted))]


def pick(experiment: Experiment, name: str | None = None, /, most: str = "", **wanted: Any) -> Point:
    """The one such point, or of several the one with the `most` of a field or tag."""
    points = select(experiment, name, **wanted)
    if not points:
        raise NotMeasured(f"This run has no setting “{name}”{f' with {wanted}' if wanted else ''}.")
    if most:
        return max(points, key=lambda point: traits(point).get(most) or 0)
    if len(points) > 1:
        raise NotMeasured(f"This run has {len(points)} settings called “{name}”, where one was expected.")
    return points[0]


def baseline_of(point: Point, candidates: list[Point]) -> Point:
    """The candidate that a point was varied from: it has the same tags, and then as much else in common as any."""
    own = traits(point)
    partitioned = point.worker_kind == "partitions"
    for key in [key for key in point.tags if key != "lr" and len({each.tags.get(key) for each in candidates}) > 1]:
        candidates = [each for each in candidates if each.tags.get(key) == own[key]]
    candidates = [each for each in candidates if (each.worker_kind == "partitions") == partitioned] or candidates
    for key in ["workload", *own]:
        candidates = [each for each in candidates if traits(each).get(key) == own[key]] or candidates
    if len(candidates) != 1:
        raise NotMeasured(f"No single setting is the baseline of “{point.name}”.")
    return candidates[0]


def usable(point: Point) -> Point:
    if point.status == "skipped":
        raise NotMeasured(point.note)
    if point.status != "ok":
        threads = f" with {point.threads} threads" * (point.threads > 1)
        raise NotMeasured(f"“{point.name}”{threads} at batch {point.global_batch} went {STATUS_WORDS[point.status]}.")
    return point


def ok(points: list[Point]) -> list[Point]:
    return [point for point in points if point.status == "ok"]


def maybe(quantity: Callable[..., Any], *args: Any) -> Any:
    """The quantity, or None where it was not measured."""
    with suppress(NotMeasured):
        return quantity(*args)


def missed_seeds(point: Point) -> int:
    """How many of a training setting's runs did not reach the target."""
    return sum(not run.reached for run in usable(point).samples)


def trains(point: Point) -> bool:
    return any(sample.reached is not None for sample in point.samples)


def to_target(point: Point, field: str = "elapsed_s") -> ByRound:
    """By seed, and only if every seed reached the target: an average over the lucky ones would flatter the setting."""
    missed = missed_seeds(point)
    if missed:
        raise NotMeasured(f"“{point.name}” missed the target in {missed} of {len(point.samples)} seeds.")
    return {run.round: getattr(run, field) for run in point.samples}


def step_times(point: Point) -> ByRound:
    return {sample.round: sample.step_s for sample in usable(point).samples}


def rates(point: Point) -> ByRound:
    """Samples per second, by round."""
    return {number: point.global_batch / step_s for number, step_s in step_times(point).items()}


def step_s(point: Point) -> Estimate:
    return geometric(step_times(point).values())


def samples_per_s(point: Point) -> Estimate:
    return geometric(rates(point).values())


def speedup(point: Point, baseline: Point) -> Estimate:
    """In samples per second or, between two training runs, in time to the target."""
    if trains(point) and trains(baseline):
        return ratio(to_target(baseline), to_target(point))
    return ratio(rates(point), rates(baseline))


def step_ratio(point: Point, baseline: Point) -> Estimate:
    """How many times as long a step takes."""
    return ratio(step_times(point), step_times(baseline))


def phase_pct(point: Point, phase: str) -> Estimate:
    timed = [sample.phases_s for sample in usable(point).samples if sample.phases_s]
    return mean(100 * phases.get(phase, 0) / sum(phases.values()) for phases in timed).clipped(0, 100)


def phase_shares(point: Point) -> dict[str, float]:
    spent = sum((Counter(sample.phases_s) for sample in point.samples), Counter())
    return {phase: seconds / spent.total() for phase, seconds in spent.items()} or {"step": 1}


def gpu_pct(point: Point) -> Estimate:
    readings = [each.gpu_utilization_pct for each in usable(point).samples if each.gpu_utilization_pct is not None]
    if len(readings) < 2:
        raise NotMeasured("NVML gave no utilisation for this setting.")
    return mean(readings).clipped(0, 100)


def cpu_cores(point: Point) -> Estimate:
    return mean(sample.cpu_cores for sample in usable(point).samples if sample.cpu_cores is not None).clipped(0, 1e6)


def fact(point: Point, name: str) -> float:
    if name not in usable(point).facts:
        raise NotMeasured(f"This machine gave no {name} for “{point.name}”.")
    return point.facts[name]


def adds_compute(point: Point) -> bool:
    """Whether more of these workers can compute more at once."""
    return point.worker_kind not in ("shared-gpu", "shared-cores")


def experiment_of(result: Result, name: str) -> Experiment:
    """An edited notebook may have left any experiment out."""
    if name not in result.experiments:
        raise NotMeasured(f"This run has no experiment “{name}”.")
    return result.experiments[name]
