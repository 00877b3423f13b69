"""A whole result's verdict."""

from dataclasses import dataclass

from scalelab.results.findings import Finding, busy_machine
from scalelab.results.format import Result
from scalelab.results.words import Claim
from scalelab.studies.catalog import module_of


@dataclass(frozen=True)
class Verdict:
    answer: str
    cautions: list[str]  # reasons to doubt the answer, shown wherever it is
    claims: list[Claim]
    findings: list[Finding]


def verdict(result: Result) -> Verdict:
    study, busy = module_of(result.study, "analysis"), busy_machine(result.experiments, result.machine)
    cautions = [f"{finding.message} {finding.remedy}" for finding in busy]
    if result.profile == "smoke":
        cautions.append("The smoke profile only checks that everything runs. It is too short to answer the question.")
    return Verdict(study.answer(result), cautions, study.claims(result), busy + study.findings(result))
