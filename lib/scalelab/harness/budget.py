"""The user's time for measuring. Start-up does not count."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, seconds: float, startup_s: float) -> None:
        self.seconds = seconds
        self.startup_s = startup_s
        self._began = time.monotonic()

    def spent(self) -> float:
        return time.monotonic() - self._began

    def left(self) -> float:
        return self.seconds - self.spent()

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
