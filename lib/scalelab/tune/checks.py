"""Holds a version's first steps against an earlier one's, and starts the runs that show how far those may differ."""

import math
from collections import defaultdict

from scalelab.cures import Cure
from scalelab.harness.progress import say
from scalelab.tune import numerics
from scalelab.tune.numerics import ROUNDED, SAME, Gap, largest
from scalelab.tune.stored import NUDGED, REDRAWN, TWIN, Check
from scalelab.tune.versions import Version, Versions

MOST_RUNS = 3  # where training is chaotic, one run can differ little by chance
REPEATS = "It computes something else: its loader workers draw the same random numbers more than once."
NUDGING_GIVES = "An error of bfloat16's size in the original's first weights gives"


def _repeats_draws(version: Version) -> bool:
    return any(record.repeats_draws for record in version.records)


class Checks:
    def __init__(self, versions: Versions) -> None:
        self.versions = versions
        self.original = versions.original
        self.shown: dict[str, Check] = {}
        self._twins: dict[tuple[Version, int, bool], Version] = {}
        self._noise: dict[tuple[Version, bool], list[Gap]] = defaultdict(list)

    def keep(self, name: str, version: Version, base: Version) -> None:
        """For the page."""
        gap = numerics.gap(base.records, version.records)
        losses = numerics.checked_losses(version.records[0])
        self.shown[name] = Check(losses=list(filter(math.isfinite, losses)), loss_gap=gap.loss, weights_gap=gap.weights)

    def keep_proof(self, twin: Version, patched: Version) -> None:
        base = self._like(self.original, patched)
        base = base if base.records else twin
        for name, version in {"original": base, TWIN: twin, "patched": patched}.items():
            self.keep(name, version, base)

    def _twin(self, base: Version, nudge: int, calm: bool) -> Version:
        """Another run of a version. It has no records until it has been started."""
        twin = self._twins.setdefault((base, nudge, calm), base.again(nudge=nudge))
        twin.calm = calm
        return twin

    def _started(self, twin: Version) -> Version:
        if not twin.records:
            self.versions.start(twin, timed=False)
        return twin

    def _like(self, base: Version, version: Version) -> Version:
        """A run of `base` that has its dropout, if the version needs its own."""
        return base if version.calm or not base.records[0].calmed else self._twin(base, 0, False)

    def foreseen(self, cure: Cure, version: Version) -> Version | None:
        """The run that its check is likely to need, which costs least if the two start at once."""
        base = self._like(self.original, version)
        twin = self._twin(base, 1, base.calm) if base.records else base
        is_likely = cure.numerics != "exact" and not twin.records
        return twin if is_likely and self.versions.has_room_for(4, self.original) else None

    def judge(self, cure: Cure, version: Version, best: Version, exact: bool) -> tuple[str, bool]:
        """How it computes something else, if it does, and whether it rounds."""
        if cure.numerics == "exact" or exact:
            return self._beyond(version, self._started(self._like(best, version))), False
        original = self._started(self._like(self.original, version))
        if cure.numerics == "measured":
            before = best if self._like(best, version) is best else original
            if not self._beyond(version, before, runs=0):
                return "", False
        why = self._beyond(version, original, nudged=True)
        may_be_chance = why not in ("", REPEATS) and not version.records[0].calmed
        return "" if may_be_chance and self._agrees_on_another_draw(version, original) else why, True

    def _agrees_on_another_draw(self, version: Version, original: Version) -> bool:
        """Another precision, or a compiler, draws other dropout masks, and one draw can send the loss far by chance.

        A real difference shows in every draw.
        """
        for draw in range(1, MOST_RUNS):
            say("Finding out whether the difference comes from its dropout")
            twin = self._started(version.again(nudge=MOST_RUNS + draw))
            if numerics.gap(original.records, twin.records).within(ROUNDED, largest(self._noise[original, True])):
                self.keep(REDRAWN, twin, original)
                return True
        return False

    def _beyond(self, version: Version, base: Version, nudged: bool = False, runs: int = MOST_RUNS) -> str:
        """How it differs from `base` by more than other runs of that do, which may be `nudged`. Or nothing."""
        if _repeats_draws(version) and not _repeats_draws(base):
            return REPEATS
        gap = numerics.gap(base.records, version.records)
        noises = self._noise[base, nudged]
        while not gap.within(ROUNDED if nudged else SAME, largest(noises)):
            if len(noises) >= runs or (noises and not any(largest(noises))):
                usual = NUDGING_GIVES if nudged else "Two runs without it differ by"
                return f"It computes something else: its first steps differ by {gap}. {usual} {largest(noises)}."
            say("Finding out how far two runs differ anyway")
            if not self.versions.has_room_for(3, version):
                self.versions.stop(version)
            twin = self._started(self._twin(base, 1 + len(noises), base.calm) if nudged else base.again())
            noises.append(numerics.gap(base.records, twin.records))
            if nudged and noises[-1] == max(noises):
                self.keep(NUDGED, twin, base)
        return ""
