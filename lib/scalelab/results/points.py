"""Picks points out of an experiment, and reads quantities off them."""

from collections.abc import Callable
from typing import Any

from scalelab.results.format import CPU_KINDS, Experiment, Point
from scalelab.results.stats import Estimate, NotMeasured, geometric, mean, ratio

MATERIAL = 1.1  # a ratio below this explains no slowdown that anyone would ask about
INPUT_BOUND_PCT = 20  # of a step spent waiting for input
SLOW_SYNC_PCT = 20  # of a step; beyond it, efficiency falls below 80%
STATUS_WORDS = {"out-of-memory": "out of memory", "timeout": "over the time limit", "skipped": "cannot run here"}


def select(experiment: Experiment, name: str | None = None, **wanted: Any) -> list[Point]:
    """The points with this name and these fields or tags, whatever their status."""
    return [
        point
        for point in experiment.points
        if name in (None, point.name)
        and all(point.tags.get(key, getattr(point, key, None)) == value for key, value in wanted.items())
    ]


def pick(experiment: Experiment, name: str | None = None, **wanted: Any) -> Point:
    if not (found := select(experiment, name, **wanted)):
        raise NotMeasured(f"This run has no setting “{name}”.")
    return found[0]


def usable(point: Point) -> Point:
    if point.status == "skipped":
        raise NotMeasured(point.note)
    if point.status != "ok":
        raise NotMeasured(f"“{point.name}” at batch {point.global_batch} went {STATUS_WORDS[point.status]}.")
    return point


def ok(points: list[Point]) -> list[Point]:
    return [point for point in points if point.status == "ok"]


def maybe(quantity: Callable[..., Any], *args: Any) -> Any:
    """The quantity, or None where it was not measured."""
    try:
        return quantity(*args)
    except NotMeasured:
        return None


def missed_seeds(point: Point) -> int:
    """How many of a training setting's runs did not reach the target."""
    return sum(not run.reached for run in usable(point).samples)


def step_times(point: Point) -> dict[int, float]:
    return {sample.round: sample.elapsed_s / sample.steps for sample in usable(point).samples}


def rates(point: Point) -> dict[int, float]:
    """Samples per second, by round."""
    return {number: point.global_batch / step_s for number, step_s in step_times(point).items()}


def step_s(point: Point) -> Estimate:
    return geometric(step_times(point).values())


def step_ms(point: Point) -> Estimate:
    return step_s(point).scaled(1000)


def samples_per_s(point: Point) -> Estimate:
    return geometric(rates(point).values())


def speedup(point: Point, baseline: Point) -> Estimate:
    return ratio(rates(point), rates(baseline))


def phase_pct(point: Point, phase: str) -> Estimate:
    timed = [sample.phases_s for sample in usable(point).samples if sample.phases_s]
    return mean(100 * phases.get(phase, 0) / sum(phases.values()) for phases in timed).clipped(0, 100)


def gpu_pct(point: Point) -> Estimate:
    readings = [sample.gpu_utilization_pct for sample in usable(point).samples]
    if len(known := [pct for pct in readings if pct is not None]) < 2:
        raise NotMeasured("NVML gave no utilisation for this setting.")
    return mean(known).clipped(0, 100)


def cpu_cores(point: Point) -> Estimate:
    return mean(sample.cpu_cores for sample in usable(point).samples if sample.cpu_cores is not None).clipped(0, 1e6)


def fact(point: Point, name: str) -> float:
    if name not in usable(point).facts:
        raise NotMeasured(f"This machine gave no {name} for “{point.name}”.")
    return point.facts[name]


def on_gpu(point: Point) -> bool:
    return point.worker_kind not in CPU_KINDS


def adds_compute(point: Point) -> bool:
    """Whether more of these workers can compute more at once."""
    return point.worker_kind not in ("shared-gpu", "shared-cores")
