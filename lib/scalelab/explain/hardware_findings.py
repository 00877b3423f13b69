"""What topologies and nccl-tests tables say."""

import math
import re
from functools import cache
from itertools import combinations

from scalelab.answers.times import duration
from scalelab.explain.record import Evidence, Facts, Findings, Parts, listed
from scalelab.links.nccl_tests import FULL_RATE_BYTES, RUN_TESTS
from scalelab.links.presets import PRESETS
from scalelab.results.findings import Finding, Quote, Severity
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
SLOW_GB_S = 5  # below PCIe 3's usual rate
SLOW_NVLINK_GB_S = 15  # below one lane's
EXAMPLE_GRAD_GB = 0.4
CLIFF = 0.5  # of the best rate at a smaller size
FULL_NVLINK_BYTES = 2**27
# By the name of a card that always has NVLink: that, and the network that a node of eight is usually sold with.
USUAL_LINKS = {
    r"H100 (?:80GB HBM3|SXM)|\bH200\b(?! NVL)": ("nvlink-h100", "ib-8x400g"),
    r"A100-SXM": ("nvlink-a100", "ib-8x200g"),
    r"V100-SXM": ("nvlink-v100", "ib-100g"),
}
FIND_CLIFF = (
    "NCCL changes its algorithm and protocol with the size: run it again with NCCL_ALGO=Ring, and with NCCL_ALGO=Tree. "
    "Between machines, a network that drops packets under load does this too, such as RoCE without flow control."
)


@cache
def speed_rank(link: str) -> int:
    return len(PATHS) + int(link[2:]) if link.startswith("NV") else list(PATHS).index(link)


def is_all_nvlink(topology: Evidence) -> bool:
    return all("NV" in link for link in topology.facts["links"])


def nvlinked(topologies: Parts) -> Evidence | None:
    """The topology, if there is just one and it has NVLink. Of several, we cannot tell which is the job's."""
    alike = len({str(each.details) for each in topologies}) == 1
    return topologies[0] if alike and "NV" in str(topologies[0].details) else None


def _best_group(matrix: list[list[str]], count: int) -> str:
    """The GPUs whose slowest link is fastest, since a ring goes at that pace. Ties go to the better other links."""
    links = {
        group: sorted((matrix[a][b] for a, b in combinations(group, 2)), key=speed_rank)
        for group in combinations(range(len(matrix)), count)
    }
    best = max(links, key=lambda group: list(map(speed_rank, links[group])))
    return f"{','.join(map(str, best))} for {count} (at worst {links[best][0]})"


def _topology(topology: Evidence) -> Findings:
    matrix = topology.details["matrix"]
    links = topology.facts["links"]
    gpus = len(matrix)
    if not links:
        yield topology.finding("even-topology", "info", "There is one GPU, so the choice does not matter.", "", "0")
        return
    slowest = min(links, key=speed_rank)
    path = f"{PATHS.get(slowest, 'NVLink')} ({slowest})"
    if max(map(speed_rank, links)) < speed_rank("C2C"):
        slow, fast = (duration(EXAMPLE_GRAD_GB / PRESETS[name].gbytes_s) for name in ("pcie4", "nvlink-a100"))
        message = (
            f"These {gpus} GPUs have no NVLink, and exchange data over PCIe, at worst through {path}. Between two "
            f"GPUs, an all-reduce of 100 million float32 gradients takes at least {slow} on PCIe 4. On an A100's "
            f"NVLink it takes {fast}. Both are modelled. That matters if a step is short."
        )
        remedy = (
            "Exchange less often, with a larger per-GPU batch or with no_sync() while accumulating, and prefer DDP to "
            "sharding. Explain the output of nccl-tests for this machine's real figure."
        )
        yield topology.finding("no-nvlink", "info", message, remedy, "0")
    if len(links) == 1:
        choice = (
            ". GPUs of one NUMA node may still be closer"
            if "SYS" in links
            else ", so the choice of GPUs does not matter"
        )
        message = f"All {gpus} GPUs are connected the same way, through {path}{choice}."
        yield topology.finding("even-topology", "info", message, "", "0")
        return
    pairs = [f"{a}–{b}" for a, b in combinations(range(gpus), 2) if matrix[a][b] == slowest]
    message = f"The slowest {len(pairs)} of {math.comb(gpus, 2)} pairs of GPUs ({listed(pairs, 6)}) go through {path}."
    groups = [_best_group(matrix, count) for count in (2, 4, 8) if 1 < math.comb(gpus, count) <= MOST_COMBINATIONS]
    remedy = f"With CUDA_DEVICE_ORDER=PCI_BUS_ID, set CUDA_VISIBLE_DEVICES to {', or '.join(groups)}."
    yield topology.finding("slow-pairs", "info", message, remedy if groups else "", pairs[0].partition("–")[0])


def topologies(parts: Parts, quoted: set[Quote]) -> Findings:
    """One that strengthened another finding, and so is `quoted`, needs none of its own."""
    names = sorted({each.name for each in parts})
    if len(parts) > len(names):
        message = f"{', '.join(names)}: there are {len(parts)} topologies, read as different machines."
        yield Finding("several-machines", "info", message, "")
    for each in parts:
        if quoted.isdisjoint(each.cite("0")):
            yield from _topology(each)


def _cliff(evidence: Evidence) -> Findings:
    """A dip that larger messages recover from is none, and one slow row may be chance."""
    busbw = {size_bytes: gb_s for size_bytes, _, _, gb_s in evidence.details["rows"]}
    best = max(busbw, key=busbw.__getitem__)
    last_good = max(each for each in busbw if busbw[each] >= CLIFF * busbw[best])
    beyond = [each for each in busbw if each > last_good]
    if len(beyond) > 1:
        message = (
            f"The bandwidth collapses as messages grow: {number(busbw[best])} GB/s at {size(best)}, and at most "
            f"{number(max(map(busbw.__getitem__, beyond)), 2)} GB/s from {size(beyond[0])} on."
        )
        yield evidence.finding("bandwidth-cliff", "problem", message, FIND_CLIFF, "largest")


def _below_its_hardware(facts: Facts) -> str:
    """Fewer GPUs may have fewer of NVLink's lanes between them, so they are allowed more."""
    is_ring = facts["collective"] in (None, "all_reduce", "all_gather", "reduce_scatter")
    for card, (within, between) in USUAL_LINKS.items():
        if is_ring and re.search(card, facts.get("card") or "") and facts["largest_row"]["bytes"] >= FULL_NVLINK_BYTES:
            usual = PRESETS[within if facts["hosts"] == 1 else between].gbytes_s
            if facts["hosts"] == 1 and facts["busbw_gb_s"] < usual * min(8, facts["ranks"]) / 20:
                return f" That is far below this hardware: eight of these GPUs reach {number(usual)} GB/s over NVLink."
            if facts["ranks"] == 8 * facts["hosts"] > 8 and facts["busbw_gb_s"] < usual / 4:
                return f" That is far below the {number(usual)} GB/s of such nodes with their usual network, {between}."
    return ""


def nccl_tests(evidence: Evidence, nvlinked: Evidence | None) -> Findings:
    facts = evidence.facts
    yield from _cliff(evidence)
    largest_bytes = facts["largest_row"]["bytes"]
    busbw = facts["busbw_gb_s"]
    message = f"The bus bandwidth is {number(busbw)} GB/s for a message of {size(largest_bytes)}."
    remedy = "Run it with NCCL_DEBUG=INFO, and explain that log, to see the transport."
    quotes = evidence.cite("largest")
    severity: Severity = "info"
    if largest_bytes < FULL_RATE_BYTES or not busbw:
        message += " A small message, or one rank alone, does not show the link's bandwidth."
        remedy = RUN_TESTS
    elif nvlinked and facts["hosts"] == 1 and busbw < SLOW_NVLINK_GB_S and is_all_nvlink(nvlinked):
        message += " The topology shows NVLink, which is far faster."
        severity = "problem"
        quotes += nvlinked.cite("0")
    elif _below_its_hardware(facts):
        message += _below_its_hardware(facts)
        severity = "problem" if facts["hosts"] == 1 else "warning"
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
    if facts["latency_us"]:
        message += f" The latency is {number(facts['latency_us'])} µs."
    if facts["tables"] > 1:
        message += f" Of the file's {facts['tables']} tables, this is the first all-reduce, or else the first."
    yield Finding("link-speed" if severity == "info" else "slow-link", severity, message, remedy, quotes=quotes)
    if "wrong" in evidence.quotes:
        remedy = "Do not train on this link. Try NCCL_P2P_DISABLE=1, and check PCIe ACS and the IOMMU."
        yield evidence.finding("wrong-sums", "problem", "nccl-tests got wrong results.", remedy, "wrong")
