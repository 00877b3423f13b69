"""Tries cures one by one on the patched source, keeps those that help, and proves the whole patch afresh."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from scalelab.diagnose.failures import Crashed, Ended, Hung
from scalelab.diagnose.launch import OutOfTime
from scalelab.diagnose.startup import last_line
from scalelab.diagnose.tracing import shown_path
from scalelab.errors import RunFailed
from scalelab.results.format import Experiment
from scalelab.results.stats import Estimate, NotMeasured
from scalelab.results.words import interval
from scalelab.tune import edits, numerics
from scalelab.tune.cures import CURES, Cure
from scalelab.tune.edits import Edit, NoEdit
from scalelab.tune.script import Change, Script
from scalelab.tune.stored import NUDGED, PROOF, TWIN, UNSURE_GAIN, Check, Outcome, gain_in
from scalelab.tune.versions import Bench, Version

WORTH_A_TRY = 0.02  # of a step
LEAST_GAIN = {True: 1.02, False: 1.05}  # on a GPU, and on a CPU, where two launches of one script differ more
SURE_GAIN = 1.25  # a change that gained less is tested again, beside those that came after it
BLOCK_S, TRY_S, PROOF_BLOCK_S, PROOF_S, PROOF_SHARE = 0.4, 14, 1.0, 36, 0.3
ENOUGH_ROUNDS, NARROW = 5, 1.03
NO_TIME = "The budget ran out."


class Offer(NamedTuple):
    cure: Cure
    changes: list[Change]


def version_of(name: str, offers: list[Offer]) -> Version:
    changes = [change for offer in offers for change in offer.changes]
    texts = edits.applied([each for each in changes if isinstance(each, Edit)])
    arguments = list(dict.fromkeys(each for each in changes if isinstance(each, str)))
    return Version(name, {str(file.path): text for file, text in texts.items()}, arguments)


def is_narrow(gain: Estimate, rounds: int) -> bool:
    return rounds >= ENOUGH_ROUNDS and gain.high < NARROW * gain.value


class Search:
    def __init__(self, bench: Bench, script: Script, original: Version, exact: bool) -> None:
        self.bench, self.budget, self.script, self.exact = bench, bench.budget, script, exact
        self.original = self.best = original
        self.kept: dict[str, Offer] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.experiments: dict[str, Experiment] = {}
        self.checks: dict[str, Check] = {}
        self.extra_warmup_s = 0.0
        self._warmups_s: dict[str, float] = {}
        self._noise: dict[str, numerics.Gap] = {}
        self._seen: set[str] = set()
        self._doubted: set[str] = set()

    def run(self) -> None:
        whole_s, step_s = self.budget.seconds, self.script.original.stats.step_s
        proof_s = max(min(PROOF_S, PROOF_SHARE * self.budget.left()), 20 * step_s)
        self.budget.seconds -= proof_s
        offer = None
        with suppress(OutOfTime):
            while (offer := next(self._offers(), None)) and self.budget.left() > 15 * step_s + 2:
                self._try(offer)
            for name in sorted(self._doubted, key=lambda name: gain_in(self.experiments[name]).value):
                if len(self.kept) > 1 and not offer:
                    self._try_without(name)
        for each in [offer, *self._offers()] if offer else []:
            self._note(each, "untried", NO_TIME)
        self.budget.seconds = max(whole_s, self.budget.spent() + proof_s) + 0.2 * proof_s
        if self.kept:
            self._prove(proof_s)

    def _offers(self) -> Iterator[Offer]:
        """The likeliest first. A cure comes up again if its edit has changed, as with yet more loader workers."""
        guesses = {}
        for cure in CURES:
            with suppress(NoEdit):
                guesses[cure] = cure.saves_s(self.script)
        for cure in sorted(guesses, key=lambda cure: -guesses[cure]):
            if guesses[cure] < WORTH_A_TRY * self.script.now.stats.step_s:
                break
            try:
                if self.exact and cure.rounds == "yes":
                    raise NoEdit("It lowers the precision, and only exact cures were asked for.")
                alone = version_of("", [offer := Offer(cure, cure.edits(self.script))])
            except NoEdit as reason:
                self._note(Offer(cure, []), "rejected", str(reason))
                continue
            key = f"{cure.id} {alone.sources} {alone.arguments}"
            if (alone.sources or alone.arguments) and key not in self._seen:
                self._seen.add(key)
                yield offer

    def _note(self, offer: Offer, status: str, why: str = "", rounds: bool = False) -> None:
        cure, first = offer.cure, next((each for each in offer.changes if isinstance(each, Edit)), None)
        if status == "kept" or cure.id not in self.kept:
            self.outcomes[cure.id] = Outcome.model_validate(
                {"id": cure.id, "title": cure.title, "status": status, "why": why, "caution": cure.caution}
                | {"place": first and (shown_path(str(first.file.path)), first.line), "settles": cure.settles}
                | {"arguments": [each for each in offer.changes if isinstance(each, str)]}
                | {"numerics": "rounding" if rounds else "exact"}
            )

    def _helps(self, gain: Estimate) -> bool:
        return gain.low > 1 and gain.value > LEAST_GAIN[self.script.on_gpu]

    def _compare(self, without: Version, with_it: Version) -> Experiment:
        least = LEAST_GAIN[self.script.on_gpu]

        def settled(gain: Estimate, rounds: int) -> bool:
            return gain.high < least or (rounds >= ENOUGH_ROUNDS and gain.low > least) or is_narrow(gain, rounds)

        without.name, with_it.name = "without it", "with it"
        return self.bench.compare([without, with_it], BLOCK_S, min(TRY_S, self.budget.left() / 4), settled)

    def _try(self, offer: Offer) -> None:
        cure = offer.cure
        self.bench.say(f"Trying: {cure.title}")
        offers = self.kept | {cure.id: offer}
        version = version_of(cure.id, list(offers.values()))
        try:
            self.bench.start(version)
            gain = gain_in(measured := self._compare(self.best, version))
        except (RunFailed, NotMeasured) as failure:
            kind = "hung" if isinstance(failure, Hung) else "ended" if isinstance(failure, Ended) else "crashed"
            self._note(offer, "rejected", f"With it, the script {kind}: {last_line(failure)}")
            self.bench.stop(self.best)
            return
        gap = numerics.gap(self.original.records, version.records)
        why = "With it, the loss or the weights became NaN or infinite." if numerics.WORST in gap else ""
        why = why or ("" if self._helps(gain) else _no_help(gain))
        rounds = any(each.cure.rounds != "no" for each in offers.values()) and not self.exact
        if why := why or self._differs(gap, version, rounds):
            self.experiments |= {} if cure.id in self.kept else {cure.id: measured}
            self._note(offer, "rejected", why)
        else:
            if gain.value < SURE_GAIN or cure.id in self.kept:
                self._doubted.add(cure.id)
            rounds = cure.rounds == "yes" or (cure.rounds == "may" and self._moved(version))
            self._note(offer, "kept", rounds=rounds)
            self._warmups_s[cure.id] = _first_steps_s(version) - _first_steps_s(self.original)
            self.experiments[cure.id], self.kept = measured, offers
            self._adopt(version)
        self.bench.stop(self.best)

    def _adopt(self, version: Version) -> None:
        assert version.run
        version.run.waste = self.script.original.waste
        self.best, self.script.now = version, version.run

    def _moved(self, version: Version) -> bool:
        """Whether a cure that may reorder the arithmetic has changed what the script computed before it."""
        gap = numerics.gap(self.best.records, version.records)
        return not (gap.within(numerics.SAME) or gap.within(numerics.SAME, self._yardstick(TWIN, version)))

    def _differs(self, gap: numerics.Gap, version: Version, rounds: bool) -> str:
        floor, name = (numerics.ROUNDED, NUDGED) if rounds else (numerics.SAME, TWIN)
        if gap.within(floor) or gap.within(floor, noise := self._yardstick(name, version)):
            return ""
        usual = (
            "Rounding the original's weights and drawing its dropout anew gives"
            if rounds
            else "Two runs of the original differ by"
        )
        return f"It computes something else: its first steps differ by {gap}. {usual} {noise}."

    def _yardstick(self, name: str, beside: Version) -> numerics.Gap:
        if name not in self._noise:
            self.bench.say(f"Starting {name}")
            self.bench.stop(beside)
            self.bench.start(version := Version(name, nudged=name == NUDGED), timed=False)
            self._check(name, version)
        return self._noise[name]

    def _check(self, name: str, version: Version) -> None:
        self._noise[name] = gap = numerics.gap(self.original.records, version.records)
        losses = [each for each in numerics.losses(version.records[0]) if abs(each) < float("inf")]
        self.checks[name] = Check(losses=losses, loss_gap=gap.loss, weights_gap=gap.weights)

    def _try_without(self, name: str) -> None:
        """With new launches, since one may be lucky for as long as it lives."""
        self.bench.say(f"Checking that it still helps: {self.kept[name].cure.title}")
        others = {each: offer for each, offer in self.kept.items() if each != name}
        with suppress(Crashed, Ended, Hung, NotMeasured):  # then the others need it
            self.bench.stop()
            self.bench.start(version := version_of(name, list(others.values())))
            self.bench.start(whole := self.best.again())
            self.experiments[name] = self._compare(version, whole)
            if not self._helps(gain := gain_in(self.experiments[name])):
                dropped, self.kept = self.kept[name], others
                self._note(dropped, "rejected", _no_help(gain, " beside the other changes"))
                self._adopt(version)

    def _prove(self, seconds: float) -> None:
        """With new launches of both: the search has favoured those that were lucky."""
        self.bench.say("Timing the whole patch against the original")
        self.bench.stop()
        pair = [self.original.again("original"), self.best.again("patched")]
        try:
            for version in pair:
                self.bench.start(version)
            for name, version in {"original": self.original, TWIN: pair[0], "patched": pair[1]}.items():
                self._check(name, version)
            seconds = min(seconds, self.budget.left() - 0.2 * seconds)
            proof = self.bench.compare(pair, min(PROOF_BLOCK_S, seconds / 16), seconds, is_narrow, proof=True)
            why = "" if self._helps(gain := gain_in(proof)) else _no_help(gain, " when it was measured again")
        except (OutOfTime, NotMeasured):
            why = NO_TIME
        except (Crashed, Ended, Hung) as failure:
            why = f"The script failed when it was started again: {last_line(failure)}"
        if why:
            dropped, self.kept, self.best = self.kept, {}, self.original
            for offer in dropped.values():
                self._note(offer, "untried" if why == NO_TIME else "rejected", why)
        else:
            self.experiments[PROOF] = proof
            self.extra_warmup_s = max(0, *(self._warmups_s[name] for name in self.kept))


def _first_steps_s(version: Version) -> float:
    """Beyond what they take once the script has warmed up."""
    assert version.run
    steps = len(version.records[0]["losses"]) / version.run.stats.passes_per_step
    return statistics.fmean(record["first_steps_s"] for record in version.records) - steps * version.run.stats.step_s


def _no_help(gain: Estimate, when: str = "") -> str:
    unsure = "The timings vary too much to tell whether it helps" if gain.high > UNSURE_GAIN else "It did not help"
    verdict = "It gained too little" if gain.low > 1 else unsure
    return f"{verdict}{when}: {interval(gain, '×')} the speed."
