"""What each cause costs, from a chain of settings that each switch one more off."""

from typing import NamedTuple

from scalelab.results.format import Experiment, Point
from scalelab.results.points import ok, select, step_times
from scalelab.results.stats import ByRound, Estimate, mean, ratio

# Each setting and the cause that it switches off. The last two are nn.DataParallel's.
STAGES = {
    "replayed": "input",
    "shrunk": "communication",
    "unsynced": "imbalance",
    "alone": "contention",
    "in turn": "dataparallel",
    "one shard": "contention",
}
LATE = 1.05


class Chain(NamedTuple):
    costs: dict[str, ByRound]  # of a step, by cause
    remaining: ByRound
    is_whole: bool  # what remains is one worker's step on its own


def measured(experiment: Experiment, name: str, workers: int) -> Point | None:
    return next((point for point in ok(select(experiment, name, workers=workers)) if len(point.samples) >= 2), None)


def mean_step(point: Point) -> Estimate:
    """An arithmetic mean, so that stalls count in full."""
    return mean(step_times(point).values())


def worker_batch(point: Point) -> float:
    return point.global_batch / point.workers


def by_rank(point: Point) -> list[ByRound]:
    ranks = range(len(point.samples[0].rank_step_s))
    return [{sample.round: sample.rank_step_s[rank] for sample in point.samples} for rank in ranks]


def times(point: Point) -> ByRound:
    """Of ranks that did not wait for each other, those of a typical one: the lower middle one."""
    ranks = sorted(by_rank(point), key=lambda rank: sum(rank.values()))
    return ranks[(len(ranks) - 1) // 2] if ranks else step_times(point)


def less(first: ByRound, second: ByRound, share: float = 1) -> ByRound:
    return {number: first[number] - share * second[number] for number in first if number in second}


def late_ranks(point: Point) -> dict[int, float]:
    """Ranks whose own step is clearly longer than the typical one's, and by how many seconds."""
    typical = times(point)
    ranks = enumerate(by_rank(point))
    return {
        number: mean(less(rank, typical).values()).value for number, rank in ranks if ratio(rank, typical).low > LATE
    }


def lacks_chain(experiment: Experiment) -> bool:
    """Whether the script is of a kind whose costs beyond input were not switched off."""
    return bool({"sharding", "trains-apart"} & experiment.notes.keys()) and not select(experiment, "shrunk")


def chain(experiment: Experiment, workers: int) -> Chain:
    plain = measured(experiment, "as is", workers)
    if not plain:
        return Chain({}, {}, False)
    costs = {}
    remaining = times(plain)
    for name, cause in STAGES.items():
        point = measured(experiment, name, workers)
        cost = less(remaining, times(point)) if point else {}
        if point and len(cost) >= 2:
            costs[cause] = cost
            remaining = times(point)
            if name == "unsynced" and "communication" in costs and "taking-turns" in point.samples[0].phases_s:
                # Of the tiny all-reduce's cost, only the wait for the slowest rank is imbalance. The rest is latency.
                slowest = {s.round: s.elapsed_s / s.steps + s.phases_s["taking-turns"] for s in point.samples}
                costs[cause] = less(slowest, remaining)
                costs["communication"] = less(costs["communication"], less(costs[cause], cost))
        elif select(experiment, name, workers=workers) and cause != "input":
            return Chain(costs, remaining, False)
    return Chain(costs, remaining, workers == 1 or not lacks_chain(experiment))
