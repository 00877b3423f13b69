"""Throughput at worker counts that were not measured, from one worker's step and the links."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from scalelab.links.link import Fabric, Link
from scalelab.results.format import Record, Stored

MOST_WORKERS = 1024
DOUBLINGS = [2**power for power in range(MOST_WORKERS.bit_length())]
BUCKET_BYTES = 25 * 2**20  # DDP's default; each bucket pays the latency
WORTHWHILE = 1.5  # the least gain for which doubling the workers still pays
DOUBT = 0.07  # of a step, for each doubling away from what was measured; docs/forecast.md says why

Curve = list[tuple[PositiveFloat, PositiveFloat]]  # one worker's (batch, step_s), in order


class MeasuredNode(Record):
    """What is known of several workers on one node."""

    workers: PositiveInt = 1
    slowdown: float = Field(default=1, ge=1)  # of their step without its all-reduce, over one worker's alone
    exchange_s: NonNegativeFloat = 0
    lacks: str = ""  # what they already wait for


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


class Job(Record):
    """What a diagnosis can tell of a training job. Typed numbers replace any of it."""

    curve: Curve = []  # noqa: RUF012
    worker_batch: PositiveFloat | None = None  # under weak scaling
    grad_bytes: float | None = None
    exchanges: PositiveInt = 1  # all-reduces in a step
    measured: MeasuredNode = MeasuredNode()
    on_cpu: bool = False  # the step was measured on one
    notes: list[str] = []  # noqa: RUF012  On where the numbers came from


class Scenario(Job, Stored):
    """A training job and its cluster: everything that a forecast is computed from."""

    workers: list[PositiveInt] = Field(min_length=1)
    curve: Curve = Field(min_length=1)
    global_batch: PositiveFloat | None = None  # under strong scaling
    grad_bytes: NonNegativeFloat
    gpus_per_node: PositiveInt
    intra: Link | None = None
    inter: Link | None = None
    overlap: float = Field(ge=0, le=1)
    critical_batch: PositiveFloat | None = None
    fewest_steps: PositiveFloat | None = None

    def obstacle(self, workers: int) -> str:
        """Why so many workers cannot be modelled, or nothing."""
        if workers > MOST_WORKERS:
            return f"A forecast goes up to {MOST_WORKERS:,} workers, and not to {workers:,}."
        if workers > (self.global_batch or workers):
            return f"A global batch of {self.global_batch:g} cannot be split among {workers} workers."
        if workers > self.gpus_per_node and not self.inter:
            return f"{workers} workers need the link between nodes: give `inter`."
        if min(workers, self.gpus_per_node) > 1 and not self.intra:
            return f"{workers} workers need the link within a node: give `intra`."
        return ""

    def doublings(self) -> list[int]:
        return [workers for workers in DOUBLINGS if not self.obstacle(workers)]

    def all_reduce_s(self, workers: int) -> float:
        """Of the gradients, in DDP's buckets."""
        fabric = Fabric(self.intra, self.inter, self.gpus_per_node)
        buckets = math.ceil(self.grad_bytes / BUCKET_BYTES)
        return buckets and buckets * fabric.seconds("all_reduce", self.grad_bytes / buckets, fabric.first(workers))

    def batch_of_each(self, workers: int) -> float:
        return self.worker_batch or math.ceil((self.global_batch or 1) / workers)

    def computing_s(self, workers: int) -> float:
        """Each worker's own step. Below the curve it shrinks no further, and above it grows in proportion."""
        batch = self.batch_of_each(workers)
        batches, times = zip(*self.curve, strict=True)
        return float(np.interp(batch, batches, times)) * max(1, batch / batches[-1])

    def _slowdowns(self, workers: int) -> tuple[float, float, float]:
        """How many times longer a worker's own step is than one worker's alone: as forecast, at worst and at best."""
        node = self.measured
        on_node = min(workers, self.gpus_per_node)
        no_faster = node.slowdown * on_node / node.workers  # these workers together do what the measured ones did
        if on_node >= node.workers:
            return node.slowdown, no_faster if node.lacks else node.slowdown, node.slowdown
        # What a node's workers share may have sufficed until it ran out, or have cost from the start.
        worst = float(np.interp(on_node, [1, node.workers], [1, node.slowdown]))
        return min(max(1, no_faster), worst), worst, 1

    def row(self, workers: int) -> Row:
        batch = self.batch_of_each(workers)
        global_batch = self.global_batch or batch * workers
        own_s = self.computing_s(workers)
        shortest_s = own_s * min(1, batch / self.curve[0][0])
        sync_s = self.exchanges * self.all_reduce_s(workers)
        usual, worst, best = self._slowdowns(workers)

        step_s = usual * own_s + max(0, sync_s - self.overlap * own_s)
        best_s = best * shortest_s + max(0, sync_s - shortest_s)
        worst_s = worst * own_s + max(sync_s, self.measured.exchange_s if workers > 1 else 0)
        worst_s *= (1 + DOUBT) ** min(math.log2(workers), abs(math.log2(workers / self.measured.workers)))

        one_batch = self.global_batch or batch
        one_s = self.computing_s(1)
        sooner = None
        to_accuracy_s = None
        if self.critical_batch:  # steps = fewest × (1 + critical / batch), as the batch-lr study fits it
            per_fewest_s = (1 + self.critical_batch / global_batch) * step_s
            sooner = (1 + self.critical_batch / one_batch) * one_s / per_fewest_s
            to_accuracy_s = self.fewest_steps and self.fewest_steps * per_fewest_s
        return Row(
            workers=workers,
            samples_per_s=global_batch / step_s,
            low=global_batch / worst_s,
            high=global_batch / best_s,
            efficiency=global_batch / step_s / (one_batch / one_s) / workers,
            step_s=step_s,
            exchange_s=self.all_reduce_s(workers),
            global_batch=global_batch,
            extrapolated=not self.curve[0][0] <= batch <= math.ceil(self.curve[-1][0]),
            sooner_to_accuracy=sooner,
            time_to_accuracy_s=to_accuracy_s,
            at_most=workers > self.measured.workers,
        )

    def gains(self) -> dict[int, float]:
        """What doubling gains, from each power of two: in time to accuracy if that is known, else in throughput."""
        return {
            before.workers: (after.sooner_to_accuracy or after.samples_per_s)
            / (before.sooner_to_accuracy or before.samples_per_s)
            for before, after in pairwise(map(self.row, self.doublings()))
        }

    def diminishing_returns(self) -> int | None:
        """The first count from which doubling gains too little."""
        return next((workers for workers, gain in self.gains().items() if gain < WORTHWHILE), None)
