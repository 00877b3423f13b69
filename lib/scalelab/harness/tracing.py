"""Runs the blocks in which lines are traced, and turns the ranks' reports into what each line costs the job."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scalelab.harness import steps
from scalelab.harness.messages import PLACES, REST, WASTE, Block, LineKey, Switches
from scalelab.harness.training import BatchSizes, Training
from scalelab.results.format import LineCost

TRACE_S = 3.0
TRACE_SHARE = 0.08  # of the budget, if that is less
FEWEST_STEPS = 3
MOST_STEPS = 256
MOST_BLOCKS = 3  # while a costly line has run only once
WAITING = ("backward", "exchange")  # the kinds of line in which a rank can wait for another
MOST_EVENT_S = 3e-6  # that one event of the tracer is taken to cost
STRETCHES = 5
MOSTLY = 0.75
LEAST_SHARE = 0.001
COSTLY_SHARE = 0.03
MOST_PERIOD_S = 4.0


@dataclass
class Trace:
    """Steps in a row."""

    costs: list[dict[tuple[LineKey, int], Any]]  # each rank's seconds, events and sleep, by line and step
    elements: list[list[int]]  # in each rank's input, by step
    lines: list[LineCost] = field(default_factory=list)
    sizes: BatchSizes = field(default_factory=BatchSizes)


def trace(training: Training, most_steps: int) -> None:
    """Fills in what tracing shows of `training`."""
    launch = training.launch
    passes = training.passes_per_step
    ranks: steps.Ranks = [[] for _ in launch.ranks]
    traced = Trace([defaultdict(lambda: np.zeros(3)) for _ in ranks], [[] for _ in ranks])
    collective_bytes = []
    is_brief = training.is_slow and launch.workers == 1

    def needs_more(count: int, step_s: float, untimed: int = 0) -> bool:
        block = Block(count * passes, untimed * passes, Switches(lines=True), goes_on=True)
        for rank, report in enumerate(launch.run(block, (untimed + count) * step_s)):
            assert report.traced
            for done, key, *cost in report.traced.costs:
                traced.costs[rank][key, len(ranks[rank]) + done // passes] += cost
            traced.elements[rank] += np.reshape(report.traced.elements, (-1, passes)).sum(1).tolist()
            ranks[rank] += steps.split(report, passes)
            collective_bytes.append(report.traced.collective_bytes * (rank == 0))
        # In the first step the tracer learns whose each function is.
        kept = training.kept(ranks)
        return conclude(traced, kept if is_brief else list(filter(None, kept)), training.step_s)

    launch.ask(WASTE, usual_s=training.step_s)
    # A few steps first: tracing can slow a loop of pure Python many times over.
    needs_more(1 if is_brief else FEWEST_STEPS, 3 * training.step_s, untimed=int(training.loader_workers > 0))
    traced_s = max(training.step_s, min(step.total_s for step in ranks[0]))
    count = min(int(min(TRACE_S, TRACE_SHARE * launch.budget.seconds) / traced_s), MOST_STEPS)
    count = training.period * -(-count // training.period)
    for blocks in range(1, MOST_BLOCKS + 1):
        more = min(blocks * count, most_steps) - len(ranks[0])
        if more <= 0 or more * traced_s > launch.budget.left() / 8 or not needs_more(more, traced_s):
            break
    launch.ask(REST, usual_s=training.step_s)
    waste = max(launch.ask(WASTE, usual_s=training.step_s), key=lambda each: sum(each.calls.values()))
    training.lines = traced.lines
    training.batch_sizes = traced.sizes
    training.waste = [name for name, calls in waste.calls.items() if calls > 1 and (launch.on_gpu or name == "gc")]
    training.waste += ["anomaly"] * waste.anomaly
    training.debug_variables = [each for each in waste.variables if launch.on_gpu or "CUDA" not in each]
    training.trains_apart &= sum(collective_bytes) < training.ranks[0].grad_bytes / 2  # or it averages now and then
    ask_places(training)


def ask_places(training: Training) -> None:
    if training.launch.is_alive:
        for places in reversed(training.launch.ask(PLACES, usual_s=training.step_s)):
            training.places |= places


def conclude(traced: Trace, kept: list[int], untraced_s: float) -> bool:
    """Fill in the lines from the steps that count. Returns whether a costly one has run only once.

    Ranks end a step together, so the one that waited least has set its length. Its lines are the job's in that step.
    """
    keys = list({key for rank in traced.costs for key, _ in rank})
    if not kept or not keys:
        return False
    both = np.array([[[rank.get((key, n), (0, 0, 0)) for n in kept] for key in keys] for rank in traced.costs], float)
    seconds, events, asleep = np.moveaxis(both, -1, 0)  # by rank, line and step
    slowed_s = seconds.sum(1).mean() - untraced_s
    event_s = np.clip(slowed_s / max(1, events.sum(1).max(0).mean()), 0, MOST_EVENT_S)
    seconds = np.maximum(0, seconds - event_s * events)
    late = seconds[:, [kind in WAITING for _, kind, _ in keys]].sum(1).argmin(0)
    job = np.take_along_axis(seconds, late[None, None], 0)[0]
    usual = np.quantile(seconds, 0.5, 0, method="lower")
    step_s = job.sum(0).mean()
    once = False
    traced.lines = []
    sleeps = asleep.sum((0, 2)) > MOSTLY * seconds.sum((0, 2))
    by_line = zip(keys, job, usual.mean(1), seconds.mean(2).T, sleeps, strict=True)
    for (stack, kind, part), cost, usual_s, own_s, is_asleep in by_line:
        if cost.mean() < LEAST_SHARE * step_s and not (
            kind == "input" and part and cost.any()
        ):  # an epoch's start goes there
            continue
        is_stall = cost > cost.max() / 4
        stalls = list(itertools.compress(kept, is_stall))
        rare = len(kept) >= 8 and np.median(cost) < cost.max() / 10
        once |= rare and len(stalls) == 1 and cost.mean() > COSTLY_SHARE * step_s
        is_regular = rare and (len(stalls) > 2 or not np.median(cost))  # any two stalls look regular
        every = _period(stalls, kept) if is_regular else 1
        line = LineCost(
            stack=list(stack),
            kind=kind,
            part=part,
            samples_s=_samples(cost, is_stall, every),
            ranks=[rank for rank, each in enumerate(own_s) if kind in WAITING or each >= own_s.max() / 3],
            late_share=0 if kind in WAITING else max(0, 1 - usual_s / cost.mean()),
            every=every,
            sleeps=is_asleep and kind in ("other", "input"),
        )
        traced.lines.append(line)
    traced.lines.sort(key=lambda line: -line.seconds)
    traced.sizes = _batch_sizes(np.array(traced.elements)[:, kept], late)
    return once


def _period(stalls: list[int], kept: list[int]) -> int:
    """Of a cost that comes in every n-th step and no other, or 1."""
    every = min((b - a for a, b in itertools.pairwise(stalls)), default=1)
    return every if stalls == [n for n in kept if (n - stalls[0]) % every == 0] else 1


def _samples(cost: Any, stalls: Any, every: int) -> list[float]:
    """The mean step of each period, or of each of a few stretches."""
    if every > 1:
        return list((cost[stalls] + (every - 1) * cost[~stalls].mean()) / every)
    stretches = np.array_split(cost, min(STRETCHES, len(cost)))
    return [stretch.sum() * len(stretches) / len(cost) for stretch in stretches]


def _batch_sizes(elements: Any, late: Any) -> BatchSizes:
    smallest = np.maximum(1, elements.min(0))
    largest = elements.max(0)
    uneven = largest > 1.1 * smallest
    larger = np.take_along_axis(elements, late[None], 0)[0] > (smallest + largest) / 2
    return BatchSizes(
        int(uneven.sum()), int((uneven & larger).sum()), np.median((largest / smallest)[uneven]) if uneven.any() else 1
    )


def period(lines: list[LineCost], step_s: float) -> int:
    """Of the costliest line that comes every n-th step, if a block can hold it."""
    costly = [line for line in lines if line.seconds > COSTLY_SHARE * step_s]
    return next((line.every for line in costly if 1 < line.every <= MOST_PERIOD_S / step_s), 1)


def input_share(lines: list[LineCost]) -> float:
    return sum(line.seconds for line in lines if line.kind == "input") / (sum(line.seconds for line in lines) or 1)
