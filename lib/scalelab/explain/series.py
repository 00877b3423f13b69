"""Groups timed runs into series. Where a timing can mean two things, both speed-ups are worked out."""

import re
import statistics
from collections import defaultdict
from itertools import chain
from typing import Any, NamedTuple

from scalelab.answers.harmless import printable
from scalelab.explain import headers
from scalelab.explain.cells import gpu_type
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Curve, Facts, Labels, Numbers, Series

RESULT = r"(?i)speed.?up|scaling|efficien|loss|\bacc(?!um)|\bmem|util|score|cost|price"
GOES_ALONG = r"(?i)link|network|connect|instance|node|note|comment"  # these may change with the workers
A_WORD = re.compile(r"\D{3,}")
NOISE = 1.3  # repeats of one run differ less


class TimedRun(NamedTuple):
    source: Any  # its line, or its id
    workers: int
    per_s: float  # of whatever was measured
    numbers: Numbers
    labels: Labels

    @property
    def accumulation(self) -> float:
        return self.numbers.get("accumulation", 1)

    @property
    def replicas(self) -> float:
        return 1 if "shared" in self.numbers else max(1, self.workers / self.numbers.get("sharing", 1))


Runs = list[TimedRun]


def _counts(runs: Runs) -> set[int]:
    return {run.workers for run in runs}


def _by_count(runs: Runs) -> list[Runs]:
    return [[run for run in runs if run.workers == count] for count in sorted(_counts(runs))]


def _is_identity(header: str, runs: Runs) -> bool:
    cells = {run.labels[header].lower() for run in runs} - {""}
    is_score = any(re.fullmatch(r"\d*[.,]\d+ ?%?", cell) for cell in cells)  # as under "precision"
    return headers.role(header) == "identity" and len(cells) > 1 and not is_score


def _tells_apart(header: str, runs: Runs) -> bool:
    counts = defaultdict(set)
    for run in runs:
        counts[run.labels[header]].add(run.workers)
    role = headers.role(header)
    in_words = any(re.search(r"[^\W\d]", cell) and cell != "N/A" for cell in counts)
    recurs = [len(each) > 1 for each in counts.values()]
    if role == "counter" or re.search(RESULT, header) or (role == "repeat" and not all(map(A_WORD.fullmatch, counts))):
        return False
    if sum(map(len, counts.values())) > len(_counts(runs)):  # some runs on the same workers differ in it
        return bool(role) or in_words or any(recurs)
    return (
        in_words and all(recurs) and len(recurs) > 1 and not re.search(GOES_ALONG, header)
    )  # one for few, one for many


def _by_name(runs: Runs, keys: list[str]) -> dict[str, Runs]:
    named = defaultdict(list)
    for run in runs:
        name = ""
        for key in keys:
            cell = run.labels[key]
            part = f"{key} {cell}" if re.fullmatch(r"[\d.,]+", cell) and not gpu_type(cell) else cell
            if part.lower() not in name.lower():
                name += f", {part}"
        named[printable(name[2:], 80)].append(run)
    return named


def find(runs: Runs, quantity: str, **more: Any) -> dict[str, Series]:
    """By name. Runs of different models or GPUs are never in one series. `more` gives further fields of each."""
    identities = [header for header in runs[0].labels if _is_identity(header, runs)]
    keys = [header for header in runs[0].labels if header in identities or _tells_apart(header, runs)]
    series = {}
    for alike in _by_name(runs, identities).values():
        named = _by_name(alike, keys)
        fewest = _by_count(alike)[0]
        first, *others = _by_name(fewest, keys)
        # A baseline that stands alone, or has no name, serves every series.
        baseline = fewest if not others and (not first or named[first] == fewest) else []
        for name, own in named.items():
            by_count = _by_count(own if name == first else baseline + own)
            if by_count[1:]:
                series[name] = _describe(by_count, quantity, name=name, **more)
    if not series:
        differ = " and ".join(f"“{name}”" for name in list(filter(None, _by_name(runs, keys)))[:4])
        raise Unreadable(f"It shows no scaling, because its runs differ in more than the worker count: {differ}.")
    return series


def common_roles(runs: Runs) -> set[str]:
    """Those of the numbers that all runs have. An accumulation that never changes does not matter."""
    roles = set.intersection(*(set(run.numbers) for run in runs))
    varies = len({run.accumulation for run in runs}) > 1
    return roles | {"accumulation"} if varies else roles - {"accumulation"}


def _samples(run: TimedRun, quantity: str, roles: set[str]) -> Numbers:
    """For each thing that the timing may mean, the samples in one unit of what was measured."""
    if quantity == "samples" and "unsure" in roles:
        return {"the rate is the whole job's": 1, "the rate is one GPU's": run.workers}
    if quantity == "epoch" and "weak" in roles:
        return {"the data set is fixed": 1, "the data set grows with the workers": run.workers}
    if quantity in ("samples", "epoch"):
        return {"": 1}
    if quantity == "time":
        per_step = _samples(run, "step", roles)
        return {"the time is for an epoch": 1} | {_both("the time is per step", way): per_step[way] for way in per_step}
    if "global batch" in roles:
        return {"": run.numbers["global batch"]}
    if "worker batch" in roles:
        ways = {"": run.numbers["worker batch"] * run.replicas}
    elif "batch" in roles:
        ways = {
            "the batch is global": run.numbers["batch"],
            "the batch is per GPU": run.numbers["batch"] * run.replicas,
        }
    else:
        ways = {"the global batch is fixed": 1, "the batch per GPU is fixed": run.replicas}
    if "accumulation" not in roles:
        return ways
    steps = {"a step is one update": run.accumulation, "a step is one micro-batch": 1}
    return {_both(way, step): ways[way] * steps[step] for way in ways for step in steps}


def _both(first: str, second: str) -> str:
    return " and ".join(filter(None, [first, second]))


def _describe(by_count: list[Runs], quantity: str, **more: Any) -> Series:
    if any(max(rates) >= NOISE * min(rates) for rates in ([run.per_s for run in each] for each in by_count)):
        raise Unreadable(
            "Runs on the same number of GPUs differ, and nothing says which go together. Give each a name."
        )
    runs = list(chain(*by_count))
    roles = common_roles(runs)
    first = runs[0]
    last = runs[-1]
    curves: dict[tuple[float, ...], str] = {}
    for meaning in _samples(first, quantity, roles):
        rates = [
            statistics.harmonic_mean([run.per_s * _samples(run, quantity, roles)[meaning] for run in each])
            for each in by_count
        ]
        curves.setdefault(tuple(float(f"{rate / rates[0]:.9g}") for rate in rates), meaning)
    ends = {curve[-1] for curve in curves}
    speedup = ends.pop() if len(ends) == 1 else None

    ratios = {role: last.numbers[role] / first.numbers[role] for role in roles & {"steps_per_s", "speed-up"}}
    return Series(
        **more,
        runs=[run.source for run in runs],
        workers=sorted(_counts(runs)),
        nodes=[each[0].numbers.get("nodes") or None for each in by_count],
        speedup=speedup,
        efficiency=speedup and speedup * first.workers / last.workers,
        measure=quantity,
        readings=[Curve.model_validate({"if": meaning, "speedups": curve}) for curve, meaning in curves.items()],
        steps_per_s_ratio=last.per_s / first.per_s if quantity == "step" else ratios.get("steps_per_s"),
        stated_speedup=ratios.get("speed-up"),
        model_parallel=any(run.replicas < run.workers for run in runs),
    )


def facts(described: list[Series]) -> Facts:
    series = [each.model_dump(by_alias=True) for each in described]
    only = series[0] if len(series) == 1 else {}
    return {"speedup": only.get("speedup"), "efficiency": only.get("efficiency"), "series": series}
