"""Throughput at worker counts that were not measured, from the link model of the interconnect study."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from scalelab.answers.times import duration
from scalelab.results import link
from scalelab.results.format import Record, Stored
from scalelab.results.words import number, plural

MOST_WORKERS = 1024
DOUBLINGS = [2**power for power in range(MOST_WORKERS.bit_length())]
BUCKET_BYTES = 25 * 2**20  # DDP's default; each bucket pays the latency
WORTHWHILE = 1.5  # the least gain for which doubling the workers still pays
DEFAULT_OVERLAP = 0.0  # docs/forecast.md has the measurements behind it


class Link(Record):
    gbytes_s: PositiveFloat  # bus bandwidth
    latency_s: NonNegativeFloat = 0  # of a tiny all-reduce between two workers; it grows with each doubling
    source: str = "as given"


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
    notes: list[str] = Field(default_factory=list)  # on where the numbers came from


@dataclass(frozen=True)
class Row:
    workers: int
    samples_per_s: float
    low: float  # with no overlap
    high: float  # with full overlap
    efficiency: float
    step_s: float
    exchange_s: float
    global_batch: float
    extrapolated: bool  # the worker batch is outside the measured curve
    sooner_to_accuracy: float | None  # than one worker
    time_to_accuracy_s: float | None


def covers(model: Model, workers: int) -> bool:
    links = (model.intra or min(workers, model.gpus_per_node) == 1) and (model.inter or workers <= model.gpus_per_node)
    return bool(links) and workers <= (model.global_batch or math.inf)


def exchange_s(model: Model, workers: int) -> float:
    """One ring through all the workers, at the pace of its slowest link."""
    inside, across = min(workers, model.gpus_per_node), math.ceil(workers / model.gpus_per_node)
    used = [(each, count) for each, count in ((model.intra, inside), (model.inter, across)) if each and count > 1]
    if not used:
        return 0.0
    latency_s = sum(each.latency_s * math.log2(count) for each, count in used)
    wire_s = link.bus_bytes(model.grad_bytes, workers) / min(each.gbytes_s for each, _ in used) / 1e9
    return wire_s + math.ceil(model.grad_bytes / BUCKET_BYTES) * latency_s


def computing_s(model: Model, batch: float) -> tuple[float, float]:
    """The longest and the shortest that a step can take. Outside the curve, it is between flat and proportional."""
    batches, times = zip(*model.curve, strict=True)
    flat = float(np.interp(batch, batches, times))
    scaled = flat * batch / min(max(batch, batches[0]), batches[-1])
    return (flat, scaled) if batch < batches[0] else (scaled, scaled)


def _steps(model: Model, workers: int) -> tuple[float, list[float]]:
    """The global batch, and the step's time at the chosen overlap, with none, and with all."""
    batch = math.ceil(model.global_batch / workers) if model.global_batch else model.worker_batch or 1
    (longest_s, shortest_s), each_s = computing_s(model, batch), exchange_s(model, workers)
    cases = [(longest_s, model.overlap), (longest_s, 0), (shortest_s, 1)]
    times = [link.step_s(own_s, model.exchanges, each_s, share * own_s / model.exchanges) for own_s, share in cases]
    return model.global_batch or batch * workers, times


def row(model: Model, workers: int) -> Row:
    (batch, (step_s, slow_s, fast_s)), (one_batch, (one_s, *_)) = _steps(model, workers), _steps(model, 1)
    sooner = seconds = None
    if critical := model.critical_batch:  # steps = fewest × (1 + critical / batch), as the batch-lr study fits it
        sooner = (1 + critical / one_batch) * one_s / ((1 + critical / batch) * step_s)
        seconds = model.fewest_steps and model.fewest_steps * (1 + critical / batch) * step_s
    outside = not model.curve[0][0] <= math.ceil(batch / workers) <= math.ceil(model.curve[-1][0])
    efficiency = batch / step_s / (one_batch / one_s) / workers
    rates = batch / step_s, batch / slow_s, batch / fast_s
    return Row(workers, *rates, efficiency, step_s, exchange_s(model, workers), batch, outside, sooner, seconds)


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
    rate = f"{number(last.samples_per_s)} samples per second"
    said = f"Modelled, not measured: {plural(last.workers, 'worker')} would train "
    said += f"{change}, at {rate}." if last.workers > 1 else f"{rate}."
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
    ideal = "Data loading keeps up, no rank is a straggler, and workers do not slow each other down."
    return [*said, f"{ideal} Otherwise even “low” is too high.", *model.notes]
