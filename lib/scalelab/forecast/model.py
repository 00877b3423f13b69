"""Throughput at worker counts that were not measured, from a model of the link, the node and its stragglers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from scalelab.answers.times import duration
from scalelab.links.link import Link
from scalelab.results.format import Record, Stored
from scalelab.results.words import number, plural

MOST_WORKERS = 1024
DOUBLINGS = [2**power for power in range(MOST_WORKERS.bit_length())]
BUCKET_BYTES = 25 * 2**20  # DDP's default; each bucket pays the latency
WORTHWHILE = 1.5  # the least gain for which doubling the workers still pays
DEFAULT_OVERLAP = 0.0  # docs/forecast.md has the measurements behind it
DOUBT = 0.07  # of a step, for each doubling away from what was measured; docs/forecast.md says why
RUNS_OUT = 0.1  # a loss beyond this share of a step is no noise


class Measured(Record):
    """What is known of several workers on one node. Shares are of one worker's step."""

    workers: PositiveInt = 1
    slowdown: float = Field(default=1, ge=1)  # of their step without its all-reduce
    shared: NonNegativeFloat = 0  # the share of it that comes from sharing the node's input and cores
    jitter: NonNegativeFloat = 0  # the standard deviation of a rank's step
    exchange_s: NonNegativeFloat = 0
    ceiling: PositiveFloat | None = None  # the node does at most the work of so many single workers
    lacks: str = ""  # and then runs out of this


class Model(Stored):
    """Everything that a forecast is computed from."""

    workers: list[PositiveInt] = Field(min_length=1)
    curve: list[tuple[PositiveFloat, PositiveFloat]] = Field(min_length=1)  # one worker's (batch, step_s), in order
    worker_batch: PositiveFloat | None = None  # under weak scaling
    global_batch: PositiveFloat | None = None  # under strong scaling
    grad_bytes: NonNegativeFloat
    exchanges: PositiveInt = 1
    gpus_per_node: PositiveInt
    intra: Link | None = None
    inter: Link | None = None
    overlap: float = Field(ge=0, le=1)
    critical_batch: PositiveFloat | None = None
    fewest_steps: PositiveFloat | None = None
    measured: Measured = Measured()
    notes: list[str] = Field(default_factory=list)  # on where the numbers came from


@dataclass(frozen=True)
class Row:
    workers: int
    samples_per_s: float
    low: float
    high: float
    efficiency: float
    step_s: float
    exchange_s: float
    global_batch: float
    extrapolated: bool  # the worker batch is outside the measured curve
    sooner_to_accuracy: float | None  # than one worker
    time_to_accuracy_s: float | None
    at_most: bool  # it counts no loss that has not been measured yet


def covers(model: Model, workers: int) -> bool:
    links = (model.intra or min(workers, model.gpus_per_node) == 1) and (model.inter or workers <= model.gpus_per_node)
    return bool(links) and workers <= (model.global_batch or math.inf)


def exchange_s(model: Model, workers: int) -> float:
    """One ring through all the workers, at the pace of its slowest link."""
    inside, across = min(workers, model.gpus_per_node), math.ceil(workers / model.gpus_per_node)
    used = [(each, count) for each, count in ((model.intra, inside), (model.inter, across)) if each and count > 1]
    if not used:
        return 0.0
    latency_s = sum(each.delay_s(count) for each, count in used)
    wire_s = max(each.transfer_s(model.grad_bytes, workers) for each, _ in used)
    return wire_s + math.ceil(model.grad_bytes / BUCKET_BYTES) * latency_s


def computing_s(model: Model, batch: float) -> tuple[float, float]:
    """The longest and the shortest that a step can take. Outside the curve, it is between flat and proportional."""
    batches, times = zip(*model.curve, strict=True)
    flat = float(np.interp(batch, batches, times))
    scaled = flat * batch / min(max(batch, batches[0]), batches[-1])
    return (flat, scaled) if batch < batches[0] else (scaled, scaled)


def _slowdowns(model: Model, workers: int) -> tuple[float, float, float]:
    """How many times longer a worker's own step is than one worker's alone: as forecast, at worst and at best."""
    seen, on_node = model.measured, min(workers, model.gpus_per_node)
    if on_node < seen.workers:  # what a node's workers share may have sufficed until it ran out, or cost from the start
        usual = max(1, on_node * seen.slowdown / seen.workers)
        worst, best = max(usual, 1 + (seen.slowdown - 1) * (on_node - 1) / (seen.workers - 1)), 1.0
    else:
        more = seen.shared * (on_node - seen.workers) / max(1, seen.workers - 1)
        best, usual = seen.slowdown, seen.slowdown + max(more, on_node / (seen.ceiling or on_node) - 1 - seen.shared)
        worst = max(usual, best * on_node / seen.workers if seen.shared > RUNS_OUT else 0)
    late = seen.jitter * max(0, slowest_of(workers) - slowest_of(seen.workers))
    return usual + late, worst + late, best


def slowest_of(count: int) -> float:
    """The expected largest of so many normal values, in standard deviations, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def worker_batch(model: Model, workers: int) -> float:
    return math.ceil(model.global_batch / workers) if model.global_batch else model.worker_batch or 1


def _steps(model: Model, workers: int) -> tuple[float, list[float]]:
    """The global batch, and the step's time as forecast, at worst and at best."""
    batch, seen = worker_batch(model, workers), model.measured
    (longest_s, shortest_s), each_s = computing_s(model, batch), exchange_s(model, workers)
    cases = zip((longest_s, longest_s, shortest_s), (model.overlap, 0, 1), _slowdowns(model, workers), strict=True)
    usual_s, worst_s, best_s = (
        slowdown * own_s + max(0, model.exchanges * each_s - share * own_s) for own_s, share, slowdown in cases
    )
    worst_s += max(0, seen.exchange_s - model.exchanges * each_s) * (workers > 1)
    worst_s *= (1 + DOUBT) ** min(math.log2(workers), abs(math.log2(workers / seen.workers)))
    return model.global_batch or batch * workers, [usual_s, worst_s, best_s]


def row(model: Model, workers: int) -> Row:
    (batch, (step_s, slow_s, fast_s)), (one_batch, (one_s, *_)) = _steps(model, workers), _steps(model, 1)
    sooner = seconds = None
    if critical := model.critical_batch:  # steps = fewest × (1 + critical / batch), as the batch-lr study fits it
        sooner = (1 + critical / one_batch) * one_s / ((1 + critical / batch) * step_s)
        seconds = model.fewest_steps and model.fewest_steps * (1 + critical / batch) * step_s
    outside = not model.curve[0][0] <= math.ceil(batch / workers) <= math.ceil(model.curve[-1][0])
    efficiency = batch / step_s / (one_batch / one_s) / workers
    rates = batch / step_s, batch / slow_s, batch / fast_s
    usual, _, best = _slowdowns(model, workers)
    at_most = workers > model.measured.workers and usual < (1 + RUNS_OUT) * best
    return Row(
        workers, *rates, efficiency, step_s, exchange_s(model, workers), batch, outside, sooner, seconds, at_most
    )


def gains(model: Model) -> dict[int, float]:
    """What doubling gains, from each power of two: in time to accuracy if that is known, else in samples per second."""
    rows = [row(model, workers) for workers in DOUBLINGS if covers(model, workers)]
    speeds = [each.sooner_to_accuracy or each.samples_per_s for each in rows]
    return {each.workers: after / before for each, before, after in zip(rows, speeds, speeds[1:], strict=False)}


def diminishing_returns(model: Model) -> int | None:
    """The first count from which doubling gains too little."""
    return next((workers for workers, gain in gains(model).items() if gain < WORTHWHILE), None)


def answer(model: Model) -> str:
    last, gained, point = row(model, max(model.workers)), gains(model), diminishing_returns(model)
    speedup, what = last.efficiency * last.workers, "reach the target accuracy" if model.critical_batch else "train"
    change = f"{number(max(speedup, 1 / speedup), 2)}× {'faster' if speedup >= 1 else 'slower'} than one"
    change = ("at most " if speedup >= 1 else "at least ") * last.at_most + change
    rate = f"{number(last.samples_per_s)} samples per second"
    said = f"Modelled, not measured: {plural(last.workers, 'worker')} would train "
    said += f"{change}, at {rate}." if last.workers > 1 else f"{rate}."
    if (seen := model.measured).lacks and (node := min(last.workers, model.gpus_per_node)) >= (seen.ceiling or 1):
        most = number(row(model, node).samples_per_s)
        said += f" By the diagnosis, a node of {node} does at most about {most} a second, for lack of {seen.lacks}."
    elif last.at_most:
        lacking = "a full node" if min(last.workers, model.gpus_per_node) > seen.workers else "more than one node"
        said += f" Data loading and stragglers may cost more, since {lacking} was not measured."
    if point:
        gain = math.floor(100 * gained[point]) / 100
        doubled = f"only {gain:.2f}× faster" if gain >= 1 else f"{1 / gained[point]:.2f}× slower"
        said += f" Returns diminish at {plural(point, 'worker')}: twice as many would {what} {doubled}."
        if again := [workers for workers, gain in gained.items() if workers > point and gain >= WORTHWHILE]:
            said += f" From {again[0]:,} to {2 * again[-1]:,} workers, doubling pays again."
    elif gained:
        said += f" Up to {2 * max(gained):,} workers, each doubling would {what} at least {WORTHWHILE}× faster."
    return said


def assumptions(model: Model) -> list[str]:
    if model.global_batch:
        said = [
            f"The workers split a global batch of {model.global_batch:g} (strong scaling).",
            f"Step times are those measured for batches of {model.curve[0][0]:g} to {model.curve[-1][0]:g}. A smaller "
            "batch is taken to be no faster, except in “high”, where it is faster in proportion.",
        ]
    else:
        step_s = computing_s(model, model.worker_batch or 1)[0]
        said = [f"Every worker takes {duration(step_s)} for its batch of {model.worker_batch:g} (weak scaling)."]
    all_reduces = f"{plural(model.exchanges, 'ring all-reduce')} of {number(model.grad_bytes / 1e6)} MB"
    said.append(f"Each step has {all_reduces}, at the speed of the slowest link.")
    said += [
        f"{where}: {number(each.gbytes_s)} GB/s of bus bandwidth and {number(1e6 * each.latency_s, 2)} µs of "
        f"latency for each doubling ({each.source})."
        for where, each in ((f"Within a node of {model.gpus_per_node}", model.intra), ("Between nodes", model.inter))
        if each
    ]
    said.append(f"The all-reduce can overlap {model.overlap:.0%} of a step (“low” assumes 0%, and “high” 100%).")
    if critical := model.critical_batch:
        said.append(f"The critical batch size is {number(critical)}, and the learning rate is tuned for each batch.")
    return [*said, *_on_the_node(model), *model.notes]


def _on_the_node(model: Model) -> Iterator[str]:
    seen = model.measured
    if seen.workers > 1:
        more = f"{seen.slowdown - 1:.0%} longer than one alone, beside the all-reduce"
        yield f"Each of {seen.workers} workers on a node takes {more}, as measured."
    if seen.shared and seen.workers < model.gpus_per_node:
        yield f"{seen.shared:.0%} of a step is lost to sharing the node's input and cores. That grows with its workers."
    if seen.ceiling and seen.workers < model.gpus_per_node:
        yield f"A node is like the diagnosed machine, which does at most the work of {seen.ceiling:.1f} single workers."
        yield "“high” assumes that a node's further workers cost each other nothing more."
    if seen.jitter:
        yield f"A rank's step varies by {seen.jitter:.1%}. The more ranks, the later the slowest."
    if seen.exchange_s > 1.5 * model.exchanges * exchange_s(model, seen.workers) + 0.05 * model.curve[-1][1]:
        yield f"The diagnosis measured {duration(seen.exchange_s)} of communication. Only “low” counts that much."
    if seen.workers < model.gpus_per_node and not seen.ceiling:
        yield "A job that waits for data loading can fall far below “low”. Measure one full node, and give its rate."
    yield f"“low” also loses {DOUBT:.0%} for each doubling away from {plural(seen.workers, 'worker')}."
