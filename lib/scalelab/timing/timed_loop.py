"""The one timed loop."""

import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from scalelab.results.format import Sample
from scalelab.strategies.job import Step, Worker, no_mark
from scalelab.timing.clock import Clock
from scalelab.workloads.batches import Batch

TRACE_BINS = 40


class Timer:
    """Times blocks of steps, and their phases if asked."""

    def __init__(self, workers: list[Worker], phases: bool) -> None:
        self.workers = workers
        self.clock = Clock(workers[0].stream)
        self.mark = self.clock.mark if phases else no_mark

    def _synchronize(self) -> None:
        for worker in self.workers:
            worker.synchronize()

    def time(self, step: Step, batches: Iterator[Batch], steps: int) -> Sample:
        mark = self.mark
        self._synchronize()
        self.clock.marks.clear()
        cpu_start = time.process_time()
        start = time.perf_counter()
        mark("start")
        for _ in range(steps):
            batch = next(batches)
            mark("load")
            step(batch)
            if self.clock.marks and self.clock.marks[-1][0] == "load":  # the strategy marks no phases
                mark("step")
        self._synchronize()
        elapsed_s = time.perf_counter() - start
        cpu_s = time.process_time() - cpu_start

        phases_s: dict[str, float] = defaultdict(float)
        for phase, seconds in self.clock.spans():
            phases_s[phase] += seconds / steps
        return Sample(round=0, steps=steps, elapsed_s=elapsed_s, phases_s=phases_s, cpu_cores=cpu_s / elapsed_s)

    def busy_trace(self) -> list[tuple[float, float]]:
        """The share of the last block that did not go to loading, over time: a CPU's stand-in for utilisation."""
        spans = self.clock.spans()
        ends = np.cumsum([0] + [seconds for _, seconds in spans])
        busy = np.cumsum([0] + [0 if phase == "load" else seconds for phase, seconds in spans])
        edges = np.linspace(0, ends[-1], TRACE_BINS + 1)
        shares = 100 * np.diff(np.interp(edges, ends, busy)) / np.diff(edges)
        return list(zip(edges[1:].round(3).tolist(), shares.round().tolist(), strict=True))
