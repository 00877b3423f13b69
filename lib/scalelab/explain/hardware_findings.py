"""What topologies and nccl-tests tables say."""

import math
from functools import cache
from itertools import combinations

from scalelab.answers.times import duration
from scalelab.explain.record import Evidence, Findings, Parts, listed
from scalelab.links.nccl_tests import FULL_RATE_BYTES, RUN_TESTS
from scalelab.results.findings import Finding, Severity
from scalelab.results.link import PRESETS
from scalelab.results.words import number, size

# From the slowest path to the fastest. NVLink comes after these, by its number of lanes.
PATHS = {
    "SOC": "the link between CPU sockets",
    "SYS": "the link between CPU sockets",
    "NODE": "two PCIe host bridges",
    "PHB": "a PCIe host bridge",
    "PXB": "several PCIe switches",
    "PIX": "one PCIe switch",
    "C2C": "a chip-to-chip link",
}
MOST_COMBINATIONS = 20_000
SLOW_GB_S, SLOW_NVLINK_GB_S = 5, 15  # below PCIe 3's usual rate, and below one lane of NVLink's
EXAMPLE_GRAD_GB = 0.4


@cache
def speed_rank(link: str) -> int:
    return len(PATHS) + int(link[2:]) if link.startswith("NV") else list(PATHS).index(link)


def _path(link: str) -> str:
    return f"{PATHS.get(link, 'NVLink')} ({link})"


def nvlinks(topology: Evidence) -> int:
    """The pairs of GPUs that have one."""
    return sum(count for link, count in topology.facts["links"].items() if "NV" in link)


def is_all_nvlink(topology: Evidence) -> bool:
    return all("NV" in link for link in topology.facts["links"])


def nvlinked(topologies: Parts) -> Evidence | None:
    """The topology, if there is just one and it has NVLink. Of several, we cannot tell which is the job's."""
    alike = len({str(each.details) for each in topologies}) == 1
    return topologies[0] if alike and nvlinks(topologies[0]) else None


def _best_group(matrix: list[list[str]], count: int) -> str:
    """The GPUs whose slowest link is fastest, since a ring goes at that pace. Ties go to the better other links."""
    links = {
        group: sorted((matrix[a][b] for a, b in combinations(group, 2)), key=speed_rank)
        for group in combinations(range(len(matrix)), count)
    }
    best = max(links, key=lambda group: list(map(speed_rank, links[group])))
    return f"{','.join(map(str, best))} for {count} (at worst {links[best][0]})"


def _no_nvlink(evidence: Evidence, slowest: str) -> Finding:
    slow_s, fast_s = (duration(EXAMPLE_GRAD_GB / PRESETS[name][0]) for name in ("pcie4", "nvlink-a100"))
    message = (
        f"These {evidence.facts['gpus']} GPUs have no NVLink, and exchange data over PCIe, at worst through "
        f"{_path(slowest)}. Between two GPUs, an all-reduce of 100 million float32 gradients takes at least {slow_s} "
        f"on PCIe 4. On an A100's NVLink it takes {fast_s}. Both are modelled. That matters if a step is short."
    )
    remedy = (
        "Exchange less often, with a larger per-GPU batch or with no_sync() while accumulating, and prefer DDP to "
        "sharding. Explain the output of nccl-tests for this machine's real figure."
    )
    return evidence.finding("no-nvlink", "info", message, remedy, "0")


def topology(evidence: Evidence) -> Findings:
    matrix = evidence.details["matrix"]
    links = evidence.facts["links"]
    gpus = len(matrix)
    if not links:
        yield evidence.finding(
            "even-topology", "info", "There is one GPU, so the choice of GPUs does not matter.", "", "0"
        )
        return
    slowest = min(links, key=speed_rank)
    if not nvlinks(evidence) and "C2C" not in links:
        yield _no_nvlink(evidence, slowest)
    if len(links) == 1:
        so = (
            ". GPUs of one NUMA node may still be closer"
            if "SYS" in links
            else ", so the choice of GPUs does not matter"
        )
        message = f"All {gpus} GPUs are connected the same way, through {_path(slowest)}{so}."
        yield evidence.finding("even-topology", "info", message, "", "0")
        return
    pairs = [f"{a}–{b}" for a, b in combinations(range(gpus), 2) if matrix[a][b] == slowest]
    message = (
        f"The slowest {len(pairs)} of {math.comb(gpus, 2)} pairs of GPUs ({listed(pairs, 6)}) "
        f"go through {_path(slowest)}."
    )
    groups = [_best_group(matrix, count) for count in (2, 4, 8) if 1 < math.comb(gpus, count) <= MOST_COMBINATIONS]
    remedy = f"With CUDA_DEVICE_ORDER=PCI_BUS_ID, set CUDA_VISIBLE_DEVICES to {', or '.join(groups)}."
    yield evidence.finding("slow-pairs", "info", message, remedy if groups else "", pairs[0].partition("–")[0])


def nccl_tests(evidence: Evidence, nvlinked: Evidence | None) -> Findings:
    facts = evidence.facts
    largest_bytes = facts["largest_row"]["bytes"]
    busbw = facts["busbw_gb_s"]
    message = f"The bus bandwidth is {number(busbw)} GB/s for a message of {size(largest_bytes)}."
    remedy = "Run it with NCCL_DEBUG=INFO, and explain that log, to see the transport."
    quotes = evidence.cite("largest")
    severity: Severity = "info"
    if largest_bytes < FULL_RATE_BYTES:
        message += " That size is too small to show the link's bandwidth."
        remedy = RUN_TESTS
    elif not busbw:
        message += " One rank uses no link."
        remedy = RUN_TESTS
    elif nvlinked and facts["hosts"] == 1 and busbw < SLOW_NVLINK_GB_S and is_all_nvlink(nvlinked):
        message += " The topology shows NVLink, which is far faster."
        severity = "problem"
        quotes += nvlinked.cite("0")
    elif busbw < SLOW_GB_S:
        message += " That is slow: even PCIe 3 is usually faster."
        severity = "warning"
    else:
        remedy = ""
    if remedy != RUN_TESTS and facts["collective"] in (None, "all_reduce"):
        message += (
            f" An all-reduce of 100 million float32 gradients would take {duration(EXAMPLE_GRAD_GB / busbw)} on two "
            "workers. On more workers it takes up to twice as long."
        )
    latency_us = facts["latency_us"]
    message += (
        f" The latency is {number(latency_us)} µs." if latency_us else " No message is small enough to show latency."
    )
    if facts["tables"] > 1:
        first = "all-reduce" if facts["collective"] == "all_reduce" else "one"
        message += f" The file holds {facts['tables']} tables, and this is its first {first}."
    yield Finding("link-speed" if severity == "info" else "slow-link", severity, message, remedy, quotes=quotes)
    if "wrong" in evidence.quotes:
        remedy = "Do not train on this link. Try NCCL_P2P_DISABLE=1, and check PCIe ACS and the IOMMU."
        yield evidence.finding("wrong-sums", "problem", "nccl-tests got wrong results.", remedy, "wrong")
