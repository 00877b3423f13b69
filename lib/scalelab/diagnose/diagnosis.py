"""`diagnose_script`, and the diagnosis that it returns."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from scalelab.answers.answer import Answer, paragraph
from scalelab.answers.times import duration, durations
from scalelab.causes import breakdown as causes
from scalelab.diagnose import advice, experiment, limits, listing
from scalelab.diagnose.job import Job, opened, say
from scalelab.errors import BadInput
from scalelab.results.arguments import Counts, validated
from scalelab.results.findings import Finding
from scalelab.results.format import Result
from scalelab.results.paths import PathLike
from scalelab.results.points import maybe, speedup
from scalelab.results.stats import Estimate
from scalelab.results.words import machine_line

MOST_WORKERS = 4096


class _Arguments(Job):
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
    counts = _counts(given.workers)
    with opened(given) as cluster:
        if not cluster:
            return None
        parameters = {"command": cluster.program.shown(), "workers": counts, "budget_s": given.budget_s}
        return Diagnosis(experiment.diagnose(cluster, given.budget(), counts, parameters, say).result)


def _counts(workers: list[int] | None) -> list[int] | None:
    """A single count is compared with one worker."""
    if workers and workers[-1] > MOST_WORKERS:
        raise BadInput(f"`workers` goes up to {MOST_WORKERS:,}, and not to {workers[-1]:,}.")
    return sorted({1, *workers}) if workers and len(workers) == 1 else workers


def _interval(estimate: Estimate | None) -> dict[str, float] | None:
    return asdict(estimate) if estimate else None


class Diagnosis(Answer):
    STORED, PARTS = Result, ("command", "findings", "lines", "waterfall", "timeline", "numbers")

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self._found = causes.breakdown(result)
        self.verdict: str = self._found.verdict
        self.findings: list[Finding] = advice.findings(self._found, result)
        self._answer = advice.answer(self._found, self.findings)
        self._measured = result.experiments[causes.EXPERIMENT]

    def as_dict(self) -> dict[str, Any]:
        found, measured = self._found, self._measured
        known = measured.facts["batch_known"]
        return {
            "verdict": self.verdict,
            "answer": self._answer,
            "command": self.result.parameters.get("command"),
            "workers": found.top.workers,
            "worker_kind": found.top.worker_kind,
            "speedup": _interval(found.speedup),
            "efficiency": _interval(found.efficiency),
            "step_s": found.step_s,
            "ideal_step_s": found.ideal_s,
            "scaling_mode": found.scaling,
            "baseline": found.baseline and found.baseline.strategy,
            "input_share": _interval(found.input_share),
            "scaling": [
                {
                    "workers": point.workers,
                    "speedup": _interval(maybe(speedup, point, found.baseline) if found.baseline else None),
                    "step_s": causes.mean_step(point).value,
                    "global_batch": point.global_batch if known else None,
                }
                for point in causes.counts(measured)
            ],
            "causes": [
                {
                    "id": cause.id,
                    "seconds": cause.seconds.value,
                    "low": cause.seconds.low,
                    "high": cause.seconds.high,
                    "step_s_without": cause.step_s_without,
                }
                for cause in found.causes
            ],
            "unexplained_s": found.unexplained_s,
            "not_measured": limits.unmeasured(found, measured),
            "lines": [
                asdict(line.where)
                | {"code": line.code, "seconds": line.seconds.value, "low": line.seconds.low, "high": line.seconds.high}
                | {"ranks": list(line.ranks), "every": line.every}
                for line in found.lines
            ],
            "findings": [finding.as_dict() for finding in self.findings],
        }

    def _heading(self) -> tuple[str, str, str]:
        title = f"How does {self.result.parameters['script']} scale?"
        return f"A scalelab diagnosis: {self.verdict}", title, self._answer

    def _rest(self) -> list[tuple[str, str, str]]:
        """Where the rest of the step went, for the causes that matter."""
        found = self._found
        rows = [
            (
                cause.id,
                durations(cause.seconds, found.step_s),
                duration(cause.step_s_without) * (cause.seconds.value > 0),
            )
            for cause in found.causes
            if found.baseline and abs(cause.seconds.value) >= (0.02 if cause.seconds.side_of(0) else 0.1) * found.step_s
        ]
        if abs(found.unexplained_s or 0) >= 0.02 * found.step_s:
            rows.append(("unexplained", duration(found.unexplained_s or 0, found.step_s), ""))
        return rows

    def __str__(self) -> str:
        found = self._found
        lines = [paragraph(f"Verdict: {self.verdict}. {self._answer}")]
        if found.baseline and found.ideal_s and not found.busy:
            lines.append(f"\nA step takes {duration(found.step_s)}, and would ideally take {duration(found.ideal_s)}.")
            for name, seconds, without in self._rest():
                lines.append(f"  {name:<14}{seconds:<27} {f'without it, {without}' if without else ''}".rstrip())
        if found.lines:
            lines += ["\nThe lines that cost most:", *listing.top_lines(found)]
        first = next((finding for finding in self.findings if finding.severity != "info" and finding.remedy), None)
        # Lesser causes are in the table, and lesser findings have their remedies on the page.
        said = [each for each in self.findings if each is first or each.id not in advice.MEANINGS]
        said.sort(key=lambda each: each is not first)
        for finding in said:
            lead = "Do first" if finding is first else "Also" if first and finding.severity != "info" else "Note"
            remedy = finding.remedy if finding is first or finding.severity == "problem" or finding.step_s_after else ""
            text = paragraph(f"{lead} ({finding.id}){finding.at}: {finding.message} {remedy}", "  ")
            lines.append(f"\n{text}" if finding is said[0] else text)
        return "\n".join(lines)

    def _show_command(self, display: Any) -> None:
        if command := self.result.parameters.get("command"):
            display.show_html(display.code(f"$ {command}"), command)

    def _show_findings(self, display: Any) -> None:
        display.show_findings(self.findings)
        display.show_panels(self._figure("remedies"))

    def _show_lines(self, display: Any) -> None:
        html = listing.source_html(self._found, self._measured, self.findings) if self._found.lines else ""
        text = "\n".join(listing.top_lines(self._found))
        display.show_html(html or display.box("No line of your own source was timed."), text)

    def _show_waterfall(self, display: Any) -> None:
        display.show_panels(self._figure("waterfall"), "There is no baseline, and so no ideal step.")
        if rows := self._rest():
            display.show_table(rows, ["cause", "adds to a step", "step without it"])

    def _show_timeline(self, display: Any) -> None:
        display.show_panels(self._figure("timeline"), "There was no time left to record a timeline.")

    def _show_numbers(self, display: Any) -> None:
        from scalelab.results.table import table

        numbers = display.table_html(table(self._measured))
        where = display.box(machine_line(self.result.machine), lead=f"Measured {self.result.measured_at} on:")
        display.show_html(where + display.folded("Every setting", numbers), "")

    def _figure(self, name: str) -> Any:
        from scalelab.diagnose import figures

        return getattr(figures, name)(self._found, self.result)
