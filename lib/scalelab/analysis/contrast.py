"""What differs between two results of one kind, in words."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from scalelab.analysis import advice, causes, pairing
from scalelab.analysis.pairing import DRIFT, Row
from scalelab.analysis.verdict import verdict
from scalelab.analysis.words import duration, durations, interval, machine_line, number, plural, workers_noun
from scalelab.catalog import QUESTIONS
from scalelab.results import Result

# These decide how long or how often a setting is timed, and not what it does.
TIMING_PARAMETERS = ("device", "rounds", "block_s", "timeout_s", "time_limit_s", "seeds", "budget_s", "script")


@dataclass(frozen=True)
class Contrast:
    study: str
    answer: str
    cautions: list[str]
    overview: list[tuple[str, str, str]]  # what, in A and in B
    settings: list[Row]


def contrast(a: Result, b: Result) -> Contrast:
    rows = list(pairing.rows(a, b))
    changed = [name for name in a.parameters | b.parameters if a.parameters.get(name) != b.parameters.get(name)]
    ours, theirs = (_described(each) | {name: _typed(each.parameters.get(name)) for name in changed} for each in (a, b))
    overview = [(what, ours.get(what, "not measured"), theirs.get(what, "not measured")) for what in ours | theirs]
    answer = _of_diagnoses(a, b) if a.study == causes.STUDY else _of_settings(rows)
    return Contrast(a.study, answer, _cautions(a, b, changed, len(rows)), overview, rows)


def _typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else "default" if value is None else str(value)


def _described(result: Result) -> dict[str, str]:
    facts = {"machine": machine_line(result.machine), "measured": result.measured_at}
    if result.study in QUESTIONS:
        return facts | {"profile": result.profile, "answer": verdict(result).answer}
    if result.study != causes.STUDY:
        return facts
    found = causes.breakdown(result)
    facts |= {"verdict": found.verdict, "workers": workers_noun(found.top), "step": duration(found.step_s)}
    if found.speedup and found.efficiency:
        facts |= {"speed-up": interval(found.speedup, "×"), "efficiency": interval(found.efficiency.scaled(100), "%")}
    if found.input_share:
        facts["share of input"] = interval(found.input_share.scaled(100), "%")
    if found.baseline and not found.busy:
        facts |= {f"{cause.id} adds": durations(cause.seconds, found.step_s) for cause in found.causes}
    faults = [finding.id for finding in advice.findings(found, result) if finding.severity != "info"]
    return facts | {"findings": ", ".join(faults) or "none"}


def _of_diagnoses(a: Result, b: Result) -> str:
    before, after = causes.breakdown(a), causes.breakdown(b)
    row = pairing.row((a, b), causes.EXPERIMENT, before.top, after.top)
    lead = {
        "faster": "B is faster than A.",
        "slower": "B is slower than A.",
        "within drift": "B differs from A, but two runs of one script can differ as much.",
        "cannot tell": "We cannot tell which is faster.",
    }[row.outcome]
    speed = (
        f"On {workers_noun(after.top)}, B makes {interval(row.ratio, '×')} the "
        f"{'samples' if row.unit == 'samples/s' else 'steps'} per second of A on {workers_noun(before.top)}."
        if row.ratio
        else ""
    )
    change = (
        f"stays {after.verdict}"
        if before.verdict == after.verdict
        else f"goes from {before.verdict} to {after.verdict}"
    )
    return " ".join(filter(None, [lead, speed, row.note, f"The verdict {change}."]))


def _of_settings(rows: list[Row]) -> str:
    if not any(row.ratio for row in rows):
        return "We cannot tell which is faster. No setting was measured in both."
    counts = Counter(row.outcome for row in rows)
    clear = " and ".join(f"{outcome} in {counts[outcome]}" for outcome in ("faster", "slower") if counts[outcome])
    total = plural(len(rows), "setting")
    lead = f"B is {clear} of {total}." if clear else f"B is not clearly faster or slower in any of {total}."
    text = f"{lead} The median is {number(statistics.median(row.ratio.value for row in rows if row.ratio))}× A's speed."
    if drifting := counts["within drift"]:
        text += f" In {drifting}, they differ, but maybe by no more than the {DRIFT}× that two runs can drift apart."
    return text


def _cautions(a: Result, b: Result, changed: list[str], paired: int) -> list[str]:
    said = []
    if work := [
        name
        for name in changed
        if name not in TIMING_PARAMETERS and not isinstance(a.parameters.get(name) or b.parameters.get(name), list)
    ]:
        said.append(f"They differ in {', '.join(work)}, so settings of the same name may have done different work.")
    for side, result in (("A", a), ("B", b)):
        if busy := [f"“{name}”" for name in result.experiments if pairing.is_busy(result, name)]:
            said.append(
                f"Other programs ran beside {side} during {', '.join(busy)}, so no difference is claimed there."
            )
        if result.profile == "smoke":
            said.append(f"{side} is a smoke run, which only checks that everything runs.")
        if pairing.repeats_samples(result):
            said.append(f"{side}'s workers repeat each other's samples, so only one worker's share of them is counted.")
        if alone := sum(len(pairing.compared_points(result, name)) for name in result.experiments) - paired:
            said.append(f"Left out for want of a counterpart: {plural(alone, 'setting')} of {side}.")
    return said
