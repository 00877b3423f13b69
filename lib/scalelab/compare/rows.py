"""Judges a pair of settings: B's speed over A's, and whether that may be believed."""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from scalelab.causes.breakdown import STUDY, Breakdown
from scalelab.compare.pairing import Pair
from scalelab.results.findings import other_load
from scalelab.results.format import Point, Result
from scalelab.results.points import rates, step_times, to_target, trains
from scalelab.results.stats import Estimate, NotMeasured, geometric

# Two runs were not interleaved, so they can differ by this factor with nothing changed. docs/figures.md has the check.
DRIFT = 1.25
Outcome = Literal["faster", "slower", "may be drift", "different work", "cannot tell"]
# Parameters that change what a sample costs without renaming the workload, with their experiments if not all.
WORK: dict[str, tuple[str, ...]] = {
    "data": (),
    "frames_folder": (),
    "side": (),
    "iterations": (),
    "i3d_width": ("stages", "split", "savings", "compiled"),
    "pairs": ("stages", "split", "savings"),
    "width": ("op-size", "causes", "one-process", "many", "function", "timeline", "sharding"),
    "large_width": ("large",),
}


@dataclass
class Row:
    experiment: str
    setting: str
    unit: str  # of a and b
    a: Estimate | None = None
    b: Estimate | None = None
    ratio: Estimate | None = None  # B's speed over A's, whatever the unit
    outcome: Outcome = "cannot tell"  # of B
    note: str = ""


def unpaired_ratio(top: list[float], bottom: list[float]) -> Estimate:
    """For rounds of two separate runs: Welch's interval over the logarithms. It knows nothing of drift between them."""
    with warnings.catch_warnings(action="ignore"):  # of rounds that do not vary; if all are equal, the ends are NaN
        welch = stats.ttest_ind(np.log(top), np.log(bottom), equal_var=False)
        low, high = np.exp(np.nan_to_num(welch.confidence_interval())).tolist()
    return Estimate((low * high) ** 0.5, low, high)


def repeats_samples(result: Result) -> bool:
    return result.study == STUDY and Breakdown(result).verdict in ("duplicate-data", "epoch-not-split")


def _targets(result: Result) -> set[float]:
    return {each.facts["target_accuracy"] for each in result.experiments.values() if "target_accuracy" in each.facts}


def _other_work(a: Result, b: Result, experiment: str, pair: Pair) -> list[str]:
    """What makes B's sample, or its run to the target, another task than A's."""
    differs = {
        name: a.parameters.get(name) != b.parameters.get(name)
        for name, experiments in WORK.items()
        if not experiments or experiment in experiments
    }
    differs["workload"] = pair.a.workload != pair.b.workload
    differs["target accuracy"] = trains(pair.a) and _targets(a) != _targets(b)
    return list(filter(differs.get, differs))


def _values(result: Result, point: Point, unit: str) -> list[float]:
    if unit == "s to target":
        return list(to_target(point).values())
    if unit == "ms a step":
        return [1000 * step_s for step_s in step_times(point).values()]
    repeats = point.workers if repeats_samples(result) else 1
    return [rate / repeats for rate in rates(point).values()]


def judge(a: Result, b: Result, experiment: str, pair: Pair) -> Row:
    row = Row(experiment, pair.label, "samples/s")
    notes = []
    if not all(result.experiments[experiment].facts.get("batch_known", 1) for result in (a, b)):
        row.unit = "ms a step"
        notes.append("The samples in a step are not known.")
    elif "message_bytes" in pair.a.tags:
        row.unit = "ms a step"
    elif trains(pair.a) or trains(pair.b):
        row.unit = "s to target"

    values = {}
    means = {}
    for side, result, point in (("A", a, pair.a), ("B", b, pair.b)):
        try:
            values[side] = _values(result, point, row.unit)
            means[side] = geometric(values[side])
        except NotMeasured as reason:
            notes.append(f"{side}: {reason}")
        if other_load(result.experiments[experiment], result.machine):
            notes.append(f"{side}: Other programs were running.")
    row.a, row.b = map(means.get, "AB")
    if row.a and row.b:
        rise = unpaired_ratio(values["B"], values["A"])
        row.ratio = rise if row.unit == "samples/s" else rise.inverse()

    work = _other_work(a, b, experiment, pair)
    if work:
        row.outcome = "different work"
        notes.append(f"They differ in {', '.join(work)}.")
    elif row.ratio and row.ratio.side_of(1) and not notes:
        row.outcome = "faster" if row.ratio.low > DRIFT else "slower" if row.ratio.high < 1 / DRIFT else "may be drift"
    row.note = " ".join(notes)
    return row
