"""What differs between two results of one kind, in words."""

import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from scalelab.answers.times import duration, durations
from scalelab.causes import breakdown as causes
from scalelab.compare import pairing
from scalelab.compare.pairing import DRIFT, Row
from scalelab.diagnose import advice
from scalelab.results.format import Result
from scalelab.results.paths import STUDIES
from scalelab.results.words import interval, machine_line, number, plural, sentence, versus, workers_noun
from scalelab.studies.digests import changes, inputs
from scalelab.studies.verdicts import verdict


@dataclass(frozen=True)
class Summary:
    study: str
    answer: str
    cautions: list[str]
    overview: list[tuple[str, str, str]]  # what, in A and in B
    settings: list[Row]


def summarise(a: Result, b: Result) -> Summary:
    shared = [name for name in a.experiments if name in b.experiments]
    rows = [pairing.row((a, b), name, *pair) for name in shared for pair in pairing.pair_points((a, b), name)]
    changed = [name for name in a.parameters | b.parameters if a.parameters.get(name) != b.parameters.get(name)]
    ours, theirs = (
        _described(each) | {f"given {name}": _typed(each.parameters.get(name)) for name in changed} for each in (a, b)
    )
    overview = [(what, ours.get(what, "not measured"), theirs.get(what, "not measured")) for what in ours | theirs]
    answer = _of_diagnoses(a, b) if a.study == causes.STUDY else _of_settings(rows)
    return Summary(a.study, answer, _cautions(a, b, len(rows)), overview, rows)


def _typed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else "default" if value is None else str(value)


def _described(result: Result) -> dict[str, str]:
    facts = {"machine": machine_line(result.machine), "measured": result.measured_at}
    if not any(each.points for each in result.experiments.values()):
        raise ValueError("it holds no experiment")
    if result.study != causes.STUDY:
        return facts | {"profile": result.profile, "answer": verdict(result)[0]}
    found = causes.breakdown(result)
    facts |= {"verdict": found.verdict, "workers": workers_noun(found.top), "step": duration(found.step_s)}
    if found.speedup and found.efficiency:
        facts |= {"speed-up": interval(found.speedup, "×"), "efficiency": interval(found.efficiency.scaled(100), "%")}
    if found.input_share:
        facts["data loading"] = interval(found.input_share.scaled(100), "%")
    if found.baseline and not found.busy:
        facts |= {f"{cause.id} adds": durations(cause.seconds, found.step_s) for cause in found.causes}
    faults = [finding.id for finding in advice.findings(found, result) if finding.severity != "info"]
    return facts | {"findings": ", ".join(faults) or "none"}


def _of_diagnoses(a: Result, b: Result) -> str:
    before, after = causes.breakdown(a), causes.breakdown(b)
    row = pairing.row((a, b), causes.EXPERIMENT, before.top, after.top)
    ours, theirs = (f" on {plural(each.top.workers, 'worker')}" for each in (before, after))
    first, second = ("A", "B") if ours == theirs else (f"A{ours}", f"B{theirs}")
    speed = f"B had {interval(row.ratio, '×')} the speed of A." if row.ratio else ""
    if row.ratio and row.outcome in ("faster", "slower"):
        lead = f"{second} is {row.outcome} than {first}."
        speed = sentence(versus(f"B on {workers_noun(after.top)}", f"A on {workers_noun(before.top)}", row.ratio, True))
    elif row.ratio and row.outcome == "may be drift":
        lead = f"{second} looks {'faster' if row.ratio.value > 1 else 'slower'} than {first}, but that may be drift."
    else:
        lead = "We cannot tell which is faster."
    change = (
        f"stays {after.verdict}"
        if before.verdict == after.verdict
        else f"goes from {before.verdict} to {after.verdict}"
    )
    return " ".join(filter(None, [lead, speed, row.note, _other_job(a, b), f"The verdict {change}."]))


def _other_job(a: Result, b: Result) -> str:
    """A diagnosis stores no arguments, so these are the only signs that two did not train the same thing."""
    ours, theirs = (each.experiments[causes.EXPERIMENT] for each in (a, b))
    signs = {
        "the scripts' names differ": a.parameters.get("script") != b.parameters.get("script"),
        "the models' sizes differ": ours.facts.get("grad_bytes") != theirs.facts.get("grad_bytes"),
        "without a DataLoader, samples were counted along the input's first axis": any(
            "no-loader" in each.notes for each in (ours, theirs)
        ),
    }
    seen = [sign for sign, holds in signs.items() if holds]
    return f"Check that a sample is the same work in both: {'; '.join(seen)}." if seen else ""


def _of_settings(rows: list[Row]) -> str:
    counts, fair = Counter(row.outcome for row in rows), [row.ratio.value for row in rows if row.ratio and not row.note]
    if fair:
        clear = " and ".join(f"{outcome} in {counts[outcome]}" for outcome in ("faster", "slower") if counts[outcome])
        total = plural(len(fair), "comparable setting")
        said = [
            f"B is {clear} of {total}." if clear else f"B is not clearly faster or slower in any of {total}.",
            f"The median is {number(statistics.median(fair))}× A's speed.",
        ]
    else:
        said = ["We cannot tell which is faster.", "No setting can be fairly compared."]
    if drifting := counts["may be drift"]:
        said.append(f"In {drifting}, they differ, but maybe only by the {DRIFT}× that two runs can drift apart.")
    if other := counts["different work"]:
        said.append(f"In {plural(other, 'setting')}, they did different work: measure both with the same parameters.")
    return " ".join(said)


def _cautions(a: Result, b: Result, paired: int) -> list[str]:
    said = []
    if a.study not in (*STUDIES, causes.STUDY):
        said.append("A result names only the class of your model, so check that both timed the same one.")
    for name, theirs in b.experiments.items():
        code = theirs.notes.get("source", ""), inputs(theirs).digests
        if name in a.experiments and (changed := changes(a.experiments[name], *code, a.parameters)):
            said.append(f"In “{name}”, {', '.join(changed)} changed from A to B. Check that a sample is the same work.")
    if a.study == "interconnect" and not (a.parameters.get("link_mbit_s") and b.parameters.get("link_mbit_s")):
        said.append("Each run chooses its own link rates, and only equal ones are paired. -p link_mbit_s fixes them.")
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
