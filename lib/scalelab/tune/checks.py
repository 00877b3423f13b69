"""Holds a version's first steps against an earlier one's, and starts the runs that show how far those may differ."""

import math
from collections import defaultdict

from scalelab.harness.progress import say
from scalelab.tune import numerics
from scalelab.tune.numerics import ROUNDED, SAME, Gap, largest
from scalelab.tune.stored import NUDGED, REDRAWN, Check
from scalelab.tune.versions import Version, Versions

MOST_RUNS = 3  # where training is chaotic, one run can differ little by chance
REPEATS = "It computes something else: its loader workers draw the same random numbers more than once."


def _newly_repeats_draws(version: Version, base: Version) -> bool:
    repeats_now = any(record.repeats_draws for record in version.records)
    return repeats_now and not any(record.repeats_draws for record in base.records)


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
        if _newly_repeats_draws(version, before):
            return REPEATS
        return self._beyond(version, before, False, runs, "Two runs without it differ by")

    def not_rounding(self, version: Version) -> str:
        if _newly_repeats_draws(version, self.original):
            return REPEATS
        usual = "Rounding the original's weights and drawing its dropout anew gives"
        why = self._beyond(version, self.original, True, MOST_RUNS, usual)
        noises = self._noise[self.original, True]
        if why and len(set(noises)) > 1 and self._agrees_on_another_draw(version, largest(noises)):
            return ""
        return why

    def _agrees_on_another_draw(self, version: Version, noise: Gap) -> bool:
        """Another precision, or a compiler, draws other dropout masks, and one draw can send the loss far by chance.

        A real difference shows in every draw.
        """
        for draw in range(1, MOST_RUNS):
            say("Finding out whether the difference comes from its dropout")
            twin = version.again(nudge=MOST_RUNS + draw)
            self.versions.start(twin, timed=False)
            if numerics.gap(self.original.records, twin.records).within(ROUNDED, noise):
                self.keep(REDRAWN, twin)
                return True
        return False

    def _beyond(self, version: Version, base: Version, nudged: bool, runs: int, usual: str) -> str:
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
