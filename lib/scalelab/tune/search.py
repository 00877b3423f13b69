"""Tries cures one by one on the patched source, keeps the safe ones that help, and proves the whole patch afresh."""

from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from scalelab.causes.breakdown import mean_step
from scalelab.diagnose.failures import Ended, Hung, last_line
from scalelab.diagnose.launch import OutOfTime
from scalelab.diagnose.tracing import shown_path
from scalelab.errors import RunFailed
from scalelab.results.format import Experiment
from scalelab.results.stats import Estimate, NotMeasured
from scalelab.results.words import interval
from scalelab.tune import edits, numerics, patch
from scalelab.tune.checks import Checks
from scalelab.tune.cures import CURES, Cure
from scalelab.tune.cures.cure import NOT_EXACT
from scalelab.tune.edits import Edit, NoEdit
from scalelab.tune.script import Change, Script
from scalelab.tune.stored import EARLIER, PROOF, TWIN, UNSURE_GAIN, Outcome, Status, gain_in
from scalelab.tune.versions import CHECKED_STEPS, Bench, Version

WORTH_A_TRY, STARVING_SHARE = 0.02, 0.1  # of a step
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
    def __init__(self, bench: Bench, script: Script, original: Version) -> None:
        self.bench, self.budget, self.script = bench, bench.budget, script
        self.original = self.best = original
        self.kept: dict[str, Offer] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.experiments: dict[str, Experiment] = {}
        self.checks = Checks(bench, original)
        self.extra_warmup_s = 0.0
        self._warmups_s: dict[str, float] = {}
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
        guesses, stats = {}, self.script.now.stats
        for cure in CURES:
            with suppress(NoEdit):
                guesses[cure] = cure.saves_s(self.script)
        worthy = [cure for cure in guesses if guesses[cure] >= WORTH_A_TRY * stats.step_s]
        starves = stats.load_share > STARVING_SHARE  # then faster computing would only wait longer
        for cure in sorted(worthy, key=lambda cure: (not (starves and "input-bound" in cure.settles), -guesses[cure])):
            try:
                if self.script.exact and cure.rounds == "yes":
                    raise NoEdit(NOT_EXACT)
                alone = version_of("", [offer := Offer(cure, cure.edits(self.script))])
                version_of("", list((self.kept | {cure.id: offer}).values()))
            except Exception as error:  # source that no cure foresaw must not cost the user the other cures
                why = (
                    str(error)
                    if isinstance(error, NoEdit)
                    else f"scalelab failed to write this edit ({type(error).__name__})."
                )
                self._note(Offer(cure, []), "rejected", why)
                continue
            key = f"{cure.id} {alone.sources} {alone.arguments}"
            if (alone.sources or alone.arguments) and key not in self._seen:
                self._seen.add(key)
                yield offer

    def _note(self, offer: Offer, status: Status, why: str = "", rounds: bool = False) -> None:
        cure, written = offer.cure, [each for each in offer.changes if isinstance(each, Edit)]
        if status == "kept" or cure.id not in self.kept:
            self.outcomes[cure.id] = Outcome(
                id=cure.id,
                title=cure.title,
                status=status,
                why=why,
                lines=patch.new_lines(edits.applied(written)) if status == "advice" else [],
                place=(shown_path(str(written[0].file.path)), written[0].line) if written else None,
                arguments=[each for each in offer.changes if isinstance(each, str)],
                numerics="rounding" if rounds else "exact",
                settles=list(cure.settles),
                caution=" ".join(filter(None, (each.caution for each in written))),
            )

    def _helps(self, gain: Estimate) -> bool:
        return gain.low > 1 and gain.value > LEAST_GAIN[self.script.on_gpu]

    def _compare(self, without: Version, with_it: Version) -> Experiment:
        least = LEAST_GAIN[self.script.on_gpu]

        def settled(gain: Estimate, rounds: int) -> bool:
            return gain.high < least or (rounds >= ENOUGH_ROUNDS and gain.low > least) or is_narrow(gain, rounds)

        without.name, with_it.name = "without it", "with it"
        measured = self.bench.compare([without, with_it], BLOCK_S, min(TRY_S, self.budget.left() / 4), settled)
        for version, point in zip((without, with_it), measured.points, strict=True):
            version.steps_s.append(mean_step(point).value)
        return measured

    def _try(self, offer: Offer) -> None:
        cure = offer.cure
        self.bench.say(f"Trying: {cure.title}")
        offers = self.kept | {cure.id: offer}
        version = version_of(cure.id, list(offers.values()))
        to_check = cure.to_check(self.script)
        measured = None
        try:
            self.bench.start(version)
            measured = self._compare(self.best, version)
            gain = gain_in(measured)
            why = self._no_use(version, gain)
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
            self._warmups_s[cure.id], self.kept = _extra_warmup_s(version, self.original), offers
            self._adopt(version)
        self.bench.stop(self.best)

    def _no_use(self, version: Version, gain: Estimate) -> str:
        if numerics.WORST in numerics.gap(self.original.records, version.records):
            return "With it, the loss or the weights became NaN or infinite."
        return "" if self._helps(gain) else _no_help(gain)

    def _judge(self, cure: Cure, version: Version) -> tuple[str, bool]:
        """How it computes something else, if it does, and whether it rounds."""
        if cure.rounds == "no" or self.script.exact:
            return self.checks.not_exact(version, self.best), False
        if cure.rounds == "may" and not self.checks.not_exact(version, self.best, runs=1):
            return "", False
        return self.checks.not_rounding(version), True

    def _adopt(self, version: Version) -> None:
        assert version.run
        version.run.waste = self.script.original.waste
        self.best, self.script.now = version, version.run

    def _try_without(self, name: str) -> None:
        """With new launches, since one may be lucky for as long as it lives."""
        self.bench.say(f"Checking that it still helps: {self.kept[name].cure.title}")
        others = {each: offer for each, offer in self.kept.items() if each != name}
        with suppress(RunFailed, NotMeasured):  # then the others need it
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
                self.checks.keep(name, version)
            seconds = min(seconds, self.budget.left() - 0.2 * seconds)
            proof = self.bench.compare(pair, min(PROOF_BLOCK_S, seconds / 16), seconds, is_narrow, proof=True)
            why = "" if self._helps(gain := gain_in(proof)) else _no_help(gain, " when it was measured again")
        except (OutOfTime, NotMeasured):
            why = NO_TIME
        except RunFailed as failure:
            why = f"The script failed when it was started again: {last_line(failure)}"
        if why:
            dropped, self.kept, self.best = self.kept, {}, self.original
            for offer in dropped.values():
                self._note(offer, "untried" if why == NO_TIME else "rejected", why)
        else:
            proof.facts |= {name: fmean(each.steps_s) for name, each in zip(EARLIER, pair, strict=True)}
            self.experiments[PROOF] = proof
            self.extra_warmup_s = max(0, *(self._warmups_s[name] for name in self.kept))


def _extra_warmup_s(version: Version, original: Version) -> float:
    """In the first steps, beyond what they take once warm. An evaluation before them may have compiled too."""

    def spent_s(each: Version) -> tuple[float, float]:
        assert each.run
        usual_s = (CHECKED_STEPS - 1) * each.run.stats.step_s
        record = each.records[0]
        return record["first_steps_s"] - record["epoch_end_s"] - usual_s, record["compiling_s"]

    return max(after - before for after, before in zip(spent_s(version), spent_s(original), strict=True))


def _no_help(gain: Estimate, when: str = "") -> str:
    unsure = "The timings vary too much to tell whether it helps" if gain.high > UNSURE_GAIN else "It did not help"
    verdict = "It gained too little" if gain.low > 1 else unsure
    return f"{verdict}{when}: {interval(gain, '×')} the speed."
