"""What a table of nccl-tests says of the link."""

import re

from scalelab.answers.times import duration
from scalelab.explain.record import Evidence, Facts, Findings
from scalelab.explain.topology_findings import EXAMPLE_GRAD_GB, is_all_nvlink
from scalelab.links.nccl_tests import FULL_RATE_BYTES, RUN_TESTS
from scalelab.links.presets import PRESETS
from scalelab.results.findings import Finding, Severity
from scalelab.results.words import number, size

SLOW_GB_S = 5  # below PCIe 3's usual rate
SLOW_NVLINK_GB_S = 15  # below one lane's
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
    below_its_hardware = _below_its_hardware(facts) if busbw else ""
    if largest_bytes < FULL_RATE_BYTES or not busbw:
        message += " A small message, or one rank alone, does not show the link's bandwidth."
        remedy = RUN_TESTS
    elif nvlinked and facts["hosts"] == 1 and busbw < SLOW_NVLINK_GB_S and is_all_nvlink(nvlinked):
        message += " The topology shows NVLink, which is far faster."
        severity = "problem"
        quotes += nvlinked.cite("0")
    elif below_its_hardware:
        message += below_its_hardware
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
