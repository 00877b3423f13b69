"""A whole result's verdict: a shipped study's own, or one that suits any study."""

from dataclasses import dataclass
from functools import partial
from html import escape
from importlib import import_module
from typing import Any

from scalelab.report import display
from scalelab.report.views import comparison
from scalelab.results import points as read
from scalelab.results.findings import Finding, busy_machine
from scalelab.results.format import Result
from scalelab.results.paths import STUDIES
from scalelab.results.stats import NotMeasured
from scalelab.results.words import Claim, claim, interval, prose, sentences

MOST_SENTENCES = 4


@dataclass(frozen=True)
class Verdict:
    answer: str
    cautions: list[str]  # reasons to doubt the answer, shown wherever it is
    claims: list[Claim]
    findings: list[Finding]


def shipped_name(study: str) -> str:
    """A copy called "my-batch-lr" still asks batch-lr's question."""
    return next((name for name in STUDIES if name in study), "")


def module_of(study: str) -> Any:
    """It has `answer`, the forum's `CLAIMS`, `FINDINGS`, and as `EXPLAINED` what it adds to each experiment."""
    return (name := shipped_name(study)) and import_module(f"scalelab.studies.{name.replace('-', '_')}")


def _general_answer(result: Result) -> str:
    """The first experiment's settings against the first one's name, or if all have that name, against the first."""
    if not (points := next((each.points for each in result.experiments.values() if each.points), [])):
        raise NotMeasured("It has no experiment.")
    if len(points) == 1:
        return f"“{points[0].name}” ran at {interval(read.samples_per_s(points[0]), ' samples per second')}"
    baselines = [point for point in points if point.name == points[0].name]
    baselines = points[:1] if baselines == points else baselines
    others = [point for point in points if point not in baselines and point.status != "skipped"]
    said = sentences(*(partial(comparison, point, baselines, points) for point in others[-MOST_SENTENCES:]))
    return " ".join(said) or "only one setting could run here"


def verdict(result: Result) -> Verdict:
    cautions = [f"{each.message} {each.remedy}" for each in busy_machine(result.experiments, result.machine)]
    if result.profile == "smoke":
        cautions.append("The smoke profile only checks that everything runs. It is too short to answer the question.")
    if not (study := module_of(result.study)):
        return Verdict(prose(partial(_general_answer, result)), cautions, [], [])
    claims = [claim(said, partial(judge, result)) for said, judge in study.CLAIMS.items()]
    return Verdict(
        study.answer(result),
        cautions,
        claims,
        [found for find in study.FINDINGS if (found := read.maybe(find, result))],
    )


def show(found: Verdict) -> None:
    parts = [
        display.box(found.answer, lead="Answer:"),
        *(display.box(text, display.AMBER, "Caution:") for text in found.cautions),
    ]
    parts += ["<h3>What the forum said</h3>"] if found.claims else []
    for each in found.claims:
        outcome = f"<strong>{each.outcome.capitalize()}.</strong>"
        parts.append(f"<p><em>{escape(each.said)}</em><br>{outcome} {escape(each.evidence)}</p>")
    display.show_html(
        "".join([*parts, *map(display.finding_html, found.findings)]), " ".join([found.answer, *found.cautions])
    )
