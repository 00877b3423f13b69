"""The model behind batch-lr's advice: time to target = measured steps × (one worker's measured step + all-reduce)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scalelab.links.presets import PRESETS
from scalelab.results.format import Point, Result
from scalelab.results.points import (
    MATERIAL,
    adds_compute,
    experiment_of,
    maybe,
    named,
    ok,
    pick,
    select,
    step_s,
    step_times,
    to_target,
)
from scalelab.results.stats import ByRound, Estimate, NotMeasured, geometric, ratio

COUNTS = [1, 2, 4, 8]
SLOW = "1 Gbit/s Ethernet"
FAST = "NVLink"
OWN = "this machine's link"
LINKS = {SLOW: "ethernet-1g", FAST: "nvlink-a100"}
WARMED = "linear with warm-up"
RULES = ["tuned", "fixed", "square root", "linear", WARMED]


class Plan(NamedTuple):
    workers: int
    run: Point  # one worker's training at the same global batch and rate
    seconds: ByRound  # to the target: each seed's steps, at the step time of its own part of the rounds

    @property
    def typical_s(self) -> float:
        return geometric(self.seconds.values()).value


def reached(result: Result) -> list[Point]:
    runs = [run for run in named(experiment_of(result, "rules"), RULES) if maybe(to_target, run)]
    if not runs:
        raise NotMeasured("No batch and rate reached the target with every seed.")
    return runs


def warmup_steps(result: Result, run: Point) -> int:
    return result.parameters["warmup_steps"] if run.name == WARMED else 0


def _own_s(result: Result, workers: int) -> float:
    own = pick(experiment_of(result, "exchange"), "all-reduce", workers=workers)
    if not adds_compute(own):
        raise NotMeasured("Workers that share a device add no compute, so they cannot check the model.")
    return step_s(own).value


def all_reduce_s(result: Result, workers: int, link: str) -> float:
    """A ring all-reduce, of which the backward pass hides nothing. The slow link is no faster than this machine's."""
    grad_bytes = experiment_of(result, "exchange").facts["grad_bytes"]
    if link == OWN:
        return _own_s(result, workers) if workers > 1 else 0
    preset = PRESETS[LINKS[link]]
    if link == SLOW:
        preset = replace(preset, latency_s=max(preset.latency_s, maybe(_own_s, result, 2) or 0))
    return preset.all_reduce_s(grad_bytes, workers)


def best(result: Result, workers: int, link: str) -> Plan:
    """Of every batch and rate whose share for a worker lies within the measured batches."""
    runs = reached(result)
    extra_s = all_reduce_s(result, workers, link)
    plans = []
    sweep = ok(select(experiment_of(result, "throughput"), "one worker", workload=runs[0].workload))
    curve = dict(sorted((point.global_batch, list(step_times(point).values())) for point in sweep))
    for run in runs:
        share = run.global_batch / workers
        steps = to_target(run, "steps")
        if curve and share.is_integer() and min(curve) <= share <= max(curve):
            rounds = [np.interp(share, list(curve), times) + extra_s for times in zip(*curve.values(), strict=True)]
            parts = np.array_split(rounds, min(len(rounds), len(steps)))
            plans.append(Plan(workers, run, {seed: steps[seed] * part.mean() for seed, part in enumerate(parts)}))
    if not plans:
        raise NotMeasured("sweep_model and sweep_batches do not cover the model and the batches that were trained.")
    return min(plans, key=lambda plan: plan.typical_s)


def gain(result: Result, plan: Plan) -> Estimate:
    """Over one worker at its own best batch and rate."""
    return ratio(best(result, 1, OWN).seconds, plan.seconds)


def worthwhile(result: Result, link: str) -> Plan:
    """The fewest workers that come near the best time. More than one must clearly gain."""
    more = [maybe(best, result, count, link) for count in COUNTS[1:]]
    plans = [best(result, 1, link), *(plan for plan in more if plan and gain(result, plan).low > 1)]
    return next(plan for plan in plans if plan.typical_s <= MATERIAL * min(each.typical_s for each in plans))
