"""A diagnosis in numbers: the speed-up, where the rest of the step went, and the verdict."""

import statistics
from dataclasses import dataclass, field

from scalelab.results.findings import other_load
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import maybe, ok, select, speedup, step_times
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
GOOD_EFFICIENCY, LEAST_GOOD_EFFICIENCY = 0.8, 0.7
LATE = 1.05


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


def _chain(experiment: Experiment, workers: int) -> tuple[dict[str, dict[int, float]], dict[int, float], bool]:
    """What each cost takes of a step, what then remains, and whether that is one worker's step on its own."""
    if not (plain := measured(experiment, "as is", workers)):
        return {}, {}, False
    found, remaining, whole = {}, times(plain), not experiment.notes.get("sharding") or workers == 1
    for name, cause in STAGES.items():
        point = measured(experiment, name, workers)
        if point and len(cost := _less(remaining, times(point))) >= 2:
            found[cause], remaining = cost, times(point)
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
    found.cards = int(experiment.facts.get("model_cards", 0))
    if loading := costs(experiment, top.workers).get("input"):
        found.input_share = mean(loading.values()).scaled(1 / step_s).clipped(0, 1)
    if top.workers == 1 and top in plain:
        found.ideal_s, found.unexplained_s = step_s, 0.0
        if replayed := measured(experiment, "replayed", 1):  # all of it is part of the ideal step, which is this one
            found.causes = [Cause("input", Estimate(0, 0, 0), mean_step(replayed).value)]
    elif top in plain[1:] and experiment.facts["batch_known"] and maybe(speedup, top, plain[0]):
        _compare(found, experiment, plain[0])
    found.verdict = _verdict(found, experiment)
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


def _verdict(found: Breakdown, experiment: Experiment) -> str:
    if experiment.notes.get("repetition") in ("samples", "epochs"):
        return "duplicate-data"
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
