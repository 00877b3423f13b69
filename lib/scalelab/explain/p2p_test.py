"""Reads what the CUDA sample p2pBandwidthLatencyTest prints, and says whether P2P helps."""

import re
import statistics
from collections.abc import Sequence

from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Findings, Parts, quoted
from scalelab.results.words import number

MATRIX = (
    r"(?P<title>directional P2P=(?P<switch>Dis|En)abled Bandwidth.*)\s+D\\+D(?P<gpus>[ \t\d]+)\n"
    r"(?P<rows>(?:\s*\d+(?:[ \t]+\d+\.\d+)+[ \t]*(?:\n|$))+)"
)
FACTS = {"En": "p2p_gb_s", "Dis": "no_p2p_gb_s"}
SLOWER = 0.8


def read(text: str) -> Parts:
    """A test is its matrices up to the first that comes again. Copies one way are taken before those both ways."""
    way = "Uni" if "Unidirectional P2P=" in text else "Bi"
    tests: Parts = []
    for matrix in re.finditer(way + MATRIX, text):
        fact = FACTS[matrix["switch"]]
        above = text[: matrix.start()]
        line = above.count("\n") + 1
        gpus = len(matrix["gpus"].split())
        rates = list(map(float, re.findall(r"\d+\.\d+", matrix["rows"])))
        if len(rates) != gpus**2:
            raise Unreadable(f"The matrix on line {line} is cut short or damaged.")
        del rates[:: gpus + 1]  # the diagonal
        if not tests or fact in tests[-1].details:
            facts = {"gpus": gpus, "both_ways": way == "Bi", "pairs_without_p2p": _pairs_without_p2p(above)}
            tests.append(Evidence(kind="p2p-test", facts=dict.fromkeys(FACTS.values()) | facts))
        tests[-1].facts[fact] = statistics.median(rates) if rates else None
        tests[-1].details[fact] = rates
        tests[-1].quotes[fact] = quoted(line, way + matrix["title"])
    return tests


def _pairs_without_p2p(above: str) -> int:
    """By the lines that say so, or by the zeros of the connectivity matrix."""
    own = above.rpartition("directional P2P=")[2]
    zeros = re.findall(r"\d[ \t]+(?=0\b)", own.partition("Connectivity Matrix")[2])
    return max(own.count("CANNOT Access Peer"), len(zeros)) // 2


def _span(rates: Sequence[float]) -> str:
    ends = (number(rate, 2 if rate < 100 else 3) for rate in (min(rates), max(rates)))
    return f"{' to '.join(dict.fromkeys(ends))} GB/s"


def findings(evidence: Evidence) -> Findings:
    direct = evidence.details.get("p2p_gb_s", [])
    staged = evidence.details.get("no_p2p_gb_s", [])
    pairs = list(zip(direct, staged, strict=False))
    slow = [(with_it, without) for with_it, without in pairs if with_it < SLOWER * without]
    refused = evidence.facts["pairs_without_p2p"]
    name = "link-speed"
    remedy = ""
    speeds = [f"at {_span(rates)} {way} P2P" for way, rates in {"with": direct, "without": staged}.items() if rates]
    message = f"Copies run {', and '.join(speeds)}." if speeds else "The test found one GPU, so it timed no link."
    if slow:
        own, usual = map(_span, zip(*slow, strict=True))
        name = "slow-p2p"
        message = (
            f"Copies are slower with P2P ({own}) than without ({usual}), for {len(slow)} of {len(pairs)} ways "
            "between GPUs."
        )
        remedy = "Time the job with NCCL_P2P_DISABLE=1. PCIe ACS and the IOMMU are the usual causes, so check those."
    elif refused and pairs:
        name = "no-p2p"
        message = f"{refused} of {len(pairs) // 2} pairs of GPUs have no P2P. Copies run at {_span(direct)}."
        remedy = "That is normal for GeForce cards, and across CPU sockets. NCCL then copies through host memory."
    if evidence.facts["both_ways"]:
        message += " That counts both directions at once."
    yield evidence.finding(name, "problem" if slow else "info", message, remedy, *evidence.quotes)
