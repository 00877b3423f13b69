"""Shows the costs of lines: the costliest in the terminal, and the user's source with its costs on the page."""

from collections import defaultdict
from typing import NamedTuple

from scalelab.answers.answer import aligned
from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.lines import Line
from scalelab.harness.shown import CONTEXT_LINES
from scalelab.results.findings import Finding, Where
from scalelab.results.words import size

TOP = 3
SHOWN_SHARE = 0.01
NEARLY_ALL = 0.98
CODE_WIDTH = 65
DOING = {"forward": "forward pass", "backward": "backward pass", "optimizer": "optimizer", "input": "data loading"}


class Row(NamedTuple):
    number: int
    code: str
    time: str
    share: float
    remark: str


def _remark(line: Line, breakdown: Breakdown) -> str:
    """Under a trainer, one line stands for several things."""
    seconds: dict[str, float] = defaultdict(float)
    for part in line.parts:
        if part.part not in ("", "call", "prepare"):
            seconds[DOING.get(part.kind, "the trainer's own code" if part.part == "trainer" else part.part)] += (
                part.seconds
            )
    doing = [name for name in seconds if seconds[name] >= line.seconds.value / 5]
    doing = [f"{name} {seconds[name] / breakdown.step_s:.0%}" for name in doing] if len(doing) > 1 else doing
    return ", ".join(filter(None, [*doing, line.who_and_when(breakdown.facts.ranks)]))


def _shown(breakdown: Breakdown) -> list[Line]:
    return [line for line in breakdown.source.lines if line.seconds.value >= SHOWN_SHARE * breakdown.step_s]


def _short(code: str) -> str:
    code = "".join(filter(str.isprintable, code))
    return code[:CODE_WIDTH] + "…" * (len(code) > CODE_WIDTH)


def top_lines(breakdown: Breakdown) -> list[str]:
    width = len(duration(breakdown.step_s))
    rows = []
    for line in _shown(breakdown)[:TOP]:
        seconds = line.seconds.value
        code = _short(line.code)
        rows.append(
            [f"{seconds / breakdown.step_s:6.0%}", breakdown.duration(seconds).rjust(width), str(line.where), code]
        )
        if remark := _remark(line, breakdown):
            rows.append(["", "", "", f"({remark})"])
    return aligned(rows, str.ljust)


def modules_s(breakdown: Breakdown) -> dict[str, float]:
    """The forward and the backward pass, by module."""
    passes_s = sum(cost.seconds for cost in breakdown.source.costs if cost.kind in ("forward", "backward"))
    return {each.name: each.amount * passes_s for each in breakdown.usage.modules if passes_s}


def module_rows(breakdown: Breakdown) -> list[list[str]]:
    return [
        [f"{seconds / breakdown.step_s:6.0%}", breakdown.duration(seconds), name]
        for name, seconds in modules_s(breakdown).items()
        if seconds >= SHOWN_SHARE * breakdown.step_s
    ]


def hides_model(breakdown: Breakdown) -> bool:
    """Whether the model is a library's, so that a line or two stand for all of it."""
    lines = [line for line in _shown(breakdown) if any(part.kind == "forward" for part in line.parts)]
    return len(lines) <= 2 and sum(line.seconds.value for line in lines) > breakdown.step_s / 5


def holder_rows(breakdown: Breakdown) -> list[list[str]]:
    """The lines whose tensors hold most, at the moment when a step's hold most."""
    usage = breakdown.usage
    rows = []
    for each in usage.holders:
        if each.amount >= 2 * SHOWN_SHARE * sum(holder.amount for holder in usage.holders):
            file, line = each.place or ("", 0)
            code = _short(breakdown.source.code(file, line))
            rows.append([size(each.amount), file and str(Where(file, line)), code, each.name])
    return rows


def source_rows(breakdown: Breakdown, findings: list[Finding]) -> dict[str, list[Row]]:
    """By file: the lines that cost time, lead to such lines or are named by a finding, with those around them."""
    own = {line.where: line for line in _shown(breakdown)}
    remarks: dict[Where, list[str]] = defaultdict(
        list, {where: [_remark(line, breakdown)] for where, line in own.items()}
    )
    for where, name in {finding.where: finding.id for finding in reversed(findings) if finding.where}.items():
        remarks[where].insert(0, f"see {name} above")
    below: dict[Where, float] = defaultdict(float)
    for cost in breakdown.source.costs:
        for caller in cost.stack[:-1]:
            below[Where(*caller)] += cost.seconds / breakdown.step_s
    for where, share in below.items():
        if SHOWN_SHARE <= share < NEARLY_ALL:
            remarks[where].append(f"{share:.0%} in the lines that it calls")
    rows = defaultdict(list)
    for file in dict.fromkeys(where.file for where in remarks):
        for number, code in sorted(breakdown.experiment.source.get(file, {}).items()):
            where = Where(file, number)
            if any(each.file == file and abs(each.line - number) <= CONTEXT_LINES for each in remarks):
                seconds = own[where].seconds.value if where in own else 0
                remark = "; ".join(filter(None, remarks.get(where, [])))
                rows[file].append(
                    Row(number, code, breakdown.duration(seconds), seconds and seconds / breakdown.step_s, remark)
                )
    return rows
