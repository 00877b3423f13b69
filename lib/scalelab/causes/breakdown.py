"""A diagnosis in numbers: the speed-up, where the rest of the step went, and the verdict."""

import statistics
from dataclasses import dataclass, field

from scalelab.causes import lines
from scalelab.results.findings import other_load
from scalelab.results.format import Experiment, LineCost, Point, Result
from scalelab.results.points import GOOD_EFFICIENCY, maybe, ok, select, speedup, step_times
from scalelab.results.stats import ByRound, Estimate, mean, ratio

STUDY, EXPERIMENT = "diagnosis", "script"
# Each setting switches one more cost off than the one before. The last two are nn.DataParallel's.
STAGES = {
    "replayed": "input",
    "shrunk": "communication",
    "unsynced": "imbalance",
    "alone": "contention",
    "in turn": "dataparallel",
    "one shard": "contention",
}
LEAST_GOOD_EFFICIENCY = 0.7
LATE, DRIFT, CLOSE = 1.05, 1.15, 0.75
FAULTS = ("no-gradient-exchange", "duplicate-data", "epoch-not-split")  # verdicts that hold whatever the timings


@dataclass(frozen=True)
class Cause:
    id: str
    seconds: Estimate  # beyond its share of the ideal step
    step_s_without: float


@dataclass
class Breakdown:
    top: Point
    step_s: float
    busy: str  # what other programs used, if they competed with the job
    verdict: str = "cannot-tell"
    baseline: Point | None = None
    speedup: Estimate | None = None
    efficiency: Estimate | None = None
    ideal_s: float | None = None
    scaling: str | None = None  # "weak", "strong" or "mixed"
    input_share: Estimate | None = None
    causes: list[Cause] = field(default_factory=list)  # largest first
    unexplained_s: float | None = None
    cards: int = 0  # that one worker's model is spread over
    ranks: int = 1
    costs: list[LineCost] = field(default_factory=list)
    lines: "list[lines.Line]" = field(default_factory=list)  # the costliest first
    artefacts: tuple[str, ...] = ()  # causes that come from ranks sharing a GPU
    doubt: str = ""  # what has held a verdict back: "baseline", "slow-rank", "drift" or "shared-gpu"
    runner_up: str = ""  # a cause that may be as large as the verdict's


def measured(experiment: Experiment, name: str, workers: int) -> Point | None:
    return next((point for point in ok(select(experiment, name, workers=workers)) if len(point.samples) >= 2), None)


def mean_step(point: Point) -> Estimate:
    """An arithmetic mean, so that stalls count in full."""
    return mean(step_times(point).values())


def by_rank(point: Point) -> list[dict[int, float]]:
    ranks = range(len(point.samples[0].rank_step_s))
    return [{sample.round: sample.rank_step_s[rank] for sample in point.samples} for rank in ranks]


def times(point: Point) -> dict[int, float]:
    """By round. Of ranks that did not wait for each other, those of a typical one: the lower middle one."""
    ranks = sorted(by_rank(point), key=lambda rank: sum(rank.values()))
    return ranks[(len(ranks) - 1) // 2] if ranks else step_times(point)


def late_ranks(point: Point) -> dict[int, Estimate]:
    """Ranks whose own step is clearly longer than the typical one's, and by how many seconds."""
    typical = times(point)
    late = {number: rank for number, rank in enumerate(by_rank(point)) if ratio(rank, typical).low > LATE}
    return {number: mean(_less(rank, typical).values()) for number, rank in late.items()}


def _less(first: ByRound, second: ByRound, share: float = 1) -> dict[int, float]:
    return {number: first[number] - share * second[number] for number in first if number in second}


def lacks_chain(experiment: Experiment) -> bool:
    """Whether the script is of a kind whose costs beyond input were not switched off."""
    return bool({"sharding", "trains-apart"} & experiment.notes.keys()) and not select(experiment, "shrunk")


def _chain(experiment: Experiment, workers: int) -> tuple[dict[str, dict[int, float]], dict[int, float], bool]:
    """What each cost takes of a step, what then remains, and whether that is one worker's step on its own."""
    if not (plain := measured(experiment, "as is", workers)):
        return {}, {}, False
    found, remaining, whole = {}, times(plain), not lacks_chain(experiment) or workers == 1
    for name, cause in STAGES.items():
        point = measured(experiment, name, workers)
        if point and len(cost := _less(remaining, times(point))) >= 2:
            found[cause], remaining = cost, times(point)
            if name == "unsynced" and "communication" in found and "taking-turns" in point.samples[0].phases_s:
                # Of the tiny all-reduce's cost, only the wait for the slowest rank is imbalance. The rest is latency.
                slowest = {s.round: s.elapsed_s / s.steps + s.phases_s["taking-turns"] for s in point.samples}
                found[cause] = _less(slowest, remaining)
                found["communication"] = _less(found["communication"], _less(found[cause], cost))
        elif select(experiment, name, workers=workers) and cause != "input":
            return found, remaining, False
    return found, remaining, whole


def costs(experiment: Experiment, workers: int) -> dict[str, dict[int, float]]:
    return _chain(experiment, workers)[0]


def counts(experiment: Experiment) -> list[Point]:
    """The script as it is at each worker count that was measured, the baseline first."""
    points = [point for point in ok(select(experiment, "as is")) if len(point.samples) >= 2]
    return sorted(points, key=lambda point: point.workers)


def breakdown(result: Result) -> Breakdown:
    experiment = result.experiments[EXPERIMENT]
    top = max(select(experiment, "as is"), key=lambda point: point.workers)
    plain = counts(experiment)
    step_s = mean_step(top).value if top in plain else experiment.facts["surveyed_step_s"]
    found = Breakdown(top, step_s, other_load(experiment, result.machine))
    found.cards, found.ranks = int(experiment.facts.get("model_cards", 0)), int(experiment.facts["ranks"])
    if loading := costs(experiment, top.workers).get("input"):
        found.input_share = mean(loading.values()).scaled(1 / step_s).clipped(0, 1)
    found.costs = lines.scaled(experiment, top)
    found.lines = lines.by_line(experiment, found.costs)
    if "no-loader" in experiment.notes and (inputs := [cost for cost in found.costs if cost.kind == "input"]):
        found.input_share = lines.total(inputs).scaled(1 / step_s).clipped(0, 1)
    if top.workers == 1 and top in plain:
        found.ideal_s, found.unexplained_s = step_s, 0.0
        if replayed := measured(experiment, "replayed", 1):  # all of it is part of the ideal step, which is this one
            found.causes = [Cause("input", Estimate(0, 0, 0), mean_step(replayed).value)]
        elif found.input_share:
            found.causes = [Cause("input", Estimate(0, 0, 0), step_s * (1 - found.input_share.value))]
    elif top in plain[1:] and experiment.facts["batch_known"] and maybe(speedup, top, plain[0]):
        _compare(found, experiment, plain[0])
    found.artefacts = _artefacts(found, experiment)
    found.verdict = _verdict(found, experiment)
    if found.verdict not in (*FAULTS, "cannot-tell") and found.baseline:
        found.doubt = _doubt(found, experiment)
        found.verdict = "cannot-tell" if found.doubt else found.verdict
    for first, second in zip(found.causes[:1], found.causes[1:2], strict=False):
        close = second.seconds.high > first.seconds.low and second.seconds.value > CLOSE * first.seconds.value
        found.runner_up = second.id if close and found.verdict == first.id else ""
    return found


def _compare(found: Breakdown, experiment: Experiment, baseline: Point) -> None:
    top, more = found.top, found.top.workers / baseline.workers
    share = top.global_batch / baseline.global_batch / more  # a worker's batch, of the baseline worker's
    found.baseline, found.speedup = baseline, speedup(top, baseline)
    found.efficiency, found.ideal_s = found.speedup.scaled(1 / more), share * mean_step(baseline).value
    found.scaling = "weak" if abs(share - 1) < 0.05 else "strong" if abs(share * more - 1) < 0.05 else "mixed"

    own, remaining, whole = _chain(experiment, top.workers)
    base, base_remaining, base_whole = _chain(experiment, baseline.workers)
    if baseline.strategy == "alone":  # its step without loading is the last of the chain; fixed costs do not show
        base, base_whole = {"input": _less(times(baseline), remaining)} if whole else {}, False
    added = {}
    for name, cost in own.items():
        if name in base:
            added[name] = _less(cost, base[name], share)
        elif baseline.workers == 1 and name != "input":
            added[name] = cost
    if whole and base_whole and ("input" in own) == ("input" in base):
        added["fixed-cost"] = _less(remaining, base_remaining, share)
    if experiment.notes.get("sharding") and found.scaling == "weak" and {"fixed-cost", "communication"} <= set(added):
        packing = {number: -seconds for number, seconds in added.pop("fixed-cost").items()}  # FSDP's, of its shards
        added["communication"], added["fixed-cost"] = _less(added["communication"], packing), dict.fromkeys(packing, 0)
    if "input" not in own and found.input_share and "baseline_input_share" in experiment.facts:
        # Without a loader to replay, it is known from the lines, and the chain has counted it as something else.
        own["input"] = {number: found.input_share.value * each for number, each in times(top).items()}
        added["input"] = _less(own["input"], times(baseline), share * experiment.facts["baseline_input_share"])
        if hiding := [name for name in ("contention", "fixed-cost") if added.get(name)]:
            name = max(hiding, key=lambda name: statistics.fmean(added[name].values()))
            added[name] = _less(added[name], added["input"])
    found.causes = [
        Cause(name, seconds, _without(name, found, experiment, own.get(name, cost)))
        for name, cost in added.items()
        if (seconds := maybe(mean, cost.values()))
    ]
    found.causes.sort(key=lambda cause: -cause.seconds.value)
    found.unexplained_s = (
        round(found.step_s - found.ideal_s - sum(each.seconds.value for each in found.causes), 9) + 0.0
    )


def _without(name: str, found: Breakdown, experiment: Experiment, cost: ByRound) -> float:
    """The whole step with one cause gone: measured where one change does that, else the step less the cost."""
    workers = found.top.workers
    isolating = {
        "input": "replayed",
        "communication": "shrunk, loading",
        "imbalance": "unsynced, loading",
        "contention": "threads",
        "dataparallel": "in turn, loading",
    }
    if not (point := measured(experiment, isolating.get(name, ""), workers)):
        return max(0.0, found.step_s - statistics.fmean(cost.values()))
    exchange = costs(experiment, workers)["communication"].values() if name == "imbalance" else [0]
    return statistics.fmean(times(point).values()) + max(0.0, statistics.fmean(exchange))


def stream_steps(found: Breakdown, experiment: Experiment) -> tuple[float, float] | None:
    """The steps in an epoch of a stream, at the largest count and at the baseline. None unless both were counted."""
    points = [found.top, *counts(experiment)[:1]]
    steps = [experiment.facts.get(f"stream_steps_{point.workers}", 0) for point in points]
    return (steps[0], steps[1]) if len({point.workers for point in points}) == 2 and all(steps) else None


def epoch_stays(found: Breakdown, experiment: Experiment) -> bool:
    """Whether each rank reads as many samples of a stream in an epoch as a rank of the baseline."""
    if not (steps := stream_steps(found, experiment)):
        return False
    top, baseline = found.top, counts(experiment)[0]
    return steps[0] * top.global_batch / top.workers > 0.9 * steps[1] * baseline.global_batch / baseline.workers


def faults(found: Breakdown, experiment: Experiment) -> list[str]:
    notes = experiment.notes
    whole_stream = epoch_stays(found, experiment) and "streams-differ" not in notes
    holds = "trains-apart" in notes, notes.get("repetition") in ("samples", "epochs"), whole_stream
    return [name for name, held in zip(FAULTS, holds, strict=True) if held]


def has_uneven_batches(experiment: Experiment) -> bool:
    """Whether the late rank was nearly always the one with the larger batch."""
    uneven = experiment.facts.get("uneven_steps", 0)
    return uneven >= 4 and experiment.facts["larger_was_late"] >= 0.8 * uneven


def _artefacts(found: Breakdown, experiment: Experiment) -> tuple[str, ...]:
    """Ranks on one card take turns, so one is always late, and NCCL joins them through sockets."""
    if experiment.facts["replicas_per_card"] < 2 or experiment.facts["ranks"] < 2:
        return ()
    imbalance_s = sum(cause.seconds.value for cause in found.causes if cause.id == "imbalance")
    line = lines.straggling(experiment, found.costs, imbalance_s)
    is_scripts = line and line.parts[0].kind in ("other", "input") and len(line.ranks) < experiment.facts["ranks"]
    through_sockets = experiment.facts["forced_sockets"] and experiment.notes.get("backend") != "gloo"
    return ("contention", *["imbalance"] * (not is_scripts), *["communication"] * bool(through_sockets))


def flattery_s(found: Breakdown, experiment: Experiment) -> float:
    """How much slower the baseline was than a rank of the largest count, on its own, for no reason that is known."""
    fixed = next((cause.seconds for cause in found.causes if cause.id == "fixed-cost"), None)
    if not fixed or fixed.high >= 0 or (found.scaling != "weak" and "apart" not in experiment.notes):
        return 0  # a smaller batch may well fit the caches better
    unsynced = measured(experiment, "unsynced", found.top.workers)
    late_s = [statistics.fmean(_less(rank, times(unsynced)).values()) for rank in by_rank(unsynced)] if unsynced else []
    # The baseline has rank 0's chores. Where no line makes a rank late, it may be as unlucky as any of them.
    has_chores = lines.straggling(experiment, found.costs, max(late_s, default=0))
    return max(0, -fixed.value - max([0, *(late_s[:1] if has_chores else late_s)]))


def halves(found: Breakdown) -> tuple[float, float] | None:
    """The efficiency in the earlier and in the later rounds, if they differ by more than noise."""
    assert found.baseline and found.ideal_s
    top, base = step_times(found.top), step_times(found.baseline)
    share = found.ideal_s / mean_step(found.baseline).value
    values = [share * base[number] / top[number] for number in sorted(top.keys() & base.keys())]
    early, late = values[: len(values) // 2], values[-(len(values) // 2) :]
    apart = len(values) >= 6 and (max(early) < min(late) or max(late) < min(early))
    means = statistics.fmean(early or [1]), statistics.fmean(late)
    return means if apart and max(means) > DRIFT * min(means) else None


def _doubt(found: Breakdown, experiment: Experiment) -> str:
    assert found.efficiency and found.ideal_s
    if found.verdict in found.artefacts and found.verdict != "contention":
        return "shared-gpu"
    if found.verdict == "fixed-cost" and found.scaling == "weak":  # the same batch cannot be too small in one of them
        return "slow-rank"
    without_flattery = found.efficiency.value * (1 - flattery_s(found, experiment) / found.ideal_s)
    if found.verdict == "scales-well" and without_flattery < GOOD_EFFICIENCY:
        return "baseline"
    return "drift" if (both := halves(found)) and min(both) < GOOD_EFFICIENCY <= max(both) else ""


def _verdict(found: Breakdown, experiment: Experiment) -> str:
    for fault in faults(found, experiment):
        return fault
    if found.busy:
        return "cannot-tell"
    if found.top.workers == 1:
        return "cannot-tell" if found.cards > 1 else "single-device"
    if not (efficiency := found.efficiency):
        return "cannot-tell"
    if efficiency.value >= GOOD_EFFICIENCY:
        return "scales-well" if efficiency.low > LEAST_GOOD_EFFICIENCY else "cannot-tell"
    for largest in found.causes[:1]:
        # A larger cause may hide in what could not be measured.
        if largest.seconds.low > 0 and largest.seconds.value > (found.unexplained_s or 0):
            return largest.id
    return "cannot-tell"
