"""From what the ranks saw of their first batches: how many samples a step has, and whether ranks repeat each other."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from scalelab.harness.messages import Batch, LoaderInfo, Moments, Watched

MOSTLY = 0.8


def _model_rows(rank: Watched, passes_per_step: int) -> float:
    largest: Counter[int] = Counter()
    for batch in rank.inputs:
        largest[batch.passes] = max(largest[batch.passes], batch.shape[0])
    return statistics.median(largest.values() or [0]) * passes_per_step


def _loader_rows(loader: LoaderInfo, passes_per_step: int) -> float:
    return statistics.fmean(batch.shape[0] for batch in loader.batches) * batches_per_step(loader, passes_per_step)


def batches_per_step(loader: LoaderInfo, passes_per_step: int) -> float:
    by_step = Counter(batch.passes // passes_per_step for batch in loader.batches)
    # The first step may include batches that were fetched ahead.
    return statistics.median([by_step[b] / (b - a) for a, b in pairwise(sorted(by_step))] or [1])


def own_loaders(ranks: list[Watched], passes_per_step: int) -> list[LoaderInfo]:
    """None if ranks load more than they train on: everyone's batch, to slice or hand out, or batches that they skip."""
    loaders = [rank.loader for rank in ranks if rank.loader]
    inputs = ranks[0].inputs
    if len(loaders) < len(ranks):
        return []
    if len(ranks) == 1 or not inputs:
        return loaders
    if any(loaders[0].batch_size in batch.shape[:2] for batch in inputs):  # whole batches, however they lie
        forwards_per_step = len(inputs) / len({batch.passes for batch in inputs}) * passes_per_step
        sliced = abs(batches_per_step(loaders[0], passes_per_step) - len(ranks) * forwards_per_step) < 0.5
    else:
        rows = _model_rows(ranks[0], passes_per_step)  # a single one may be a whole batch, packed
        sliced = abs(rows * len(ranks) - _loader_rows(loaders[0], passes_per_step)) < min(rows, len(ranks))
    return [] if sliced else loaders


def global_batch(ranks: list[Watched], passes_per_step: int) -> int:
    """Samples in a step, as the loaders count them, or else along the first axis of the model's input. 0 if unknown."""
    rows = [_loader_rows(loader, passes_per_step) for loader in own_loaders(ranks, passes_per_step)]
    if not any(rows):
        rows = [_model_rows(rank, passes_per_step) for rank in ranks]
    return round(sum(rows)) if all(rows) else 0


def time_major(launches: list[Watched]) -> list[float]:
    """What to multiply each launch's batch by if, without a loader, only its input's second axis follows the count."""
    shapes = [{tuple(batch.shape[:2]) for batch in launch.inputs} for launch in launches]
    steady = [min(each) for each in shapes if len(each) == 1 and len(min(each)) == 2]
    follows = len({first for first, _ in steady}) == 1 < len(set(steady))
    if follows and len(steady) == len(launches) and not launches[0].loader:
        return [second / first for first, second in steady]
    return [1] * len(launches)


def _repeat(ranks: list[list[list[int]]]) -> bool:
    """Whether two ranks' batches hold the same samples, beyond what drawing from a small pool would give."""
    ours, *others = ([sample for batch in batches for sample in batch] for batches in ranks)
    for theirs in filter(None, others) if ours and len(set(map(tuple, ranks[0]))) > 1 else []:
        count = min(len(ours), len(theirs))
        in_step = sum(a == b for a, b in zip(ours, theirs, strict=False)) >= MOSTLY * count
        if in_step or (len(set(ours)) >= 0.95 * len(ours) and len(set(ours) & set(theirs)) >= 0.5 * count):
            return True
    return False


def _contents(batches: list[Batch]) -> list[list[int]]:
    return [batch.fingerprints for batch in batches]


def repetition(
    ranks: list[Watched], passes_per_step: int, read_datasets: Callable[[], list[tuple[list[int], list[int]]]]
) -> str:
    """How the ranks repeat each other: "samples", "epochs", "synthetic" for one fixed batch, or "" if they do not."""
    if len(ranks) == 1 or ranks[0].sharding not in ("", "FSDP"):
        return ""
    loaders = own_loaders(ranks, passes_per_step)
    if not loaders:
        inputs = [_contents(rank.inputs) for rank in ranks]
        if inputs[0] and len({tuple(batch) for rank in inputs for batch in rank}) == 1:
            return "synthetic"
        return "samples" if _repeat(inputs) else ""
    same_indices = _repeat([loader.indices for loader in loaders])
    if not (loaders[0].streams or same_indices or all(map(_goes_through_all, loaders))):
        return ""
    if _repeat([_contents(loader.batches) for loader in loaders]):
        return "samples"
    if loaders[0].streams:
        return ""
    # Each rank may have a data set of its own, or one that makes up its samples whatever the index.
    (first, kept), *others = read_datasets()
    for theirs, their_kept in others:
        if len(set(first)) > 1 and first == theirs and len(set(kept) & set(their_kept)) >= 0.5 * len(kept):
            return "samples" if same_indices and kept == their_kept else "epochs"
    return ""


def _goes_through_all(loader: LoaderInfo) -> bool:
    """Whether a rank's epoch is its whole data set. Of a custom batch sampler, only the batches are known."""
    drawn = loader.drawn or ((loader.length or 1) - 1) * statistics.fmean(map(len, loader.indices or [[]]))
    return not loader.draws_at_random and drawn >= MOSTLY * (loader.samples or math.inf)


def train_apart(ranks: list[Watched]) -> bool:
    """Whether the first updates moved the ranks' weights differently. Some of a split model's would move alike."""
    if len(ranks) == 1 or len({(rank.grad_bytes, len(rank.weight_moves)) for rank in ranks}) > 1:
        return False
    moves = zip(*(rank.weight_moves for rank in ranks), strict=True)
    alike = [
        math.isclose(min(each), max(each), rel_tol=1e-3) for each in moves if all(each) and math.isfinite(sum(each))
    ]
    return statistics.fmean(alike or [1]) < 1 / 3


def streams_differ(ours: Moments, theirs: Moments) -> bool:
    """Whether two ranks' epochs differ as separate draws do. Another order, or noise, hardly moves their means."""
    verdicts = []
    for name in ours.keys() & theirs.keys():
        count, means, variances = ours[name]
        columns = zip(means, theirs[name][1], variances, strict=True)
        gaps = [(one - other) ** 2 * count / (2 * variance) for one, other, variance in columns if variance > 0]
        if gaps:  # their mean is near 1 for separate draws, but a label's single one is often far below
            verdicts.append(statistics.fmean(gaps) > (0.25 if len(gaps) >= 8 else 0.02))
    return bool(verdicts) and all(verdicts)
