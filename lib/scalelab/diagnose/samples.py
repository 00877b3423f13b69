"""From what the ranks saw of their first batches: how many samples a step has, and whether ranks repeat each other."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

Report = dict[str, Any]
MOSTLY = 0.8


def _model_rows(report: Report, ticks_per_step: int) -> float:
    largest: dict[int, int] = defaultdict(int)
    for tick, shape, _ in report["inputs"]:
        largest[tick] = max(largest[tick], shape[0])
    return statistics.median(largest.values()) * ticks_per_step if largest else 0


def _loader_rows(report: Report, ticks_per_step: int) -> float:
    if not report["loader"]:
        return 0
    return statistics.fmean(rows for _, rows, _ in report["loader"]["batches"]) * batches_per_step(
        report, ticks_per_step
    )


def batches_per_step(report: Report, ticks_per_step: int) -> float:
    by_step: dict[int, int] = defaultdict(int)
    for tick, *_ in report["loader"]["batches"]:
        by_step[tick // ticks_per_step] += 1
    if len(by_step) < 2:
        return 1
    steps = sorted(by_step)  # the first may include batches that were fetched ahead
    return statistics.median(by_step[b] / (b - a) for a, b in pairwise(steps))


def _is_sliced(report: Report, ticks_per_step: int, ranks: int) -> bool:
    """Whether the rank loads everyone's batch, and trains on its own part of it."""
    if (
        ranks == 1
        or not report["loader"]
        or any(report["loader"]["batch_size"] in s[:2] for _, s, _ in report["inputs"])
    ):
        return False
    return abs(_model_rows(report, ticks_per_step) * ranks - _loader_rows(report, ticks_per_step)) < ranks


def global_batch(reports: list[Report], ticks_per_step: int) -> int:
    """Samples in a step, as the loaders count them, or else along the first axis of the model's input. 0 if unknown."""
    rows = [
        _model_rows(report, ticks_per_step)
        if _is_sliced(report, ticks_per_step, len(reports))
        else _loader_rows(report, ticks_per_step) or _model_rows(report, ticks_per_step)
        for report in reports
    ]
    return round(sum(rows)) if all(rows) else 0


def _repeat(ranks: list[list[list[int]]]) -> bool:
    """Whether two ranks' batches hold the same samples, beyond what drawing from a small pool would give."""
    for other in ranks[1:]:
        ours, theirs = ([sample for batch in batches for sample in batch] for batches in (ranks[0], other))
        if not (count := min(len(ours), len(theirs))) or len(set(map(tuple, ranks[0]))) < 2:
            continue
        in_step = sum(a == b for a, b in zip(ours, theirs, strict=False)) >= MOSTLY * count
        distinct = len(set(ours)) >= 0.95 * len(ours) and len(set(ours) & set(theirs)) >= 0.5 * count
        if in_step or distinct:
            return True
    return False


def repetition(reports: list[Report], ticks_per_step: int, read_datasets: Callable[[], list[list[int]]]) -> str:
    """How the ranks repeat each other: "samples", "epochs", "synthetic" for one fixed batch, or "" if they do not."""
    if len(reports) == 1 or reports[0]["sharding"] not in ("", "FSDP"):
        return ""
    loaders = [report["loader"] for report in reports]
    if not all(loaders) or any(_is_sliced(report, ticks_per_step, len(reports)) for report in reports):
        inputs = [[samples for _, _, samples in report["inputs"]] for report in reports]
        if inputs[0] and len({tuple(batch) for rank in inputs for batch in rank}) == 1:
            return "synthetic"
        return "samples" if _repeat(inputs) else ""
    same_content = _repeat([[samples for _, _, samples in loader["batches"]] for loader in loaders])
    if loaders[0]["streams"]:
        return "samples" if same_content else ""

    whole = all(
        not each["draws_at_random"]
        and (each["length"] or 0) * each["batches"][0][1] >= MOSTLY * (each["samples"] or 1e18)
        for each in loaders
    )
    same_indices = _repeat([loader["indices"] for loader in loaders])
    if not (whole or same_indices):
        return ""
    if same_content:
        return "samples"
    # Each rank may have a data set of its own, or one that makes up its samples whatever the index.
    first, *others = read_datasets()
    if len(set(first)) > 1 and first in others:
        return "samples" if same_indices else "epochs"
    return ""
