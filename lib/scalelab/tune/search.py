"""Tries cures one by one on the patched source, keeps the safe ones that help, and proves the whole patch afresh."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from scalelab.causes.chain import mean_step
from scalelab.cures import CURES, Cure
from scalelab.cures.cure import NOT_EXACT
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Edit, File, NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.errors import RunFailed
from scalelab.harness.budget import OutOfTime
from scalelab.harness.failures import Ended, Hung, last_line
from scalelab.harness.program import shown_path
from scalelab.harness.progress import say
from scalelab.results.format import Experiment
from scalelab.results.stats import Estimate, NotMeasured
from scalelab.results.words import interval
from scalelab.tune import numerics, patch
from scalelab.tune.checks import Checks
from scalelab.tune.stored import EARLIER, PROOF, TWIN, UNSURE_GAIN, Outcome, Status, gain_in
from scalelab.tune.versions import CHECKED_STEPS, Version, Versions

WORTH_A_TRY = 0.02  # of a step
STARVING_SHARE = 0.1
LEAST_GAIN = {True: 1.02, False: 1.05}  # on a GPU, and on a CPU, where two launches of one script differ more
SURE_GAIN = 1.25  # a change that gained less is tested again, beside those that came after it
BLOCK_S = 0.4
TRY_S = 14
PROOF_BLOCK_S = 1.0
PROOF_S = 36
PROOF_SHARE = 0.3
ENOUGH_ROUNDS = 5
NARROW = 1.03
NO_TIME = "The budget ran out."


class Offer(NamedTuple):
    cure: Cure
    changes: list[Change]

    @property
    def edits(self) -> list[Edit]:
        return [each for each in self.changes if isinstance(each, Edit)]

    @property
    def arguments(self) -> list[str]:
        return [each for each in self.changes if isinstance(each, str)]


def texts_of(offers: Iterable[Offer]) -> dict[File, bytes]:
    return edits.applied([edit for offer in offers for edit in offer.edits])


def version_of(name: str, offers: Collection[Offer]) -> Version:
    arguments = dict.fromkeys(each for offer in offers for each in offer.arguments)
    return Version(name, {str(file.path): text for file, text in texts_of(offers).items()}, list(arguments))


def is_narrow(gain: Estimate, rounds: int) -> bool:
    return rounds >= ENOUGH_ROUNDS and gain.high < NARROW * gain.value


class Search:
    def __init__(self, versions: Versions, script: Script, original: Version) -> None:
        self.versions = versions
        self.budget = versions.budget
        self.script = script
        self.original = self.best = original
        self.kept: dict[str, Offer] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.experiments: dict[str, Experiment] = {}
        self.checks = Checks(versions, original)
        self.extra_warmup_s = 0.0
        self._warmups_s: dict[str, float] = {}
        self._seen: set[str] = set()
        self._doubted: set[str] = set()

    def run(self) -> None:
        whole_s = self.budget.seconds
        step_s = self.script.original.step_s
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
        worthy = [cure for cure in guesses if guesses[cure] >= WORTH_A_TRY * self.script.now.step_s]
        starves = self.script.now.load_share > STARVING_SHARE  # then faster computing would only wait longer
        for cure in sorted(worthy, key=lambda cure: (not (starves and "input-bound" in cure.settles), -guesses[cure])):
            try:
                if self.script.exact and cure.numerics == "rounding":
                    raise NoEdit(NOT_EXACT)
                offer = Offer(cure, cure.edits(self.script))
                alone = version_of("", [offer])
                texts_of((self.kept | {cure.id: offer}).values())
            except Exception as error:  # source that no cure foresaw must not cost the user the other cures
                unforeseen = f"scalelab failed to write this edit ({type(error).__name__})."
                self._note(Offer(cure, []), "rejected", str(error) if isinstance(error, NoEdit) else unforeseen)
                continue
            key = f"{cure.id} {alone.sources} {alone.arguments}"
            if (alone.sources or alone.arguments) and key not in self._seen:
                self._seen.add(key)
                yield offer

    def _note(self, offer: Offer, status: Status, why: str = "", rounds: bool = False) -> None:
        cure = offer.cure
        written = offer.edits
        if status == "kept" or cure.id not in self.kept:
            self.outcomes[cure.id] = Outcome(
                id=cure.id,
                title=cure.title,
                status=status,
                why=why,
                lines=patch.new_lines(texts_of([offer])) if status == "advice" else [],
                place=(shown_path(written[0].file.path), written[0].line) if written else None,
                arguments=offer.arguments,
                numerics="rounding" if rounds else "exact",
                settles=list(cure.settles),
                caution=" ".join(filter(None, (each.caution for each in written))),
            )

    def _no_help(self, measured: Experiment, when: str = "") -> str:
        """Why its second version is not worth having, or nothing."""
        gain = gain_in(measured)
        if gain.low > 1 and gain.value > LEAST_GAIN[self.script.on_gpu]:
            return ""
        unsure = "The timings vary too much to tell whether it helps" if gain.high > UNSURE_GAIN else "It did not help"
        return f"{'It gained too little' if gain.low > 1 else unsure}{when}: {interval(gain, '×')} the speed."

    def _compare(self, without: Version, with_it: Version) -> Experiment:
        least = LEAST_GAIN[self.script.on_gpu]

        def settled(gain: Estimate, rounds: int) -> bool:
            return gain.high < least or (rounds >= ENOUGH_ROUNDS and gain.low > least) or is_narrow(gain, rounds)

        without.name = "without it"
        with_it.name = "with it"
        measured = self.versions.compare([without, with_it], BLOCK_S, min(TRY_S, self.budget.left() / 4), settled)
        for version, point in zip((without, with_it), measured.points, strict=True):
            version.steps_s.append(mean_step(point).value)
        return measured

    def _try(self, offer: Offer) -> None:
        cure = offer.cure
        say(f"Trying: {cure.title}")
        offers = self.kept | {cure.id: offer}
        version = version_of(cure.id, offers.values())
        to_check = cure.to_check(self.script)
        measured = None
        try:
            self.versions.start(version)
            measured = self._compare(self.best, version)
            gain = gain_in(measured)
            why = self._no_help(measured)
            if numerics.WORST in numerics.gap(self.original.records, version.records):
                why = "With it, the loss or the weights became NaN or infinite."
            differs, rounds = ("", False) if why else self._judge(cure, version)
            if not to_check:
                why = why or differs
            elif differs:
                to_check += " As it was timed, it did change what is trained."
        except (RunFailed, NotMeasured) as failure:
            kind = "hung" if isinstance(failure, Hung) else "ended" if isinstance(failure, Ended) else "crashed"
            who = "A run to check its results" if measured else "With it, the script"
            why = f"{who} {kind}: {last_line(failure)}"
        if measured and not ((why or to_check) and cure.id in self.kept):
            self.experiments[cure.id] = measured
        if why:
            self._note(offer, "rejected", why)
        elif to_check:
            self._note(offer, "advice", to_check, rounds)
        else:
            if gain.value < SURE_GAIN or cure.id in self.kept:
                self._doubted.add(cure.id)
            self._note(offer, "kept", rounds=rounds)
            self._warmups_s[cure.id] = _extra_warmup_s(version, self.original)
            self.kept = offers
            self._adopt(version)
        self.versions.stop(self.best)

    def _judge(self, cure: Cure, version: Version) -> tuple[str, bool]:
        """How it computes something else, if it does, and whether it rounds."""
        if cure.numerics == "exact" or self.script.exact:
            return self.checks.not_exact(version, self.best), False
        if cure.numerics == "measured" and not self.checks.not_exact(version, self.best, runs=1):
            return "", False
        return self.checks.not_rounding(version), True

    def _adopt(self, version: Version) -> None:
        version.training.waste = self.script.original.waste
        self.best = version
        self.script.now = version.training

    def _try_without(self, name: str) -> None:
        """With new launches, since one may be lucky for as long as it lives."""
        say(f"Checking that it still helps: {self.kept[name].cure.title}")
        others = {each: offer for each, offer in self.kept.items() if each != name}
        pair = [version_of(name, others.values()), self.best.again()]
        with suppress(RunFailed, NotMeasured):  # then the others need it
            self._start_afresh(pair)
            self.experiments[name] = self._compare(*pair)
            why = self._no_help(self.experiments[name], " beside the other changes")
            if why:
                self._note(self.kept.pop(name), "rejected", why)
                self._adopt(pair[0])

    def _start_afresh(self, versions: list[Version]) -> None:
        self.versions.stop()
        for version in versions:
            self.versions.start(version)

    def _prove(self, seconds: float) -> None:
        """With new launches of both: the search has favoured those that were lucky."""
        say("Timing the whole patch against the original")
        pair = [self.original.again("original"), self.best.again("patched")]
        try:
            self._start_afresh(pair)
            for name, version in {"original": self.original, TWIN: pair[0], "patched": pair[1]}.items():
                self.checks.keep(name, version)
            seconds = min(seconds, self.budget.left() - 0.2 * seconds)
            proof = self.versions.compare(pair, min(PROOF_BLOCK_S, seconds / 16), seconds, is_narrow, proof=True)
            why = self._no_help(proof, " when it was measured again")
        except (OutOfTime, NotMeasured):
            why = NO_TIME
        except RunFailed as failure:
            why = f"The script failed when it was started again: {last_line(failure)}"
        if why:
            self.best = self.original
            for name in list(self.kept):
                self._note(self.kept.pop(name), "untried" if why == NO_TIME else "rejected", why)
        else:
            proof.facts |= {name: fmean(each.steps_s) for name, each in zip(EARLIER, pair, strict=True)}
            self.experiments[PROOF] = proof
            self.extra_warmup_s = max(0, *(self._warmups_s[name] for name in self.kept))


def _extra_warmup_s(version: Version, original: Version) -> float:
    """In the first steps, beyond what they take once warm. An evaluation before them may have compiled too."""
    after = version.records[0]
    before = original.records[0]
    saved_s = (CHECKED_STEPS - 1) * (original.training.step_s - version.training.step_s)
    return max(after.warmup_s - before.warmup_s + saved_s, after.compiling_s - before.compiling_s)
