"""The user's time for measuring. Start-up counts only against a deadline."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, seconds: float, startup_s: float, deadline: float = math.inf) -> None:
        self.seconds = seconds
        self.startup_s = startup_s
        self.deadline = deadline  # on the monotonic clock, which nothing stops
        self._began = time.monotonic()

    def spent(self) -> float:
        return time.monotonic() - self._began

    def until_deadline(self) -> float:
        return self.deadline - time.monotonic()

    def left(self) -> float:
        return min(self.seconds - self.spent(), self.until_deadline())

    def refund(self, seconds: float) -> None:
        self._began += seconds

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Stops the clock. It may be nested."""
        spent_s = self.spent()
        try:
            yield
        finally:
            self.refund(self.spent() - spent_s)

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Brings the deadline forward."""
        deadline = self.deadline
        self.deadline = min(deadline, time.monotonic() + seconds)
        try:
            yield
        finally:
            self.deadline = deadline
