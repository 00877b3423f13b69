"""`tune_script`, and the tuning that it returns."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from scalelab.answers.answer import Answer, aligned, paragraph
from scalelab.answers.harmless import to_run
from scalelab.causes.chain import mean_step
from scalelab.errors import BadInput, RunFailed
from scalelab.harness.arguments import ScriptArguments, Tries, opened
from scalelab.harness.budget import OutOfTime
from scalelab.harness.failures import RanOut
from scalelab.harness.messages import IDLE_S, Rehearsed
from scalelab.harness.program import Program, shown_path
from scalelab.links.named import NumberOrPath, read_fabrics
from scalelab.report import display
from scalelab.report.notebooks import Action
from scalelab.results.arguments import Count, validated
from scalelab.results.findings import Finding
from scalelab.results.format import save_result, write_atomically
from scalelab.results.paths import PathLike, expanded
from scalelab.results.words import interval, times
from scalelab.tune import curves
from scalelab.tune.numerics import Gap
from scalelab.tune.stored import NUDGED, REDRAWN, TWIN, Outcome, Tuned
from scalelab.tune.summary import NO_PROOF, Summary, doubt

PATCH = "tune.patch"
CHECKED = {
    "patched": "The patched script",
    TWIN: "A second run of the original",
    NUDGED: "A run of the original with an error of bfloat16's size in its first weights, and any dropout drawn anew,",
    REDRAWN: "One change differed much at first, by the chance of its dropout. With that drawn anew, it",
}


class _Arguments(ScriptArguments):
    exact: bool
    tries: Tries
    out: PathLike
    gpus: Count | None
    gpus_per_node: Count | None
    intra: NumberOrPath | None
    inter: NumberOrPath | None

    def rehearsed(self) -> Rehearsed | None:
        if not (self.gpus or self.intra or self.inter):
            return None
        [fabric] = read_fabrics(*([link] if link else [] for link in (self.intra, self.inter)))
        return Rehearsed(self.gpus or 0, self.gpus_per_node or 0, fabric=fabric, idle_s=self.startup_s or IDLE_S)


def tune_script(
    script: PathLike,
    args: Sequence[Any] = (),
    *,
    budget_s: float = 300,
    exact: bool = False,
    tries: Sequence[str] = (),
    out: PathLike = "results/tuning",
    gpus: int | None = None,
    gpus_per_node: int | None = None,
    intra: float | PathLike | None = None,
    inter: float | PathLike | None = None,
    startup_s: float | None = None,
    module: bool = False,
    writable: Sequence[PathLike] = (),
    allow_hosts: Sequence[str] = (),
    unguarded: bool = False,
) -> "Tuning | None":
    """Write `out`/tune.patch, which makes a training command faster, and prove it. docs/tune.md has the details.

    With `tries`, only the command with each of those arguments added is compared with the command as it is.
    Under torchrun, every rank calls this, and all but the first get None.
    """
    given = validated(_Arguments, locals(), "tune")
    budget = given.budget(by_the_clock=True)
    from scalelab.tune import experiment

    rehearsed = given.rehearsed()
    folder = expanded(given.out)
    results: list[Tuned] = []

    def write(result: Tuned, patch: bytes | None) -> None:
        """An earlier patch or page would pass for this one's."""
        (folder / "tuning.html").unlink(missing_ok=True)
        if patch is None:
            (folder / PATCH).unlink(missing_ok=True)
        else:
            write_atomically(folder / PATCH, patch)
            result.patch_file = shown_path(folder / PATCH)
        save_result(result, folder / "tuning.json")
        results.append(result)

    with opened(given) as cluster:
        if not cluster:
            return None
        parameters = {"command": cluster.program.shown(), "budget_s": given.budget_s, "exact": given.exact}
        try:
            if given.tries:
                return Tuning(experiment.try_arguments(cluster, budget, given.tries, parameters, rehearsed))
            _check_folder(folder)
            experiment.tune(cluster, budget, given.exact, parameters, rehearsed, write)
        except OutOfTime:
            needed = f"It counts every start-up, so raise `budget_s` to {3 * given.budget_s:.0f} or more."
            raise RunFailed(f"The budget ran out before the script had been timed. {needed}") from None
        except RanOut as failure:
            raise RunFailed(
                f"{failure}\nIt runs out of memory. scalelab diagnose says why, and what would fit."
            ) from None
        except KeyboardInterrupt:
            if results and results[-1].patch_file:
                print(f"\nWhat was proven so far is kept. {Tuning(results[-1], cluster.program)}", file=sys.stderr)
            raise
    return Tuning(results[-1], cluster.program)


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}.") from None


class Tuning(Answer):
    STORED = Tuned
    PARTS = ("patch", "changes", "numerics", "rejected", "advice", "numbers")

    def __init__(self, result: Tuned, program: Program | None = None) -> None:
        """A result file has the command without its folders, and so not always one that runs."""
        super().__init__(result)
        self._summary = summary = Summary(result)
        rehearsed = result.parameters.get("rehearsed")
        self._answer = f"Rehearsed on {rehearsed}. " * bool(rehearsed) + summary.answer()
        self.patch: Path | None = expanded(result.patch_file) if result.patch_file else None
        self.command: str = to_run(program.plus(summary.arguments).typed) if program else result.command
        self.advice: list[Finding] = [*map(summary.as_advice, summary.advised), *summary.findings]

    def as_dict(self) -> dict[str, Any]:
        summary = self._summary
        result = self.result
        gains = {each.id: asdict(summary.gain_of(each)) for each in summary.advised}
        return {
            "answer": self._answer,
            "speedup": summary.speedup and asdict(summary.speedup),
            "step_s": summary.step_s,
            "step_s_after": summary.step_s_after,
            "patch": self.patch and os.fspath(self.patch),
            "patch_folder": result.patch_folder,
            "command": self.command,
            "arguments": summary.arguments,
            "changes": [
                {"id": each.id, "file": each.place and each.place[0], "line": each.place and each.place[1]}
                | {"speedup": summary.gain_of(each).value, "numerics": each.numerics, "arguments": each.arguments}
                | {"together": bool(summary.with_whom(each))}
                for each in summary.kept
            ],
            "extra_warmup_s": result.extra_warmup_s,
            "repaid_after_steps": summary.repaid_after,
            "rejected": [{"id": each.id, "why": each.why} for each in summary.rejected],
            "not_tried": [each.id for each in summary.untried],
            "advice": [finding.as_dict() | {"speedup": gains.get(finding.id)} for finding in self.advice],
            "tries": [
                {"arguments": point.name, "speedup": asdict(summary.gain(point)), "step_s": mean_step(point).value}
                | {"global_batch": point.global_batch, "batch_differs": summary.batch_differs(point)}
                for point in summary.ideas
            ],
        }

    def _heading(self) -> tuple[str, str, str]:
        return "A scalelab tuning", f"What makes {self.result.parameters['script']} faster?", self._answer

    def _actions(self) -> list[Action]:
        summary = self._summary
        actions = []
        if summary.kept and summary.speedup:
            what = f"Apply the patch: {'; '.join(each.title for each in summary.kept)}."
            how = "It rounds differently, so compare a whole run." if summary.rounds else ""
            commands = self._to_type(self.result.command)
            ids = [name for each in summary.kept for name in (each.id, *each.settles)]
            actions.append(Action(ids=ids, what=what, how=how, commands=commands, gain=summary.speedup.value))
        for each in summary.advised:
            what = f"{each.title}{', on top of the patch' * bool(summary.kept)}, but {doubt(each)}."
            how = summary.as_advice(each).remedy
            actions.append(Action(ids=[each.id, *each.settles], what=what, how=how, gain=summary.gain_of(each).value))
        for idea in summary.ideas:
            gain = summary.gain(idea)
            if gain.low > 1:
                how = "Its batch differs, which changes the training." * summary.batch_differs(idea)
                actions.append(Action(ids=[], what=f"Run it with {idea.name}.", how=how, gain=gain.value))
        return actions

    def _to_type(self, command: str) -> list[str]:
        result = self.result
        folder = f"-d {_quoted(result.patch_folder)} " * (result.patch_folder != ".")
        patch = f"patch {folder}-p1 < {_quoted(result.patch_file)}"
        return [patch] * self._summary.has_edits + [command] * bool(self._summary.arguments)

    def __str__(self) -> str:
        summary = self._summary
        parts = [paragraph(self._answer)]
        rows = [
            [times(summary.gain_of(each).value) + summary.with_whom(each), each.title, each.numerics, _where(each)]
            for each in summary.kept
        ]
        if rows:
            parts.append("\n".join(f"  {line}" for line in aligned(rows, str.ljust)))
            parts.append("\n  ".join(["To get it, run:", *self._to_type(self.command)]))
        notes = [f"Caution ({each.id}): {each.caution}" for each in summary.kept if each.caution]
        notes += [f"Advice ({f.id}){f.at}: {f.message} {f.remedy}" for f in self.advice if f.id != "busy-machine"]
        notes += [f"Rejected ({each.id}): {each.why}" for each in summary.rejected]
        if summary.untried:
            notes.append(f"Not tried within the budget: {', '.join(each.id for each in summary.untried)}.")
        return "\n\n".join(filter(None, [*parts, "\n".join(paragraph(note, "  ") for note in notes)]))

    def _show_patch(self) -> None:
        typed = self._to_type(self.result.command)
        if typed or not self._summary.diagnosis:
            typed = typed or [self.result.command]
            lines = self.result.patch.splitlines()
            html = display.code("\n".join(f"$ {line}" for line in typed)) + display.part("patch", lines)
            display.show_html(html, "\n".join([*typed, *lines]))
            self._show_figure("proof")
        html = ""
        for each in self._summary.advised:
            lead = f"Advice: {each.title}, {interval(self._summary.gain_of(each), '×')} as fast."
            html += display.box(f"It is not in the patch. {each.why}", display.AMBER, lead)
            html += display.code("\n".join([f"# The change, at {_where(each)}", *each.lines])) * bool(_where(each))
        if html:
            display.show_html(html, "\n".join(each.why for each in self._summary.advised))

    def _show_changes(self) -> None:
        kept = self._summary.kept
        rows = [
            [
                each.title,
                interval(self._summary.gain_of(each), "×") + self._summary.with_whom(each),
                each.numerics,
                _where(each),
            ]
            for each in kept
        ]
        html = display.wrapped_table(rows, ["change", "speed-up", "numerics", "where"])
        html += "".join(display.box(each.caution, display.AMBER, f"{each.title}:") for each in kept if each.caution)
        display.show_html(html if rows else display.box("Nothing was changed."), "")
        self._show_figure("cures")

    def _show_numerics(self) -> None:
        said = [
            f"{CHECKED[name]} differs from the original by {Gap(check.loss_gap, check.weights_gap)}."
            for name, check in reversed(self.result.checks.items())
            if name in CHECKED
        ]
        if said and self.result.crossed_epoch:
            said.append("The first epoch was ended early, so those steps lie on both sides of an epoch's end.")
        if self.result.curves:
            said.append(curves.in_words(self.result.curves))
        if self._summary.rounds:
            said.append(NO_PROOF)
        display.show_html(display.bullets(said or ["There is no patch to check."]), "\n".join(said))
        self._show_figure("curves")
        self._show_figure("losses")

    def _show_rejected(self) -> None:
        rows = [
            [each.title, f"It helped, but {doubt(each)}. See the advice at the top."] for each in self._summary.advised
        ]
        rows += [[each.title, each.why] for each in self._summary.rejected + self._summary.untried]
        html = display.wrapped_table(rows, ["left out", "why"]) if rows else display.box("Nothing was left out.")
        display.show_html(html, "\n".join(map(": ".join, rows)))

    def _show_advice(self) -> None:
        display.show_findings(self.advice)
        if self._summary.diagnosis:
            self._summary.diagnosis.show("lines")

    def _show_numbers(self) -> None:
        if self._summary.proof and self._summary.proof.facts["in_turn"]:
            display.show_html(display.box("The versions did not fit side by side, so they were started in turn."), "")
        display.show_numbers(self.result)

    def _show_figure(self, name: str) -> None:
        from scalelab.tune import figures

        display.show_panels(getattr(figures, name)(self.result))


def _where(change: Outcome) -> str:
    return " ".join([*(["{}:{}".format(*change.place)] if change.place else []), *change.arguments])


def _quoted(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
