"""Holds a rehearsed collective up for its link's time, while computing goes on. Those on one wire queue.

It imports only torch, because it also runs inside a user's script.
"""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from scalelab.links.group import untraced
from scalelab.timing.clock import Clock

TIMED_FROM_S = 5e-4  # a shorter wait on a GPU says more of its launch than of the GPU's clock
FIRST_CYCLES = 2_000_000


@untraced
class _HostWork(dist.Work):
    def __init__(self) -> None:
        super().__init__()
        self.future = Future[Any]()

    def wait(self, timeout: Any = None) -> bool:
        self.future.wait()
        return True

    def get_future(self) -> Future[Any]:
        return self.future

    def is_completed(self) -> bool:
        return self.future.done()


class HostWire:
    def __init__(self) -> None:
        self._free_at = 0.0
        self._thread = ThreadPoolExecutor(1)

    @contextmanager
    def carry(self, seconds: float, outputs: list[torch.Tensor]) -> Iterator[dist.Work]:
        """The block fills the outputs, while the time already runs."""
        work = _HostWork()
        ends_at = max(self._free_at, time.perf_counter()) + seconds
        self._free_at = ends_at
        yield work

        def arrive() -> None:
            time.sleep(max(0, ends_at - time.perf_counter()))
            work.future.set_result(outputs)

        if time.perf_counter() < ends_at:
            self._thread.submit(arrive)
        else:
            work.future.set_result(outputs)


@untraced
class _GpuWork(dist.Work):
    """Waiting for a future would keep the outputs' memory from being reused, so there is one only on request."""

    def __init__(self, stream: torch.cuda.Stream, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.stream = stream
        self.outputs = outputs
        self.done: Any = None  # an event

    def wait(self, timeout: Any = None) -> bool:
        torch.cuda.current_stream(self.stream.device).wait_event(self.done)
        self.outputs = []
        return True

    def get_future(self) -> Future[Any]:
        future = Future[Any](devices=[self.stream.device])
        with torch.cuda.stream(self.stream):
            future.set_result(self.outputs)
        return future

    def is_completed(self) -> bool:
        return bool(self.done.query())


class GpuWire:
    """A stream whose one thread counts cycles. A GPU's clock falls under load, so some of the waits are timed."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._clock = Clock(self._stream)
        self._cycles_per_s: deque[float] = deque(maxlen=9)
        self._sleep(1, is_timed=False)  # loads the kernel
        self._sleep(FIRST_CYCLES, is_timed=True)
        self._stream.synchronize()

    def _sleep(self, cycles: int, is_timed: bool) -> None:
        with torch.cuda.stream(self._stream):
            if is_timed:
                self._clock.mark(0)
            torch.cuda._sleep(cycles)
            if is_timed:
                self._clock.mark(cycles)

    @contextmanager
    def carry(self, seconds: float, outputs: list[torch.Tensor]) -> Iterator[dist.Work]:
        """The block fills the outputs on the caller's stream, while the time already runs."""
        marks = self._clock.marks
        if marks and marks[-1][1].query():
            self._cycles_per_s += [cycles / took_s for cycles, took_s in self._clock.spans()]
            marks.clear()
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        self._sleep(int(seconds * statistics.median(self._cycles_per_s)), not marks and seconds > TIMED_FROM_S)
        work = _GpuWork(self._stream, outputs)
        yield work
        self._stream.wait_stream(caller)
        work.done = self._stream.record_event()
