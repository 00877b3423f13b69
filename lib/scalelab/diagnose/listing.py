"""Shows the costs of lines: the costliest in the terminal, and the user's source with its costs on the page."""

from collections import defaultdict
from html import escape

from scalelab.answers.answer import aligned
from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.lines import Line, who_and_when
from scalelab.diagnose.tracing import CONTEXT_LINES
from scalelab.results.findings import Finding
from scalelab.results.format import Experiment, Place

TOP, SHOWN_SHARE, NEARLY_ALL, WIDTH = 3, 0.01, 0.98, 100
CELL = "padding:0 .6em;border:0;white-space:nowrap;vertical-align:top;text-align:"
CODE = f"{CELL}left;white-space:pre-wrap;overflow-wrap:anywhere;font-family:monospace;width:100%"
DOING = {"forward": "forward pass", "backward": "backward pass", "optimizer": "optimizer", "input": "data loading"}


def _remark(line: Line, found: Breakdown) -> str:
    """Under a trainer, one line stands for several things."""
    seconds: dict[str, float] = defaultdict(float)
    for part in line.parts:
        name = DOING.get(part.kind, "the trainer's own code" if part.part == "trainer" else part.part)
        seconds[name if part.part not in ("", "call") else ""] += part.seconds
    doing = [name for name in seconds if name and seconds[name] >= line.seconds.value / 5]
    doing = [f"{name} {seconds[name] / found.step_s:.0%}" for name in doing] if len(doing) > 1 else doing
    return ", ".join(filter(None, [*doing, who_and_when(line, found.ranks)]))


def top_lines(found: Breakdown) -> list[str]:
    shown = [line for line in found.lines[:TOP] if line.seconds.value >= SHOWN_SHARE * found.step_s]
    rows = [
        [
            f"{line.seconds.value / found.step_s:4.0%}",
            duration(line.seconds.value, found.step_s).rjust(len(duration(found.step_s))),
            str(line.where),
        ]
        for line in shown
    ]
    said = []
    for start, line in zip(aligned([[*row, "|"] for row in rows], str.ljust), shown, strict=True):
        room, code = max(30, WIDTH - len(start) - 1), "".join(filter(str.isprintable, line.code))
        said.append(f"  {start[:-1]}{code if len(code) <= room else code[: room - 1] + '…'}")
        said += [f"  {'':{len(start) - 1}}({remark})" for remark in filter(None, [_remark(line, found)])]
    return said


def source_html(found: Breakdown, experiment: Experiment, findings: list[Finding]) -> str:
    least_s = SHOWN_SHARE * found.step_s
    own = {(line.where.file, line.where.line): line for line in found.lines}
    calls_s: dict[Place, float] = defaultdict(float)
    for cost in found.costs:
        for caller in cost.stack[:-1]:
            calls_s[caller] += cost.seconds
    calls_s = defaultdict(float, {at: each for at, each in calls_s.items() if each < NEARLY_ALL * found.step_s})
    named = {(each.where.file, each.where.line): f"see {each.id} above" for each in reversed(findings) if each.where}
    marked = [place for place in own if own[place].seconds.value >= least_s]
    marked += [*named, *(place for place in calls_s if calls_s[place] >= least_s)]

    def row(place: Place, code: str) -> str:
        line = own[place] if place in own and own[place].seconds.value >= least_s else None
        share = line.seconds.value / found.step_s if line else 0
        cost = [duration(line.seconds.value, found.step_s), f"{share:.0%}"] if line else ["", ""]
        below = f"{calls_s[place] / found.step_s:.0%} in the lines that it calls" if calls_s[place] >= least_s else ""
        remark = "; ".join(filter(None, [named.get(place), _remark(line, found) if line else "", below]))
        remark = f'<div style="font:italic .9em sans-serif;opacity:.75">↳ {escape(remark)}</div>' if remark else ""
        cells = "".join(f'<td style="{CELL}right">{each}</td>' for each in cost)
        cells += f'<td style="{CELL}right;opacity:.6">{place[1]}</td>'
        indent = min(len(code) - len(code.lstrip()), 24)
        text = f'<div style="padding-left:{indent}ch">{escape(code.strip()) or " "}{remark}</div>'
        return (
            f'<tr style="background:rgba(230,159,0,{0.6 * share**0.7:.2f})">{cells}<td style="{CODE}">{text}</td></tr>'
        )

    html = ""
    for file in dict.fromkeys(file for file, _ in marked):
        source = experiment.source.get(file, {})
        near = [n for n in sorted(source) if any(f == file and abs(n - line) <= CONTEXT_LINES for f, line in marked)]
        heading = f'<th colspan="4" style="{CELL}left;padding-top:1em;white-space:normal">{escape(file)}</th>'
        html += f'<tr style="background:none">{heading}</tr>'
        for before, number in zip([*near[:1], *near], near, strict=False):
            gap = f'<tr style="background:none"><td colspan="3" style="{CELL}right;opacity:.6">⋮</td></tr>'
            html += gap * (number > before + 1) + row((file, number), source[number])
    return (
        f'<table style="border-collapse:collapse;table-layout:auto;width:100%;max-width:70em">{html}</table>'
        if html
        else ""
    )
