"""Ends the first epoch early, so that the steps that are compared lie on both sides of an epoch's end."""

import time
from typing import Any


class ShortEpoch:
    """An evaluation at its end is cut to as many batches. Loading before the first step is left whole."""

    def __init__(self, probe: Any, batches: int) -> None:
        self.probe = probe
        self.batches = batches
        self.cut_at = 0.0
        self.end_s = 0.0  # from the cut to the second batch of the next epoch
        probe.loaders.ends_early = self._ends if batches else None

    def _ends(self, epoch: Any) -> bool:
        is_second = epoch.source.trains and epoch.passes_before > 0
        if is_second and epoch.served and self.cut_at and not self.end_s:
            self.end_s = time.perf_counter() - self.cut_at
        if is_second or not self.probe.loaders.passes or epoch.served < self.batches:
            return False
        self.cut_at = self.cut_at or time.perf_counter()
        return True

    def report(self) -> dict[str, Any]:
        self.probe.loaders.ends_early = None
        source = self.probe.watch.main_source()
        crossed = bool(source and source.epoch.passes_before)
        return {"was_cut": bool(self.cut_at), "crossed": crossed, "epoch_end_s": self.end_s}
