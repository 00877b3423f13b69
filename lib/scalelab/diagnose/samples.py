"""From what the ranks saw of their first batches: how many samples a step has, and whether ranks repeat each other."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

Report = dict[str, Any]
MOSTLY = 0.8


def _model_rows(report: Report, passes_per_step: int) -> float:
    largest: dict[int, int] = defaultdict(int)
    for done, shape, _ in report["inputs"]:
        largest[done] = max(largest[done], shape[0])
    return statistics.median(largest.values()) * passes_per_step if largest else 0


def _loader_rows(report: Report, passes_per_step: int) -> float:
    if not report["loader"]:
        return 0
    return statistics.fmean(rows for _, rows, _ in report["loader"]["batches"]) * batches_per_step(
        report, passes_per_step
    )


def batches_per_step(report: Report, passes_per_step: int) -> float:
    by_step: dict[int, int] = defaultdict(int)
    for done, *_ in report["loader"]["batches"]:
        by_step[done // passes_per_step] += 1
    if len(by_step) < 2:
        return 1
    steps = sorted(by_step)  # the first may include batches that were fetched ahead
    return statistics.median(by_step[b] / (b - a) for a, b in pairwise(steps))


def _is_sliced(reports: list[Report], passes_per_step: int) -> bool:
    """Whether ranks load more than they train on: everyone's batch, to slice or hand out, or batches that they skip."""
    if not all(report["loader"] for report in reports):
        return True
    report, ranks = reports[0], len(reports)
    shapes, loaded = [shape for _, shape, _ in report["inputs"]], _loader_rows(report, passes_per_step)
    if ranks == 1 or not shapes:
        return False
    if any(report["loader"]["batch_size"] in shape[:2] for shape in shapes):  # whole batches, however they lie
        forwards_per_step = len(shapes) / len({done for done, *_ in report["inputs"]}) * passes_per_step
        return abs(batches_per_step(report, passes_per_step) - ranks * forwards_per_step) < 0.5
    return abs(_model_rows(report, passes_per_step) * ranks - loaded) < ranks


def global_batch(reports: list[Report], passes_per_step: int) -> int:
    """Samples in a step, as the loaders count them, or else along the first axis of the model's input. 0 if unknown."""
    sliced = _is_sliced(reports, passes_per_step)
    rows = [
        (not sliced and _loader_rows(each, passes_per_step)) or _model_rows(each, passes_per_step) for each in reports
    ]
    return round(sum(rows)) if all(rows) else 0


def time_major(launches: list[list[Report]]) -> list[float]:
    """What to multiply each launch's batch by if, without a loader, only its input's second axis follows the count."""
    shapes = [{tuple(shape[:2]) for _, shape, _ in reports[0]["inputs"]} for reports in launches]
    steady = [min(each) for each in shapes if len(each) == 1 and len(min(each)) == 2]
    if (
        len(steady) == len(launches)
        and not launches[0][0]["loader"]
        and len({first for first, _ in steady}) == 1 < len(set(steady))
    ):
        return [second / first for first, second in steady]
    return [1] * len(launches)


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


def repetition(reports: list[Report], passes_per_step: int, read_datasets: Callable[[], list[Any]]) -> str:
    """How the ranks repeat each other: "samples", "epochs", "synthetic" for one fixed batch, or "" if they do not."""
    if len(reports) == 1 or reports[0]["sharding"] not in ("", "FSDP"):
        return ""
    loaders = [report["loader"] for report in reports]
    if _is_sliced(reports, passes_per_step):
        inputs = [[samples for _, _, samples in report["inputs"]] for report in reports]
        if inputs[0] and len({tuple(batch) for rank in inputs for batch in rank}) == 1:
            return "synthetic"
        return "samples" if _repeat(inputs) else ""
    same_content = _repeat([[samples for _, _, samples in loader["batches"]] for loader in loaders])
    if loaders[0]["streams"]:
        return "samples" if same_content else ""

    whole = all(map(_goes_through_all, loaders))
    same_indices = _repeat([loader["indices"] for loader in loaders])
    if not (whole or same_indices):
        return ""
    if same_content:
        return "samples"
    # Each rank may have a data set of its own, or one that makes up its samples whatever the index.
    (first, kept), *others = read_datasets()
    for theirs, their_kept in others:
        if len(set(first)) > 1 and first == theirs and len(set(kept) & set(their_kept)) >= 0.5 * len(kept):
            return "samples" if same_indices and kept == their_kept else "epochs"
    return ""


def train_apart(reports: list[Report]) -> bool:
    """Whether the first updates moved the ranks' weights differently. Some of a split model's would move alike."""
    sums = [report["weight_sums"] for report in reports]
    if len(sums) == 1 or len({report["grad_bytes"] for report in reports}) > 1 or len(set(map(len, sums))) > 1:
        return False
    moves = [[after - before for before, after in weight] for weight in zip(*sums, strict=True)]
    alike = [
        math.isclose(min(each), max(each), rel_tol=1e-3) for each in moves if all(each) and math.isfinite(sum(each))
    ]
    return bool(alike) and statistics.fmean(alike) < 1 / 3


def reads_own_stream(reports: list[Report], passes_per_step: int) -> bool:
    return not _is_sliced(reports, passes_per_step) and reports[0]["loader"]["streams"]


def streams_differ(ours: Report, theirs: Report) -> bool:
    """Whether two ranks' epochs differ as separate draws do. Another order, or noise, hardly moves their means."""
    verdicts = []
    for name in ours.keys() & theirs.keys():
        (count, means, variances), (_, their_means, _) = ours[name], theirs[name]
        gaps = [(a - b) ** 2 * count / (2 * v) for a, b, v in zip(means, their_means, variances, strict=True) if v > 0]
        if gaps:  # their mean is near 1 for separate draws, but a label's single one is often far below
            verdicts.append(statistics.fmean(gaps) > (0.25 if len(gaps) >= 8 else 0.02))
    return bool(verdicts) and all(verdicts)


def _goes_through_all(loader: Report) -> bool:
    """Whether a rank's epoch is its whole data set. Of a custom batch sampler, only the batches are known."""
    rows = statistics.fmean(len(batch) for batch in loader["indices"] or [[]])
    drawn = loader["drawn"] or ((loader["length"] or 1) - 1) * rows
    return not loader["draws_at_random"] and drawn >= MOSTLY * (loader["samples"] or math.inf)
