"""`rehearse_script`, and the rehearsal that it returns."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from scalelab.answers.answer import Answer, actions_of, aligned, by_severity, paragraph
from scalelab.answers.times import duration, long_duration
from scalelab.errors import BadInput
from scalelab.harness import messages
from scalelab.harness.arguments import ONE_OR_MORE, ScriptArguments, Tries, labels, opened
from scalelab.harness.cluster import torchrun_rank
from scalelab.links.named import NumberOrPath, Positive, read_fabrics
from scalelab.rehearse.decision import Decision, hardware, name
from scalelab.rehearse.experiment import MOST_GPUS, Experiment
from scalelab.rehearse.findings import FAULTS, findings
from scalelab.rehearse.runs import Run, cores_needed, runs_of, summed
from scalelab.rehearse.stored import Rehearsed
from scalelab.report import display
from scalelab.report.notebooks import Action
from scalelab.results.arguments import Count, Counts, validated
from scalelab.results.findings import Where
from scalelab.results.paths import PathLike
from scalelab.results.words import machine_line, number, size, times

MOST_COLLECTIVES = 4  # in the terminal
Named = float | PathLike
Links = Annotated[list[NumberOrPath] | None, ONE_OR_MORE]


class _Arguments(ScriptArguments):
    gpus: Counts | None
    gpus_per_node: Annotated[Count, Field(le=MOST_GPUS)] | None
    intra: Links
    inter: Links
    cores_per_gpu: Count | None
    price: Positive | None
    tries: Tries


def rehearse_script(
    script: PathLike,
    args: Sequence[Any] = (),
    *,
    gpus: int | Sequence[int] | None = None,
    gpus_per_node: int | None = None,
    intra: Named | Sequence[Named] = (),
    inter: Named | Sequence[Named] = (),
    cores_per_gpu: int | None = None,
    price: float | None = None,
    tries: Sequence[str] = (),
    budget_s: float = 300,
    startup_s: float | None = None,
    module: bool = False,
    writable: Sequence[PathLike] = (),
    allow_hosts: Sequence[str] = (),
    unguarded: bool = False,
) -> "Rehearsal":
    """Run an unedited training command as rank 0 of more GPUs, on one GPU or a CPU. See docs/rehearse.md."""
    given = validated(_Arguments, locals(), "rehearse")
    if given.gpus and given.gpus[-1] > MOST_GPUS:
        raise BadInput(f"`gpus` goes up to {MOST_GPUS:,}, and not to {given.gpus[-1]:,}.")
    if torchrun_rank()[1] > 1:
        raise BadInput(
            "A rehearsal needs one process. Put torchrun after scalelab, as in: scalelab rehearse torchrun …"
        )
    variants = {"": [], **dict(zip(labels(given.tries), given.tries, strict=True))}
    fabrics = read_fabrics(given.intra, given.inter)
    like = messages.Rehearsed(
        0, given.gpus_per_node or 0, given.cores_per_gpu or 0, idle_s=given.startup_s or messages.IDLE_S
    )
    with opened(given) as cluster:
        assert cluster
        parameters = {"command": cluster.program.shown(), "budget_s": given.budget_s}
        result = Experiment(cluster, given.budget(), given.gpus or [], variants, fabrics, like, parameters).run()
    result.price = given.price
    return Rehearsal(result)


def _as_dict(run: Run) -> dict[str, Any]:
    return {
        "gpus": run.gpus,
        "nodes": run.fabric.first(run.gpus).nodes,
        "intra": run.fabric.intra and run.fabric.intra.source,
        "inter": run.fabric.inter and run.fabric.inter.source,
        "arguments": run.arguments,
        "fits": run.fits,
        "step_s": run.step_s and run.step_s.value,
        "low": run.step_s and run.step_s.low,
        "high": run.step_s and run.step_s.high,
        "free_link_step_s": run.free_link_step_s,
        "global_batch": run.global_batch or None,
        "samples_per_s": run.samples_per_s,
        "tokens_per_s": run.tokens_per_s,
        "speedup": run.speedup and run.speedup.value,
        "peak_memory_bytes": run.peak_bytes,
        "peak_reserved_bytes": run.reserved_bytes,
        "cores_needed": cores_needed(run),
        "cost_per_million_samples": run.million_samples_cost,
        "epoch_hours": run.epoch_hours,
        "epoch_cost": run.epoch_cost,
        "collectives": [each.model_dump(exclude={"place"}) for each in summed(run.collectives, "kind", "group_size")],
        "lines": [
            {"where": each.place and vars(Where(*each.place))} | each.model_dump(exclude={"place"})
            for each in run.collectives
        ],
    }


def _cells(run: Run) -> dict[str, Any]:
    """Those that are not known are false."""
    return {
        "GPUs": f"{run.gpus:,}",
        "with": run.arguments,
        "links": run.link_names,
        "step": run.step_s and duration(run.step_s.value),
        "up to": run.step_s and duration(run.step_s.high),
        "link's cost": run.step_s and run.link_names and f"{1 - run.keeps:.0%}",
        "samples/s": run.samples_per_s and number(run.samples_per_s),
        "tokens/s": run.tokens_per_s and number(run.tokens_per_s),
        "speed-up": run.speedup and times(run.speedup.value),
        "peak": (run.peak_bytes and size(run.peak_bytes)) if run.fits else "out of memory",
        "epoch": run.epoch_hours and long_duration(3600 * run.epoch_hours),
        "its cost": run.epoch_cost and number(run.epoch_cost),
        "1M samples": run.million_samples_cost and number(run.million_samples_cost),
    }


class Rehearsal(Answer):
    STORED = Rehearsed
    PARTS = ("command", "figures", "table", "findings", "collectives")

    def __init__(self, result: Rehearsed) -> None:
        super().__init__(result)
        self._runs = runs_of(result)
        self._decision = Decision(result, self._runs)
        self.findings = by_severity(list(findings(result, self._decision)))
        self._faults = [each for each in self.findings if each.id in FAULTS]
        self._answer = " ".join([*(each.message for each in self._faults), self._decision.in_words()])
        self._sending = [run for run in self._decision.best if run.collectives]

    def as_dict(self) -> dict[str, Any]:
        result = self.result
        asked = [run for run in self._runs if run.gpus in result.asked_gpus]
        link = self._decision.link
        return {
            "answer": self._answer,
            "rehearsed": True,
            "rehearsed_on": hardware(result.machine),
            "command": result.parameters["command"],
            "gpus_worth_having": self._decision.worth,
            "slowest_good_link": link and link.fabric.names,
            "fewest_gpus": self._decision.fewest,
            "runs": list(map(_as_dict, asked)),
            "other_runs": [_as_dict(run) for run in self._runs if run not in asked],
            "findings": [finding.as_dict() for finding in self.findings],
        }

    def _heading(self) -> tuple[str, str, str]:
        script = self.result.parameters.get("script", "the script")
        return "A scalelab rehearsal", f"What would more GPUs do to {script}?", self._answer

    def _actions(self) -> list[Action]:
        return actions_of(self._faults, 0)

    def _table(self) -> list[list[str]]:
        """Its first row is the header."""
        rows = list(map(_cells, self._runs))
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        return [columns, *([row[column] or "" for column in columns] for row in rows)]

    def _collectives(self, run: Run) -> list[list[str]]:
        rows = [
            [
                each.kind,
                f"{each.group_size:,}",
                f"{each.calls:.3g}",
                size(each.bytes),
                duration(each.seconds, run.link_s),
                str(Where(*each.place)) if each.place else "",
            ]
            for each in run.collectives
        ]
        return [["collective", "ranks", "calls", "bytes", "on the link", "called from"], *rows]

    def __str__(self) -> str:
        lines = [paragraph(self._answer), "", "Rehearsed:", *aligned(self._table(), str.rjust)]
        for run in self._sending[-1:]:
            lines.append(f"\nA step's collectives on {name(run)}, over {run.link_names}:")
            lines += aligned(self._collectives(run)[: 1 + MOST_COLLECTIVES], str.ljust)
            lines += ["The page has the rest."] * (len(run.collectives) > MOST_COLLECTIVES)
        lines.append("")
        for finding in self.findings:
            lead = "Note" if finding.severity == "info" else finding.severity.capitalize()
            lines.append(paragraph(f"{lead} ({finding.id}){finding.at}: {finding.message} {finding.remedy}", "  "))
        return "\n".join(lines).rstrip()

    def _show_figures(self) -> None:
        from scalelab.rehearse.figures import figures

        display.show_panels(figures(self.result.machine, self._runs))

    def _show_table(self) -> None:
        header, *rows = self._table()
        display.show_table(rows, header)
        display.show_html(
            display.box(machine_line(self.result.machine), lead=f"Rehearsed {self.result.measured_at} on:"), ""
        )

    def _show_findings(self) -> None:
        display.show_findings(self.findings)

    def _show_collectives(self) -> None:
        for run in self._sending:
            header, *rows = self._collectives(run)
            display.show_html(display.part("heading", f"{name(run)}, {run.link_names}"), "")
            display.show_table(rows, header)
