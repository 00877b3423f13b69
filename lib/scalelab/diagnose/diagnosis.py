"""`diagnose_script`, and the diagnosis that it returns."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from scalelab.answers.answer import Answer, actions_of, aligned, paragraph
from scalelab.answers.harmless import to_run
from scalelab.answers.times import duration, durations
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.chain import mean_step
from scalelab.causes.utilisation import utilisation as measures
from scalelab.diagnose import experiment, limits, listing, memory, shortage, utilisation, verdict
from scalelab.diagnose.cause_findings import CAUSES
from scalelab.diagnose.findings import findings
from scalelab.errors import BadInput
from scalelab.harness.arguments import ScriptArguments, opened
from scalelab.harness.failures import RanOut
from scalelab.harness.launch import Launch
from scalelab.report import display
from scalelab.report.notebooks import Action
from scalelab.results.arguments import Counts, validated
from scalelab.results.format import Result
from scalelab.results.paths import PathLike
from scalelab.results.points import maybe, speedup
from scalelab.results.stats import Estimate
from scalelab.results.words import workers_were

MOST_WORKERS = 4096
ALWAYS_ADVISED = ("budget-too-small", "checkpointing", "padding", "memory-grows")
NEXT = "To see what more GPUs would do:"
REHEARSE = "scalelab rehearse --gpus 8,64"


class _Arguments(ScriptArguments):
    workers: Counts | None


def diagnose_script(
    script: PathLike,
    args: Sequence[Any] = (),
    *,
    workers: int | Sequence[int] | None = None,
    budget_s: float = 120,
    startup_s: float | None = None,
    module: bool = False,
    writable: Sequence[PathLike] = (),
    allow_hosts: Sequence[str] = (),
    unguarded: bool = False,
) -> "Diagnosis | None":
    """Find out by experiment how an unmodified training script scales, and why. docs/diagnose.md has the details.

    `script` and `args` are the words of the command that trains, or `script` is all of it.
    Under torchrun, every rank calls this, and all but the first get None.
    """
    given = validated(_Arguments, locals(), "diagnose")
    counts = _counts(given.workers or [])
    with opened(given) as cluster:
        if not cluster:
            return None
        parameters = {"command": cluster.program.shown(), "workers": counts or None, "budget_s": given.budget_s}
        budget = given.budget()
        try:
            result = experiment.diagnose(cluster, budget, counts, parameters).result()
        except RanOut as failure:
            result = shortage.investigate(Launch(cluster, budget, failure.request), failure.shortage, parameters)
        return Diagnosis(result, to_run(cluster.program.typed))


def _counts(workers: list[int]) -> list[int]:
    """A single count is compared with one worker."""
    if workers and workers[-1] > MOST_WORKERS:
        raise BadInput(f"`workers` goes up to {MOST_WORKERS:,}, and not to {workers[-1]:,}.")
    return sorted({1, *workers}) if len(workers) == 1 else workers


def _interval(estimate: Estimate | None) -> dict[str, float] | None:
    return asdict(estimate) if estimate else None


def _seconds(estimate: Estimate) -> dict[str, float]:
    return {"seconds": estimate.value, "low": estimate.low, "high": estimate.high}


class Diagnosis(Answer):
    STORED = Result
    PARTS = ("command", "findings", "lines", "memory", "utilisation", "waterfall", "timeline", "numbers")

    def __init__(self, result: Result, command: str = "") -> None:
        """A result file has the command without its folders and values, and so not always one that runs."""
        super().__init__(result)
        breakdown = Breakdown(result)
        self.breakdown = breakdown
        self.verdict = breakdown.verdict
        self.findings = findings(breakdown)
        self._answer = verdict.in_words(breakdown, self.findings)
        self._full_answer = self._answer
        self._next = ""
        if verdict.could_be_rehearsed(breakdown):
            shown = result.parameters.get("command", "COMMAND")
            self._full_answer += f" {NEXT} {REHEARSE} {shown}"
            self._next = f"{NEXT}\n  {REHEARSE} {command or shown}"

    def as_dict(self) -> dict[str, Any]:
        breakdown = self.breakdown
        baseline = breakdown.baseline
        return {
            "verdict": self.verdict,
            "answer": self._full_answer,
            "command": self.result.parameters.get("command"),
            "workers": breakdown.top.workers,
            "worker_kind": breakdown.top.worker_kind,
            "speedup": _interval(breakdown.speedup),
            "efficiency": _interval(breakdown.efficiency),
            "step_s": breakdown.step_s or None,
            "ideal_step_s": breakdown.ideal_s or None,
            "scaling_mode": breakdown.scaling or None,
            "baseline": baseline and baseline.strategy,
            "input_share": _interval(breakdown.input_share),
            "scaling": [
                {
                    "workers": point.workers,
                    "speedup": baseline and _interval(maybe(speedup, point, baseline)),
                    "step_s": mean_step(point).value,
                    "global_batch": point.global_batch if breakdown.facts.batch_known else None,
                }
                for point in breakdown.counts
            ],
            "causes": [
                {"id": name, **_seconds(seconds), "step_s_without": breakdown.step_s_without[name]}
                for name, seconds in breakdown.causes.items()
            ],
            "unexplained_s": breakdown.unexplained_s if breakdown.ideal_s else None,
            "not_measured": limits.unmeasured(breakdown),
            "lines": [
                {
                    **asdict(line.where),
                    "code": line.code,
                    **_seconds(line.seconds),
                    "ranks": line.ranks,
                    "every": line.parts[0].every,
                }
                for line in breakdown.source.lines
            ],
            "modules": [{"name": name, "seconds": seconds} for name, seconds in listing.modules_s(breakdown).items()],
            "memory": memory.as_dict(breakdown.usage),
            **measures(breakdown)._asdict(),
            "findings": [finding.as_dict() for finding in self.findings],
        }

    def _heading(self) -> tuple[str, str, str]:
        return (
            f"A scalelab diagnosis: {self.verdict}",
            f"How does {self.result.parameters['script']} scale?",
            self._full_answer,
        )

    def _actions(self) -> list[Action]:
        return actions_of(self.findings, self.breakdown.step_s)

    def _rest(self) -> list[tuple[str, str, str]]:
        """Where the rest of the step went, for the causes that matter."""
        breakdown = self.breakdown
        rows = [
            (name, durations(seconds, breakdown.step_s), duration(breakdown.step_s_without[name]) * (seconds.value > 0))
            for name, seconds in breakdown.causes.items()
            if abs(seconds.value) >= (0.02 if seconds.side_of(0) else 0.1) * breakdown.step_s
        ]
        if abs(breakdown.unexplained_s) > 0.02 * breakdown.step_s:
            rows.append(("unexplained", breakdown.duration(breakdown.unexplained_s), ""))
        return rows

    def __str__(self) -> str:
        breakdown = self.breakdown
        lines = [paragraph(f"Verdict: {self.verdict}. {self._answer}")]
        if breakdown.baseline and not breakdown.busy:
            lines.append(
                f"\nA step takes {duration(breakdown.step_s)}, and would ideally take {duration(breakdown.ideal_s)}."
            )
            for name, seconds, without in self._rest():
                lines.append(f"  {name:<14}{seconds:<27} {without and f'without it, {without}'}".rstrip())
        if breakdown.source.lines:
            lines += ["\nThe lines that cost most:", *listing.top_lines(breakdown)]
        modules = listing.module_rows(breakdown)
        if listing.hides_model(breakdown) and len(modules) > 1:
            lines += ["\nThe forward and backward pass, by module:", *aligned(modules[:4], str.ljust)]
        if breakdown.usage.peak_bytes:
            lines.append(
                f"\n{paragraph(' '.join([memory.in_words(breakdown.usage), *utilisation.in_words(breakdown)]))}"
            )
        lines.append("")
        first = [each for each in self.findings if each.severity != "info" and each.remedy][:1]
        # Lesser causes are in the table, and lesser findings have their remedies on the page.
        for finding in first + [each for each in self.findings if each not in first and each.id not in CAUSES]:
            lead = "Do first" if finding in first else "Also" if first and finding.severity != "info" else "Note"
            is_needed = finding in first or finding.severity == "problem" or finding.id in ALWAYS_ADVISED
            remedy = finding.remedy if is_needed or finding.step_s_after else ""
            lines.append(paragraph(f"{lead} ({finding.id}){finding.at}: {finding.message} {remedy}", "  "))
        return "\n".join([*lines, self._next]).rstrip()

    def _show_findings(self) -> None:
        display.show_findings(self.findings)
        self._show_figure("remedies")

    def _show_lines(self) -> None:
        html = display.part("source", listing.source_rows(self.breakdown, self.findings), display.BLUE)
        display.show_html(html, "\n".join(listing.top_lines(self.breakdown)))
        rows = listing.module_rows(self.breakdown)
        if len(rows) > 1:
            display.show_html(display.part("heading", "By module"), "")
            display.show_table(rows, ["share", "forward and backward", "module"])

    def _show_memory(self) -> None:
        usage = self.breakdown.usage
        said = memory.in_words(usage) if usage.peak_bytes else "Its memory was not measured."
        display.show_html(display.box(said), said)
        self._show_figure("memory")
        if usage.holders:
            whose = f"held at a batch of {usage.out_of_memory.fitting_rows}" if usage.out_of_memory else "held"
            display.show_table(listing.holder_rows(self.breakdown), [whose, "made at", "code", "module"])

    def _show_utilisation(self) -> None:
        said = utilisation.in_words(self.breakdown) or ["Its FLOPs were not counted."]
        display.show_html(display.bullets(said), "\n".join(said))

    def _show_waterfall(self) -> None:
        self._show_figure("waterfall", "There is no baseline, and so no ideal step.")
        if self._rest():
            display.show_table(self._rest(), ["cause", "adds to a step", "step without it"])

    def _show_timeline(self) -> None:
        self._show_figure("timeline", "No timeline was recorded.")

    def _show_numbers(self) -> None:
        display.show_numbers(self.result)

    def _show_figure(self, name: str, otherwise: str = "") -> None:
        from scalelab.diagnose import figures

        workers = workers_were([self.breakdown.top], self.breakdown.experiment, self.result.machine)
        display.show_panels(getattr(figures, name)(self.breakdown, workers), otherwise)
