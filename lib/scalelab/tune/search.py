"""Tries cures one by one on the patched source, keeps the safe ones that help, and proves the whole patch afresh."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import fmean
from typing import get_args

from scalelab.causes.chain import mean_step
from scalelab.cures import CURES, Cure
from scalelab.cures.cure import NOT_EXACT, Numerics
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Script
from scalelab.errors import RunFailed
from scalelab.harness.budget import OutOfTime
from scalelab.harness.failures import Ended, Hung, RanOut, last_line
from scalelab.harness.progress import say
from scalelab.results.format import Experiment, Point
from scalelab.results.stats import Estimate, NotMeasured
from scalelab.results.words import interval
from scalelab.tune import curves, headroom, ideas, numerics
from scalelab.tune.checks import Checks
from scalelab.tune.offers import Offer, changes_of, outcome_of, texts_of, version_of
from scalelab.tune.stored import EARLIER, INTERIM, PROOF, TOGETHER, UNSURE_GAIN, Outcome, Status, gain_in
from scalelab.tune.versions import CHECKED_STEPS, FEWEST_ROUNDS, Version, Versions

WORTH_A_TRY = 0.02  # of a step
PROMISING = 0.15  # likewise. Such a cure may take the time that was kept for the proof
STARVING_SHARE = 0.1
LEAST_GAIN = {True: 1.02, False: 1.05}  # on a GPU, and on a CPU, where two launches of one script differ more
SURE_GAIN = 1.25  # a change that gained less is tested again, beside those that came after it
BLOCK_S = 0.4
TRY_S = 10
PROOF_BLOCK_S = 1.0
PROOF_S = 30
PROOF_SHARE = 0.1  # of the budget, if that is less
COMPILING_S = 40  # a guess, which puts it behind cheaper cures
ENOUGH_ROUNDS = 5
NARROW = 1.03
NO_TIME = "The budget ran out."


def is_narrow(gain: Estimate, rounds: int) -> bool:
    return rounds >= ENOUGH_ROUNDS and gain.high < NARROW * gain.value


class Search:
    def __init__(self, versions: Versions, script: Script, write: Callable[["Search"], object]) -> None:
        """`write` is called whenever what is proven has changed."""
        self.versions = versions
        self.budget = versions.budget
        self.script = script
        self.write = write
        self.original = self.best = versions.original
        self.kept: dict[str, Offer] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.experiments: dict[str, Experiment] = {}
        self.curves: dict[str, list[float]] = {}
        self.checks = Checks(versions)
        self._original_point: Point | None = None
        self._warmups_s: dict[str, float] = {}
        self._seen: set[str] = set()
        self._awaits_proof = True

    @property
    def extra_warmup_s(self) -> float:
        return max([0, *(self._warmups_s[name] for name in self.kept)])

    def run(self) -> None:
        self._try_together()
        for offer in iter(lambda: next(self._offers(), None), None):
            if offer.cure.compiles(self.script):
                self._try_ideas()
            self._try_in_time(offer)
        self._try_ideas()
        for gain, name in sorted((gain_in(self.experiments[name]).value, name) for name in self.kept):
            if gain < SURE_GAIN and len(self.kept) > 1:
                self._if_time(self.versions.start_s + self._try_s(), self._try_without, name)
        if self._rounding():
            self._if_time(self._try_s(), self._compare_curves)
        if self.kept and self.budget.left() > self._try_s():
            self._prove()
        self.write(self)
        self._awaits_proof = False
        if self.best.records:
            self._try_ideas()  # those that the proof had no time to spare for

    def _rounding(self) -> list[str]:
        """The changes that have been kept, and round."""
        return [name for name in self.kept if self.outcomes[name].numerics == "rounding"]

    def _timing_s(self) -> float:
        """The least that a comparison takes."""
        return 2 * FEWEST_ROUNDS * (BLOCK_S + self.script.now.step_s)

    def _try_s(self) -> float:
        return self.versions.start_s + self._timing_s()

    def _proof_s(self) -> float:
        timing_s = max(min(PROOF_S, PROOF_SHARE * self.budget.seconds), 3 * FEWEST_ROUNDS * self.script.original.step_s)
        return (1.5 * self.versions.start_s + self.extra_warmup_s / 2 + timing_s) * bool(
            self.kept and self._awaits_proof
        )

    def _if_time(self, needed_s: float, work: Callable[..., None], *given: object) -> None:
        spare_s = self.budget.left() - self._proof_s()
        if spare_s > needed_s:
            with suppress(OutOfTime), self.budget.within(spare_s):
                work(*given)
            self.write(self)

    def _guesses(self) -> dict[Cure, float]:
        """The share of a step that each cure may save, for those that are worth a try."""
        guesses = {}
        for cure in CURES:
            with suppress(NoEdit):
                guesses[cure] = cure.saves_s(self.script) / self.script.now.step_s
        return {cure: share for cure, share in guesses.items() if share >= WORTH_A_TRY}

    def _offers(self) -> Iterator[Offer]:
        """The most gain for its time first. A cure comes up again if its edit has changed, as with yet more workers."""
        guesses = self._guesses()
        starves = self.script.now.load_share > STARVING_SHARE  # then faster computing would only wait longer

        def turn(cure: Cure) -> tuple[bool, float]:
            cost_s = self._try_s() + COMPILING_S * cure.compiles(self.script)
            return not (starves and "input-bound" in cure.settles), cost_s / guesses[cure]

        for cure in sorted(guesses, key=turn):
            try:
                if self.script.exact and cure.numerics == "rounding":
                    raise NoEdit(NOT_EXACT)
                offer = Offer(cure, cure.edits(self.script))
                texts_of((self.kept | {cure.id: offer}).values())
            except Exception as error:  # source that no cure foresaw must not cost the user the other cures
                unforeseen = f"scalelab failed to write this edit ({type(error).__name__})."
                self._note(Offer(cure, []), "rejected", str(error) if isinstance(error, NoEdit) else unforeseen)
                continue
            key = offer.key
            if key and key not in self._seen:
                yield offer

    def _try_together(self) -> None:
        """Where the budget has no start-up for each of the promising cures, those that are shown safe share one."""
        guesses = self._guesses()
        promising = [each for each in self._offers() if guesses[each.cure] >= PROMISING and not each.cure.records]
        safe = [each for each in promising if each.cure.numerics != "rounding" and not each.cure.to_check(self.script)]
        if len(safe) > 1 and self.budget.left() < (len(safe) + 2) * self._try_s():
            with suppress(OutOfTime):
                self._try(safe)
            self.versions.stop(self.best)
            self._seen |= {each.key for each in self.kept.values()}
            if not self.kept:  # one of them may yet help alone
                self.outcomes = {name: each for name, each in self.outcomes.items() if name not in self.experiments}
                self.experiments.clear()
                self.script.regrouped.clear()
            self.write(self)

    def _try_in_time(self, offer: Offer) -> None:
        """A cure gets half of what is left, or what a few start-ups take."""
        cure = offer.cure
        self._seen.add(offer.key)
        is_promising = self._guesses().get(cure, 0) >= PROMISING and self.budget.left() > 2 * self._try_s()
        spare_s = self.budget.left() - self._proof_s() * (not is_promising)
        if spare_s < self._try_s() * (1.2 if self.kept else 0.7) + COMPILING_S / 2 * cure.compiles(self.script):
            self._note(offer, "untried", NO_TIME)
            return
        spare_s = min(spare_s, max(spare_s / 2, 4 * self._try_s()))
        try:
            with self.budget.within(spare_s):
                self._try([offer])
        except OutOfTime:
            self._note(offer, "untried", f"It was given up after {spare_s:.0f} s, its share of the budget.")
        self.versions.stop(self.best)
        self.write(self)

    def _note(self, offer: Offer, status: Status, why: str = "", rounds: bool = False) -> None:
        if status == "kept" or offer.cure.id not in self.kept:
            self.outcomes[offer.cure.id] = outcome_of(offer, status, why, rounds)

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
            is_gain = gain.low > (least if rounds >= ENOUGH_ROUNDS else SURE_GAIN + least - 1)
            return gain.high < least or is_gain or is_narrow(gain, rounds)

        without.name = "without it"
        with_it.name = "with it"
        measured = self.versions.compare([without, with_it], BLOCK_S, min(TRY_S, self.budget.left() / 2), settled)
        for version, point in zip((without, with_it), measured.points, strict=True):
            version.steps_s.append(mean_step(point).value)
        if without is self.original:
            self._original_point = measured.points[0]
        return measured

    def _try(self, new: list[Offer]) -> None:
        cures = [offer.cure for offer in new]
        say(f"Trying: {'; '.join(cure.title for cure in cures)}")
        offers = self.kept | {offer.cure.id: offer for offer in new}
        version = version_of(cures[0].id, offers.values())
        loosest = max(cures, key=lambda cure: get_args(Numerics).index(cure.numerics))
        to_check = cures[0].to_check(self.script)
        for passes in changes_of(new, int):
            self.script.regrouped.append(passes)
            self.script.lacked_memory = False
        measured = None
        rounds = False
        try:
            self.versions.start(version, beside=self.checks.foreseen(loosest, version), rival=self.best)
            measured = self._compare(self.best, version)
            measured.facts[TOGETHER] = len(new) > 1
            why = self._no_help(measured)
            if numerics.WORST in numerics.gap(self.original.records, version.records):
                why = "With it, the loss or the weights became NaN or infinite."
            if not why and any(cure.takes_memory for cure in cures):
                why, unsure = headroom.check(self.versions, self.script, version)
                to_check = " Also: ".join(filter(None, [to_check, unsure]))
            differs, rounds = ("", False) if why else self.checks.judge(loosest, version, self.best, self.script.exact)
            if not to_check:
                why = why or differs
            elif differs:
                to_check += " As it was timed, it did change what is trained."
        except (RunFailed, NotMeasured) as failure:
            self.script.lacked_memory |= isinstance(failure, RanOut)
            kinds: dict[type, str] = {Hung: "hung", Ended: "ended", RanOut: "ran out of memory"}
            who = "A run to check it" if measured else "With it, the script"
            why = f"{who} {kinds.get(type(failure), 'crashed')}: {last_line(failure)}"
        status: Status = "rejected" if why else "advice" if to_check else "kept"
        for offer in new:
            name = offer.cure.id
            if measured and (status == "kept" or name not in self.kept):
                self.experiments[name] = _on_top(self.experiments[name], measured) if name in self.kept else measured
            self._note(offer, status, why or to_check, rounds and not why)
        if measured and status == "kept":
            self._warmups_s |= {cure.id: _extra_warmup_s(version, self.original) for cure in cures}
            self.kept = offers
            self._adopt(version, measured, 1)

    def _try_ideas(self) -> None:
        for idea in ideas.offered(self.script):
            if idea.outcome.id not in self._seen:
                is_alive = self.best.training.launch.is_alive
                self._if_time(self._timing_s() if is_alive else self._try_s(), self._try_idea, idea)

    def _try_idea(self, idea: ideas.Idea) -> None:
        say(f"Trying: {idea.outcome.title}")
        self._seen.add(idea.outcome.id)
        with suppress(RunFailed, NotMeasured):
            change = self.versions.revived(self.best, idea.change)
            if change:
                measured = self._compare(self.best, self.best.with_loader(change))
                measured.facts["batch_times"] = idea.batch_times
                why = self._no_help(measured)
                self.experiments[idea.outcome.id] = measured
                update = {"status": "rejected", "why": why} if why else {}
                self.outcomes[idea.outcome.id] = idea.outcome.model_copy(update=update)

    def _adopt(self, version: Version, measured: Experiment, at: int) -> None:
        """Until the proof has run, the claim rests on the search's own timings."""
        version.training.waste = self.script.original.waste
        self.best = version
        self.script.now = version.training
        self.script.kept = set(self.kept)
        points = {"original": self._original_point, "patched": measured.points[at]}
        renamed = [point.model_copy(update={"name": name}) for name, point in points.items() if point]
        self.experiments[PROOF] = measured.model_copy(
            update={"points": renamed, "facts": measured.facts | {INTERIM: 1}}
        )

    def _try_without(self, name: str) -> None:
        """With new launches, since one may be lucky for as long as it lives."""
        say(f"Checking that it still helps: {self.kept[name].cure.title}")
        others = {each: offer for each, offer in self.kept.items() if each != name}
        pair = [version_of(name, others.values()), self.best.again()]
        with suppress(RunFailed, NotMeasured):  # then the others need it
            self.versions.stop()
            self.versions.start(*pair)
            self.experiments[name] = self._compare(*pair)
            why = self._no_help(self.experiments[name], " beside the other changes")
            if why:
                self._note(self.kept.pop(name), "rejected", why)
                self._adopt(pair[0], self.experiments[name], 0)

    def _compare_curves(self) -> None:
        self.curves = curves.run(self.versions, self.original, self.best)
        why = curves.doubt(self.curves)
        if why:
            for name in self._rounding():
                self._note(self.kept.pop(name), "advice", why, rounds=True)
            self.best = version_of("patched", self.kept.values())
            del self.experiments[PROOF]

    def _prove(self) -> None:
        """With new launches of both: the search has favoured those that were lucky."""
        say("Timing the whole patch against the original")
        pair = [self.original.again("original"), self.best.again("patched")]
        pair[0].calm = pair[1].calm
        try:
            self.versions.stop()
            self.versions.start(*pair)
            self.checks.keep_proof(*pair)
            seconds = min(PROOF_S, 0.7 * self.budget.left())
            proof = self.versions.compare(pair, min(PROOF_BLOCK_S, seconds / 16), seconds, is_narrow, proof=True)
            why = self._no_help(proof, " when it was measured again")
        except (OutOfTime, NotMeasured):
            return
        except RunFailed as failure:
            why = f"The script failed when it was started again: {last_line(failure)}"
        if why:
            self.best = self.original
            self.experiments.pop(PROOF, None)
            for name in list(self.kept):
                self._note(self.kept.pop(name), "rejected", why)
        else:
            proof.facts |= {name: fmean(each.steps_s) for name, each in zip(EARLIER, pair, strict=True) if each.steps_s}
            self.experiments[PROOF] = proof
            self.best = pair[1]


def _on_top(earlier: Experiment, later: Experiment) -> Experiment:
    """A cure that was tried again was timed against its earlier self, and its gain is over going without."""
    return earlier.model_copy(update={"points": [earlier.points[0], later.points[1]]})


def _extra_warmup_s(version: Version, original: Version) -> float:
    """In the first steps, beyond what they take once warm. An evaluation before them may have compiled too."""
    after = version.records[0]
    before = original.records[0]
    saved_s = (CHECKED_STEPS - 1) * (original.training.step_s - version.training.step_s)
    return max(after.warmup_s - before.warmup_s + saved_s, after.compiling_s - before.compiling_s)
