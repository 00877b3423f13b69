"""Holds a version's first steps against an earlier one's, and starts the runs that show how far those may differ."""

import math
from collections import defaultdict

from scalelab.harness.progress import say
from scalelab.tune import numerics
from scalelab.tune.numerics import ROUNDED, SAME, Gap, largest
from scalelab.tune.stored import NUDGED, Check
from scalelab.tune.versions import Version, Versions

MOST_RUNS = 3  # where training is chaotic, one run can differ little by chance


def _repeats_draws(version: Version) -> bool:
    return any(record.repeats_draws for record in version.records)


class Checks:
    def __init__(self, versions: Versions, original: Version) -> None:
        self.versions = versions
        self.original = original
        self.shown: dict[str, Check] = {}
        self._noise: dict[tuple[Version, bool], list[Gap]] = defaultdict(list)

    def keep(self, name: str, version: Version) -> None:
        """For the page."""
        gap = numerics.gap(self.original.records, version.records)
        losses = list(filter(math.isfinite, version.records[0].losses))
        self.shown[name] = Check(losses=losses, loss_gap=gap.loss, weights_gap=gap.weights)

    def not_exact(self, version: Version, before: Version, runs: int = MOST_RUNS) -> str:
        """Why it is not, or nothing."""
        return self._beyond(version, before, False, runs, "Two runs without it differ by")

    def not_rounding(self, version: Version) -> str:
        usual = "Rounding the original's weights and drawing its dropout anew gives"
        return self._beyond(version, self.original, True, MOST_RUNS, usual)

    def _beyond(self, version: Version, base: Version, nudged: bool, runs: int, usual: str) -> str:
        if _repeats_draws(version) and not _repeats_draws(base):
            return "It computes something else: its loader workers draw the same random numbers more than once."
        gap = numerics.gap(base.records, version.records)
        noises = self._noise[base, nudged]
        while not gap.within(ROUNDED if nudged else SAME, largest(noises)):
            if len(noises) >= runs or (noises and not any(largest(noises))):
                return f"It computes something else: its first steps differ by {gap}. {usual} {largest(noises)}."
            say("Finding out how far two runs differ anyway")
            self.versions.stop(version)
            twin = base.again(nudge=nudged * (1 + len(noises)))
            self.versions.start(twin, timed=False)
            noises.append(numerics.gap(base.records, twin.records))
            if nudged and noises[-1] == max(noises):
                self.keep(NUDGED, twin)
        return ""
