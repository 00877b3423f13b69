"""Groups a timing table's rows into series. Where a header can mean two things, both speed-ups are worked out."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from scalelab.explain import headers
from scalelab.explain.cells import Row
from scalelab.explain.record import printable


class Run(NamedTuple):
    row: Row
    workers: int
    per_s: float  # of whatever the column measures
    numbers: dict[str, float]  # batch sizes and the like, by role
    labels: dict[str, str]  # the cells that may tell it from another run, by header


def _tells_apart(header: str, runs: list[Run]) -> bool:
    counts, cells = defaultdict(set), defaultdict(set)
    for run in runs:
        counts[run.labels[header]].add(run.workers)
        cells[run.workers].add(run.labels[header])
    role, in_words = headers.role(header), any(re.search(r"[^\W\d]", cell) for cell in counts)
    recurs = [len(each) > 1 for each in counts.values()]
    if role in ("repeat", "speed-up"):
        return False
    if any(len(each) > 1 for each in cells.values()):  # else such rows are repeats, and this is one more result
        return bool(role) or in_words or any(recurs)
    return in_words and len(recurs) > 1 and all(recurs)  # such as one model on few workers, and another on many


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """By name. A baseline that stands alone, such as "single GPU", serves every series."""
    keys, series = [header for header in runs[0].labels if _tells_apart(header, runs)], defaultdict(list)
    for run in runs:
        parts = (f"{key} {cell}" if cell[0].isdigit() else cell for key in keys if (cell := run.labels[key]))
        series[printable(", ".join(parts), 80)].append(run)
    least = min(run.workers for run in runs)
    firsts = [each for each in series.values() if any(run.workers == least for run in each)]
    shared = firsts[0] if len(firsts) == 1 and {run.workers for run in firsts[0]} == {least} else []
    whole = {name: shared + each for name, each in series.items() if each is not shared}
    return {name: each for name, each in whole.items() if len({run.workers for run in each}) > 1}


def _readings(quantity: str, roles: dict[str, int]) -> dict[str, Callable[[Run], float]]:
    """For each thing that the headers may mean, the samples in one unit of what was measured."""
    if quantity in ("samples", "epoch"):
        return {"": lambda run: 1}
    ways: dict[str, Callable[[Run], float]]
    if "global batch" in roles:
        ways = {"": lambda run: run.numbers["global batch"]}
    elif "worker batch" in roles:
        ways = {"": lambda run: run.numbers["worker batch"] * run.workers}
    elif "batch" in roles:
        ways = {
            "the batch is global": lambda run: run.numbers["batch"],
            "the batch is per GPU": lambda run: run.numbers["batch"] * run.workers,
        }
    else:
        ways = {"the global batch is fixed": lambda run: 1, "the batch per GPU is fixed": lambda run: run.workers}
    if "accumulation" in roles and "global batch" not in roles:
        ways = {
            " and ".join(filter(None, [name, f"a step is {'one micro-batch' if micro else 'one update'}"])): (
                lambda run, way=way, micro=micro: way(run) * (1 if micro else run.numbers["accumulation"])  # type: ignore[misc]
            )
            for name, way in ways.items()
            for micro in (False, True)
        }
    if quantity == "time":
        per_step = {" and ".join(filter(None, ["the time is per step", name])): way for name, way in ways.items()}
        return {"the time is for an epoch": lambda run: 1} | per_step
    return ways


def describe(runs: list[Run], quantity: str, roles: dict[str, int]) -> dict[str, Any]:
    by_count: dict[int, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.workers):
        by_count[run.workers].append(run)
    curves: dict[tuple[float, ...], str] = {}
    for meaning, size in _readings(quantity, roles).items():
        rates = [statistics.harmonic_mean([run.per_s * size(run) for run in each]) for each in by_count.values()]
        curves.setdefault(tuple(float(f"{rate / rates[0]:.9g}") for rate in rates), meaning)
    counts, (first, *_, last) = list(by_count), by_count.values()
    speedup = next(iter(curves))[-1] if len({curve[-1] for curve in curves}) == 1 else None
    stated = last[0].numbers.get("speed-up")  # the table may count from a row that it does not show
    return {
        "workers": counts,
        "speedup": speedup,
        "efficiency": speedup and speedup * counts[0] / counts[-1],
        "measure": quantity,
        "readings": [{"if": meaning, "speedups": list(curve)} for curve, meaning in curves.items()],
        "steps_per_s_ratio": last[0].per_s / first[0].per_s if quantity == "step" else None,
        "stated_speedup": stated and stated / (first[0].numbers.get("speed-up") or 1),
    }
