"""The one clock. It imports only torch, because it also runs inside a user's script."""

import itertools
import time
from typing import Any

import torch


class Clock:
    """Marks the end of each phase. On a GPU the marks are CUDA events, so they never stall the device."""

    def __init__(self, stream: "torch.cuda.Stream | None") -> None:
        self.stream = stream
        self.marks: list[tuple[Any, Any]] = []
        self._events: list[Any] = []  # kept from block to block: creating one costs more than recording it

    def mark(self, phase: Any) -> None:
        if self.stream is None:
            self.marks.append((phase, time.perf_counter()))
            return
        if len(self._events) == len(self.marks):
            self._events.append(torch.cuda.Event(enable_timing=True))
        event = self._events[len(self.marks)]
        event.record(self.stream)
        self.marks.append((phase, event))

    def spans(self) -> list[tuple[Any, float]]:
        """The seconds up to each mark from the one before. The device must have been synchronised."""
        return [
            (phase, end - start if self.stream is None else start.elapsed_time(end) / 1000)
            for (_, start), (phase, end) in itertools.pairwise(self.marks)
        ]
