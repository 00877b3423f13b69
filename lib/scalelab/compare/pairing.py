"""Sets the settings of two results side by side."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from scalelab.causes import breakdown as causes
from scalelab.results.findings import other_load
from scalelab.results.format import Point, Result
from scalelab.results.points import maybe, rates, step_times, to_target, trains
from scalelab.results.stats import Estimate, NotMeasured, around, from_logs, geometric, mean
from scalelab.results.words import plural

# Two runs were not interleaved, so they can differ by this factor with nothing changed. docs/figures.md has the check.
DRIFT = 1.25
Outcome = Literal["faster", "slower", "may be drift", "different work", "cannot tell"]
# Parameters that change what a sample costs without renaming the workload, with their experiments if not all.
WORK: dict[str, tuple[str, ...]] = dict.fromkeys(("data", "frames_folder", "side", "iterations"), ()) | {
    "pairs": ("stages", "split", "savings"),
    "width": ("op-size", "causes", "one-process", "many", "function", "timeline"),
    "large_width": ("large",),
}
# Points are paired by the first of these under which each is the only one in its experiment.
LOOSENINGS = [
    (),
    ("kind", "threads", "lr", "model_steps", "scaling", "worker_batch"),
    ("kind", "threads", "lr", "model_steps", "scaling", "worker_batch", "batch", "model_batch", "loaders"),
]


@dataclass(frozen=True)
class Row:
    experiment: str
    setting: str
    unit: str  # of a and b
    a: Estimate | None
    b: Estimate | None
    ratio: Estimate | None  # B's speed over A's, whatever the unit
    outcome: Outcome  # of B
    note: str = ""


def unpaired_ratio(top: Iterable[float], bottom: Iterable[float]) -> Estimate:
    """For rounds of two separate runs: Welch's interval over the logarithms. It knows nothing of drift between them."""
    logs = [list(map(math.log, each)) for each in (top, bottom)]
    centre = mean(logs[0]).value - mean(logs[1]).value
    parts = [(statistics.variance(each) / len(each), len(each) - 1) for each in logs]
    variance, spread = sum(part for part, _ in parts), sum(part**2 / freedom for part, freedom in parts)
    return from_logs(around(centre, math.sqrt(variance), variance**2 / spread if spread else 1))


def _traits(point: Point) -> dict[str, Any]:
    own = {"name": point.name, "workers": point.workers, "batch": point.global_batch, "kind": point.worker_kind}
    own |= {"threads": point.threads, "loaders": point.loader_workers}
    tags = {("model_batch" if key == "batch" else key): value for key, value in point.tags.items()}
    return own | tags | {"emulated": "emulated" in tags, "one rank alone": point.strategy == "alone"}


def pair_points(results: tuple[Result, Result], experiment: str) -> list[tuple[Point, Point]]:
    ours, theirs = (compared_points(result, experiment) for result in results)
    partners: dict[int, Point] = {}
    for ignored in LOOSENINGS:
        keys = [
            [frozenset(each for each in _traits(point).items() if each[0] not in ignored) for point in points]
            for points in (ours, theirs)
        ]
        counts = [Counter(each) for each in keys]
        for index, key in enumerate(keys[0]):
            if counts[0][key] == counts[1][key] == 1:
                partners.setdefault(index, theirs[keys[1].index(key)])
    return [(ours[index], partners[index]) for index in sorted(partners)]


def _label(a: Point, b: Point, peers: list[Point]) -> str:
    """What tells the setting from its namesakes, and what changed from A to B."""
    before, after = (_traits(point) | {"workload": point.workload} for point in (a, b))
    namesakes = [_traits(point) for point in peers if point.name == a.name]
    parts = [a.name, plural(a.workers, "worker") if a.workers == b.workers else f"{a.workers} → {b.workers} workers"]
    for key in [key for key in before if key not in ("name", "workers", "model_steps")]:
        if before[key] != after.get(key):
            parts.append(f"{key} {before[key]} → {after.get(key)}".removeprefix("kind ").removeprefix("workload "))
        elif before[key] is True:
            parts.append(key)
        elif key != "workload" and len({each.get(key) for each in namesakes if each["workers"] == a.workers}) > 1:
            parts.append(f"{key} {before[key]}")
    return ", ".join(parts)


def is_busy(result: Result, experiment: str) -> bool:
    return bool(other_load(result.experiments[experiment], result.machine))


def repeats_samples(result: Result) -> bool:
    return result.study == causes.STUDY and causes.breakdown(result).verdict in ("duplicate-data", "epoch-not-split")


def batch_known(result: Result) -> bool:
    return all(experiment.facts.get("batch_known", 1) for experiment in result.experiments.values())


def _target(result: Result) -> float | None:
    return next(
        (each.facts["target_accuracy"] for each in result.experiments.values() if "target_accuracy" in each.facts), None
    )


def _other_work(results: tuple[Result, Result], experiment: str, a: Point, b: Point) -> list[str]:
    """What makes B's sample, or its run to the target, another task than A's."""
    ours, theirs = (result.parameters for result in results)
    found = [
        name for name, own in WORK.items() if experiment in (own or [experiment]) and ours.get(name) != theirs.get(name)
    ]
    if a.workload != b.workload:
        found.append("workload")
    if trains(a) and _target(results[0]) != _target(results[1]):
        found.append("target accuracy")
    return found


def _quantity(results: tuple[Result, Result], a: Point, b: Point) -> tuple[str, Callable[[Result, Point], list[float]]]:
    """A unit, and what gives a point's values in it."""
    if trains(a) or trains(b):
        return "s to target", lambda _, point: list(to_target(point).values())
    if "message_bytes" in a.tags or not all(map(batch_known, results)):
        return "ms a step", lambda _, point: [1000 * each for each in step_times(point).values()]
    return "samples/s", lambda result, point: [
        rate / (point.workers if repeats_samples(result) else 1) for rate in rates(point).values()
    ]


def row(results: tuple[Result, Result], experiment: str, a: Point, b: Point) -> Row:
    unit, quantity = _quantity(results, a, b)
    values, notes = [], []
    for side, result, point in zip("AB", results, (a, b), strict=True):
        try:
            geometric(found := quantity(result, point))
        except NotMeasured as reason:
            found = []
            notes.append(f"{side}: {reason}")
        values.append(found)
        if is_busy(result, experiment):
            notes.append(f"{side}: Other programs were running.")
    if not all(map(batch_known, results)):
        notes.append("The samples in a step are not known.")
    ratio = maybe(unpaired_ratio, *(reversed(values) if unit == "samples/s" else values))
    outcome: Outcome = "cannot tell"
    if work := _other_work(results, experiment, a, b):
        outcome = "different work"
        notes.append(f"They differ in {', '.join(work)}.")
    elif ratio and ratio.side_of(1) and not notes:
        outcome = "faster" if ratio.low > DRIFT else "slower" if ratio.high < 1 / DRIFT else "may be drift"
    label = _label(a, b, results[0].experiments[experiment].points)
    ours, theirs = (maybe(geometric, each) for each in values)
    return Row(experiment, label, unit, ours, theirs, ratio, outcome, " ".join(notes))


def compared_points(result: Result, experiment: str) -> list[Point]:
    """Of a diagnosis, only the script as it is. A search's rejected trials were cut short."""
    points = result.experiments[experiment].points
    if result.study == causes.STUDY:
        return [point for point in points if point.name == "as is"]
    return [point for point in points if point.status != "skipped" and point.name != "trial"]
