"""What topologies say."""

import math
from functools import cache
from itertools import combinations

from scalelab.answers.times import duration
from scalelab.explain.record import Evidence, Findings, Parts, listed
from scalelab.links.presets import PRESETS
from scalelab.results.findings import Finding, Quote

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
EXAMPLE_GRAD_GB = 0.4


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
