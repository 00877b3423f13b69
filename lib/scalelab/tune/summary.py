"""What a stored tuning comes to: its figures, its advice, and its answer in words."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import get_args

from scalelab.answers.times import duration
from scalelab.causes.chain import mean_step
from scalelab.cures.loading import CHEAPER
from scalelab.cures.remedy import TUNE_TRIES
from scalelab.diagnose.diagnosis import Diagnosis
from scalelab.results.findings import Finding, Where, other_load
from scalelab.results.format import Point
from scalelab.results.points import speedup, step_times
from scalelab.results.stats import Estimate, ratio
from scalelab.results.words import number, plural, rounded, sentence, versus
from scalelab.tune import curves
from scalelab.tune.stored import EARLIER, INTERIM, PROOF, TOGETHER, UNSURE_GAIN, Outcome, Status, Tuned, gain_in

LONG_WARMUP_S = 1
STEADY = 0.04
UNSTEADY = 0.1
NOT_ADVICE = ("baseline-alone", "budget-too-small", "busy-machine", "drift", "parts-disagree", "batch-unknown")
CHECK_FIRST = "That could not be shown safe for the whole run, so make the check that comes with it first."
NO_PROOF = "Its first steps do not prove that it converges as well: compare a whole run before you rely on it."


def _faster(gain: Estimate) -> str:
    return "{}× faster ({} to {})".format(*rounded(gain, "×"))


def doubt(advice: Outcome) -> str:
    return "it changes what is trained" if advice.changes_training else "not shown safe for the whole run"


class Summary:
    def __init__(self, result: Tuned) -> None:
        self.result = result
        self.proof = result.experiments.get(PROOF)
        self.diagnosis = Diagnosis(result.diagnosis) if result.diagnosis else None
        self.kept, self.advised, self.rejected, self.untried = (
            [each for each in result.outcomes if each.status == status] for status in get_args(Status)
        )
        self.advised.sort(key=lambda each: -self.gain_of(each).value)
        self.arguments = [word for each in self.kept for word in each.arguments]
        self.rounds = any(each.numerics == "rounding" for each in self.kept)
        self.has_edits = any(each.place for each in self.kept)  # a page's patch is empty if it changes a hidden string
        points = self.proof.points if self.proof else []
        self.ideas = [] if self.diagnosis else points[1:]
        best = max(points[1:], key=lambda point: self.gain(point).value, default=None)
        self.speedup = self.gain(best) if best else None
        self.step_s_after = mean_step(best).value if best else None
        self.step_s = self.diagnosis.breakdown.step_s if self.diagnosis and not best else mean_step(points[0]).value
        self.steps_s_after = self._unsteady()
        if self.speedup and self.steps_s_after:
            self.step_s_after = fmean(self.steps_s_after)
            low, high = (self.step_s / s for s in self.steps_s_after)
            ends = min(low, self.speedup.low), max(high, self.speedup.high)
            self.speedup = Estimate(self.step_s / self.step_s_after, *ends)
        self.repaid_after = self.speedup and math.ceil(
            result.extra_warmup_s / (self.step_s * abs(1 - 1 / self.speedup.value) or 1)
        )
        self.findings = [*self._busy(), *self._advice()]

    def _unsteady(self) -> list[float]:
        """The patched script's slower and faster step, if only it has changed its pace since the search.

        A step that waits for the host drifts with the host's speed, and one that waits for the GPU does not.
        Interleaving cannot cancel that.
        """
        before_s, after_s = (self.proof.facts.get(name) if self.proof else None for name in EARLIER)
        if not (before_s and after_s and self.step_s_after) or abs(before_s / self.step_s - 1) > STEADY:
            return []
        slower_s, faster_s = sorted([after_s, self.step_s_after], reverse=True)
        return [slower_s, faster_s] if slower_s > (1 + UNSTEADY) * faster_s else []

    def gain(self, point: Point) -> Estimate:
        """A cure keeps the batch, and an idea of the user's may not."""
        measured = self.result.experiments[PROOF]
        if self.diagnosis or not measured.facts["batch_known"]:
            return ratio(step_times(measured.points[0]), step_times(point))
        return speedup(point, measured.points[0])

    def gain_of(self, cure: Outcome) -> Estimate:
        return gain_in(self.result.experiments[cure.id])

    def with_whom(self, cure: Outcome) -> str:
        """What follows its gain."""
        return " together" if self.result.experiments[cure.id].facts.get(TOGETHER) else ""

    def as_advice(self, cure: Outcome) -> Finding:
        message = f"{cure.title}: {_faster(self.gain_of(cure))}, but {doubt(cure)}."
        edit = "; ".join(f"`{line}`" for line in cure.lines + cure.arguments)
        remedy = f"{cure.why} The change: {edit}" if edit else cure.why
        step_s = mean_step(self.result.experiments[cure.id].points[1]).value
        return Finding(cure.id, "warning", message, remedy, step_s, where=cure.place and Where(*cure.place))

    def batch_differs(self, point: Point) -> bool:
        measured = self.result.experiments[PROOF]
        return bool(measured.facts["batch_known"]) and point.global_batch != measured.points[0].global_batch

    def _busy(self) -> Iterator[Finding]:
        measured = [self.proof] if self.proof else self.result.experiments.values()
        load = next(filter(None, (other_load(each, self.result.machine) for each in measured)), "")
        if load:
            message = f"Other programs used {load} while this was timed, so distrust the figures."
            yield Finding("busy-machine", "problem", message, "Stop the other programs and tune again.")

    def _advice(self) -> Iterator[Finding]:
        """The diagnosis's findings, but for what a cure answers, and remedies that were tried and did not help."""
        cured = {name for each in self.kept + self.advised for name in each.settles}
        tried = {name for each in self.rejected if each.id in self.result.experiments for name in each.settles}
        for finding in self.diagnosis.findings if self.diagnosis else []:
            if finding.id in (*cured, *NOT_ADVICE) or (finding.severity == "info" and finding.id != "evaluation"):
                continue
            if finding.id in tried:
                finding = replace(finding, remedy=CHEAPER * finding.id.startswith("input"), step_s_after=None)
            if finding.remedy:
                yield replace(
                    finding,
                    remedy=finding.remedy.removesuffix(TUNE_TRIES),
                    message="Before the patch: " * bool(self.kept) + finding.message,
                )

    def answer(self) -> str:
        said = self._on_ideas() if self.ideas else self._on_patch() if self.kept else self._on_nothing()
        return " ".join([*said, *(finding.message for finding in self._busy())])

    def _on_advice(self) -> str:
        best, *others = self.advised
        more = f" {plural(len(others), 'other')} helped too." if others else ""
        caveat = "That changes what is trained, so it is yours to decide." if best.changes_training else CHECK_FIRST
        return f"“{best.title}” made training {_faster(self.gain_of(best))}. {caveat}{more}"

    def _on_nothing(self) -> Iterator[str]:
        gains = list(map(gain_in, self.result.experiments.values()))
        if self.advised:
            yield f"There is no patch, but advice with a gain: {self._on_advice()}"
        elif self.untried:
            yield f"There is no patch, but the budget left out {plural(len(self.untried), 'cure')}. Raise it."
        elif any(self._busy()) or any(gain.low < 1 and gain.high > UNSURE_GAIN for gain in gains):
            yield "There is no patch: no cure clearly helped, but the timings vary too much to rule that out."
        elif gains:
            yield f"There is no patch: scalelab found nothing to gain, with {plural(len(gains), 'cure')} timed."
        else:
            yield "There is no patch: scalelab found nothing to gain, since none of its cures suits this script."
        yield f"A step takes {duration(self.step_s)}."

    def _on_patch(self) -> Iterator[str]:
        assert self.speedup and self.step_s_after
        both = "The patch and the new command make" if self.has_edits else "The new command makes"
        yield f"{both if self.arguments else 'The patch makes'} training {_faster(self.speedup)}."
        yield f"A step takes {duration(self.step_s_after)}, and took {duration(self.step_s)}."
        if self.proof and self.proof.facts.get(INTERIM):
            yield "Those timings are the search's own: there was no time to confirm them with new launches."
        if self.steps_s_after:
            slower, faster = map(duration, self.steps_s_after)
            yield f"That is the mean of two launches of the patched script, which took {faster} and {slower}."
        if self.result.extra_warmup_s > LONG_WARMUP_S:
            compiles = any(each.id == "torch-compile" for each in self.kept)
            what = "Compiling and warming up take" if compiles else "Warming up takes"
            steps = plural(self.repaid_after or 0, "step")
            yield f"{what} {number(self.result.extra_warmup_s, 2)} s more, which {steps} repay."
        if self.rounds:
            yield f"It rounds differently. {curves.in_words(self.result.curves) if self.result.curves else NO_PROOF}"
        else:
            yield "Its first steps gave the same losses and weights, as nearly as two runs of the original do."
        if self.result.crossed_epoch is False:
            yield "The steps that were compared lie in one epoch: the script did not go on soon after a shortened one."
        if self.advised:
            yield f"Beyond the patch and its speed-up, there is advice: {self._on_advice()}"

    def _on_ideas(self) -> Iterator[str]:
        assert self.proof
        known = self.proof.facts["batch_known"]
        own = self.proof.points[0]
        for point in self.ideas:
            clause = versus(f"the command with {point.name}", "the command as it is", self.gain(point), headline=True)
            yield sentence(f"{clause}, in {'samples' if known else 'steps'} per second")
            if self.batch_differs(point):
                sizes = f"{point.global_batch:,} samples, not {own.global_batch:,}"
                yield f"Its batch differs, which changes the training: {sizes}."
            shapes = [each.tags.get("sample") for each in (point, own)]
            if all(shapes) and len(set(shapes)) > 1:
                yield "Its samples differ in size, and each counts as one: {}, not {}.".format(*shapes)
        if not known:
            yield "The samples could not be counted, so that holds only at the same batch."
