"""Reads what the CUDA sample p2pBandwidthLatencyTest prints, and says whether P2P helps."""

import re
import statistics
from collections.abc import Iterator, Sequence

from scalelab.explain.record import Evidence, Findings, quoted
from scalelab.results.words import number

MATRIX = (
    r"((?:Uni|Bi)directional P2P=(?:Dis|En))abled Bandwidth[^\n]*\s+D\\+D([ \t\d]+)\n"
    r"((?:\s*\d+(?:[ \t]+\d+\.\d+)+[ \t]*(?:\n|$))+)"
)
SLOWER = 0.8
FASTER = 1.15
Matrices = dict[str, re.Match[str]]  # by their titles


def read(text: str) -> Iterator[Evidence]:
    """A run is its matrices up to the first that comes again."""
    runs: list[Matrices] = [{}]
    for each in re.finditer(MATRIX, text):
        if each[1] in runs[-1]:
            runs.append({})
        runs[-1][each[1]] = each
    for run in filter(None, runs):
        yield from _run(run)


def _run(run: Matrices) -> Iterator[Evidence]:
    names = "".join(run)
    way = "Bi" if names.count("Bi") > names.count("Uni") else "Uni"
    first = next(iter(run.values()))
    above = first.string[: first.start()].rpartition("directional P2P=")[2]
    zeros = len(re.findall(r"\d[ \t]+(?=0\b)", above.partition("Connectivity Matrix")[2]))
    refused = max(above.count("CANNOT Access Peer"), zeros) // 2
    facts = {"p2p_gb_s": None, "no_p2p_gb_s": None, "both_ways": way == "Bi", "pairs_without_p2p": refused}
    evidence = Evidence(kind="p2p-test", facts=facts)
    for switch, name in (("En", "p2p_gb_s"), ("Dis", "no_p2p_gb_s")):
        found = run.get(f"{way}directional P2P={switch}")
        if found:
            line = found.string.count("\n", 0, found.start()) + 1
            gpus = len(found[2].split())
            cells = re.findall(r"\d+\.\d+", found[3])
            if len(cells) != gpus**2:
                yield Evidence(kind="unknown", error=f"The matrix on line {line} is cut short or damaged.")
                continue
            del cells[:: gpus + 1]  # the diagonal
            rates = list(map(float, cells))
            evidence.facts |= {"gpus": gpus, name: statistics.median(rates) if rates else None}
            evidence.details[name] = rates
            evidence.quotes[name] = quoted(line, found[0].partition("\n")[0])
    if evidence.quotes:
        yield evidence


def _span(rates: Sequence[float]) -> str:
    ends = (number(rate, 2 if rate < 100 else 3) for rate in (min(rates), max(rates)))
    return f"{' to '.join(dict.fromkeys(ends))} GB/s"


def findings(evidence: Evidence) -> Findings:
    direct = evidence.details.get("p2p_gb_s", [])
    staged = evidence.details.get("no_p2p_gb_s", [])
    pairs = list(zip(direct, staged, strict=False))
    slow = [(with_it, without) for with_it, without in pairs if with_it < SLOWER * without]
    name = "link-speed"
    remedy = ""
    if not direct + staged:
        message = "The test found one GPU, so it timed no link."
    elif not pairs:
        message = f"Copies between GPUs run at {_span(direct + staged)} {'with' if direct else 'without'} P2P."
    elif slow:
        own, usual = map(_span, zip(*slow, strict=True))
        some = f", for {len(slow)} of {len(pairs)} ways between GPUs" if slow != pairs else ""
        name = "slow-p2p"
        message = f"Copies are slower with P2P ({own}) than without ({usual}){some}."
        remedy = "Time the job with NCCL_P2P_DISABLE=1. PCIe ACS and the IOMMU are the usual causes, so check those."
    elif refused := evidence.facts["pairs_without_p2p"]:
        name = "no-p2p"
        message = f"{refused} of {len(pairs) // 2} pairs of GPUs have no P2P. Copies run at {_span(direct)}."
        remedy = "That is normal for GeForce cards, and across CPU sockets. NCCL then copies through host memory."
    elif statistics.median(direct) > FASTER * statistics.median(staged):
        message = f"Copies are faster with P2P ({_span(direct)}) than without ({_span(staged)})."
    else:
        message = f"Copies are about as fast with P2P ({_span(direct)}) as without ({_span(staged)})."
    if evidence.facts["both_ways"]:
        message += " That counts both directions at once."
    yield evidence.finding(name, "problem" if slow else "info", message, remedy, *evidence.quotes)
