"""What differs between two results of one kind, in words."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from scalelab.answers.times import duration, durations
from scalelab.causes.breakdown import EXPERIMENT, STUDY, Breakdown
from scalelab.compare.pairing import Pair, compared_points, pairs
from scalelab.compare.rows import DRIFT, Row, judge, repeats_samples
from scalelab.results.findings import busy_machine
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
    overview: dict[str, dict[str, str]]  # by what it tells, and then by side
    settings: list[Row]


def summarise(a: Result, b: Result) -> Summary:
    rows = [judge(a, b, name, pair) for name in a.experiments if name in b.experiments for pair in pairs((a, b), name)]
    ours, theirs = map(_described, (a, b))
    overview = {
        what: {"a": ours.get(what, "not measured"), "b": theirs.get(what, "not measured")} for what in ours | theirs
    }
    for name in a.parameters | b.parameters:
        before, after = (result.parameters.get(name, "default") for result in (a, b))
        if before != after:
            overview[f"given {name}"] = {"a": str(before), "b": str(after)}
    answer = _of_diagnoses(a, b) if a.study == STUDY else _of_settings(rows)
    return Summary(a.study, " ".join(filter(None, answer)), list(_cautions(a, b, len(rows))), overview, rows)


def _described(result: Result) -> dict[str, str]:
    if not any(experiment.points for experiment in result.experiments.values()):
        raise ValueError("it holds no experiment")
    facts = {"machine": machine_line(result.machine), "measured": result.measured_at}
    if result.study != STUDY:
        return facts | {"profile": result.profile, "answer": verdict(result)[0]}
    breakdown = Breakdown(result)
    facts |= {"verdict": breakdown.verdict, "workers": workers_noun(breakdown.top), "step": duration(breakdown.step_s)}
    if breakdown.speedup:
        facts["speed-up"] = interval(breakdown.speedup, "×")
    if breakdown.input_share:
        facts["data loading"] = interval(breakdown.input_share.scaled(100), "%")
    if breakdown.baseline and not breakdown.busy:
        facts |= {f"{name} adds": durations(seconds, breakdown.step_s) for name, seconds in breakdown.causes.items()}
    return facts


def _of_diagnoses(a: Result, b: Result) -> Iterator[str]:
    before, after = map(Breakdown, (a, b))
    row = judge(a, b, EXPERIMENT, Pair("", before.top, after.top))
    first = f"A on {workers_noun(before.top)}"
    second = f"B on {workers_noun(after.top)}"
    if row.ratio and row.outcome in ("faster", "slower"):
        yield sentence(versus(second, first, row.ratio, headline=True))
    else:
        yield "The difference may be drift." if row.outcome == "may be drift" else "We cannot tell which is faster."
        yield f"{second} had {interval(row.ratio, '×')} the speed of {first}." if row.ratio else ""
    yield row.note

    # A diagnosis stores no arguments, so these are the only signs that two did not train the same thing.
    signs = {
        "the scripts' names differ": a.parameters.get("script") != b.parameters.get("script"),
        "the models' sizes differ": before.facts.grad_bytes != after.facts.grad_bytes,
        "without a DataLoader, samples were counted along the first axis": (
            before.facts.no_loader or after.facts.no_loader
        ),
    }
    seen = "; ".join(filter(signs.get, signs))
    if seen:
        yield f"Check that a sample is the same work in both: {seen}."
    if before.verdict == after.verdict:
        yield f"The verdict stays {after.verdict}."
    else:
        yield f"The verdict goes from {before.verdict} to {after.verdict}."


def _of_settings(rows: list[Row]) -> Iterator[str]:
    counts = Counter(row.outcome for row in rows)
    fair = [row.ratio.value for row in rows if row.ratio and not row.note]
    if fair:
        clear = " and ".join(f"{outcome} in {counts[outcome]}" for outcome in ("faster", "slower") if counts[outcome])
        yield f"B is {clear or 'not clearly faster or slower in any'} of {plural(len(fair), 'comparable setting')}."
        yield f"The median is {number(statistics.median(fair))}× A's speed."
    else:
        yield "We cannot tell which is faster. No setting can be fairly compared."
    drifting = counts["may be drift"]
    if drifting:
        yield f"In {drifting}, they differ, but maybe only by the {DRIFT}× that two runs can drift apart."
    other = counts["different work"]
    if other:
        yield f"In {plural(other, 'setting')}, they did different work: measure both with the same parameters."


def _cautions(a: Result, b: Result, paired: int) -> Iterator[str]:
    if a.study not in (*STUDIES, STUDY):
        yield "A result names only the class of your model, so check that both timed the same one."
    for name, theirs in b.experiments.items():
        code = theirs.notes.get("source", ""), inputs(theirs).digests
        changed = changes(a.experiments[name], *code, a.parameters) if name in a.experiments else []
        if changed:
            yield f"In “{name}”, {', '.join(changed)} changed from A to B. Check that a sample is the same work."
    if a.study == "interconnect" and not (a.parameters.get("link_mbit_s") and b.parameters.get("link_mbit_s")):
        yield "Each run chooses its own link rates, and only equal ones are paired. -p link_mbit_s fixes them."
    for side, result in (("A", a), ("B", b)):
        for finding in busy_machine(result.experiments, result.machine):
            yield f"{side}: {finding.message} No difference is claimed there."
        if result.profile == "smoke":
            yield f"{side} is a smoke run, which only checks that everything runs."
        if repeats_samples(result):
            yield f"{side}'s workers repeat each other's samples, so only one worker's share of them is counted."
        alone = sum(len(compared_points(result, name)) for name in result.experiments) - paired
        if alone:
            yield f"Left out for want of a counterpart: {plural(alone, 'setting')} of {side}."
