"""Ends the first epoch early, so that the steps that are compared lie on both sides of an epoch's end."""

from typing import Any


class ShortEpoch:
    """An evaluation at its end is cut to as many batches. Loading before the first step is left whole."""

    def __init__(self, probe: Any, batches: int) -> None:
        self.probe = probe
        self.batches = batches
        self.was_cut = False
        probe.loaders.ends_early = self._ends if batches else None

    def _ends(self, epoch: Any) -> bool:
        is_second = epoch.source.trains and epoch.passes_before > 0
        if is_second or not self.probe.loaders.passes or epoch.served < self.batches:
            return False
        self.was_cut = True
        return True

    def report(self) -> dict[str, bool]:
        self.probe.loaders.ends_early = None
        source = self.probe.watch.main_source()
        return {"was_cut": self.was_cut, "crossed": bool(source and source.epoch.passes_before)}
