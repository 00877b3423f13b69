"""A whole result's verdict: a shipped study's own, or one that suits any study."""

from functools import partial
from importlib import import_module
from typing import Any

from scalelab.report.labels import QUANTITIES, statement
from scalelab.results.findings import busy_machine
from scalelab.results.format import Result
from scalelab.results.paths import STUDIES
from scalelab.results.stats import NotMeasured
from scalelab.results.words import prose, sentences

MOST_SENTENCES = 4


def shipped_name(study: str) -> str:
    """A copy called "my-batch-lr" still asks batch-lr's question."""
    return next((name for name in STUDIES if name in study), "")


def module_of(study: str) -> Any:
    """It has `answer`, which rests on the experiment `HEADLINE`, and as `EXPLAINED` its own figures."""
    name = shipped_name(study)
    return name and import_module(f"scalelab.studies.{name.replace('-', '_')}")


def has_own(result: Result) -> bool:
    return getattr(module_of(result.study), "HEADLINE", None) in result.experiments


def _general_answer(result: Result) -> str:
    """The first experiment's settings against the first one's name, or if all have that name, against the first."""
    points = next((each.points for each in result.experiments.values() if each.points), [])
    if not points:
        raise NotMeasured("It has no experiment.")
    baselines = [point for point in points if point.name == points[0].name]
    if baselines == points:
        baselines = points[:1]
    others = [point for point in points if point not in baselines and point.status != "skipped"]
    said = sentences(*(partial(statement, point, baselines, points) for point in others[-MOST_SENTENCES:]))
    return " ".join(said) or statement(points[0], [], points, QUANTITIES["samples_per_s"])


def verdict(result: Result) -> tuple[str, list[str]]:
    """The answer, and the reasons to doubt it, which are shown wherever it is."""
    cautions = [f"{each.message} {each.remedy}" for each in busy_machine(result.experiments, result.machine)]
    if result.profile == "smoke":
        cautions.append("The smoke profile only checks that everything runs. It is too short to answer the question.")
    if has_own(result):
        return module_of(result.study).answer(result), cautions
    return prose(partial(_general_answer, result)), cautions
