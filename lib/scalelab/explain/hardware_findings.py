"""What topologies, nccl-tests tables and GPU logs say."""

import math
from collections.abc import Iterator
from itertools import combinations

from scalelab.answers.times import duration
from scalelab.explain.record import Evidence, cite
from scalelab.results.findings import Finding, Severity
from scalelab.results.words import number, plural, size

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
FULL_RATE_BYTES = 16 * 2**20  # a smaller message does not reach a link's bandwidth
SLOW_GB_S, SLOW_NVLINK_GB_S = 5, 15  # below PCIe 3's usual rate, and below one lane of NVLink's
EXAMPLE_GRAD_BYTES = 400e6
IDLE_SHARE, DIPPING_SHARE, FEWEST_DIPS, LOW_PCT = 0.05, 0.2, 4, 60
FEWEST_BUSY = 20  # readings; fewer may be a start-up
RUN_TESTS = "Run all_reduce_perf -b 8 -e 1G -f 2 -g GPUS, with two or more."
QUERY = "nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1"


def speed_rank(link: str) -> int:
    return len(PATHS) + int(link[2:]) if link.startswith("NV") else list(PATHS).index(link)


def _path(link: str) -> str:
    return f"{PATHS.get(link, 'NVLink')} ({link})"


def best_group(matrix: list[list[str]], count: int) -> tuple[int, ...]:
    """The GPUs whose slowest link is fastest, since a ring goes at that pace. Ties go to the better other links."""
    ranks = {(a, b): speed_rank(matrix[a][b]) for a, b in combinations(range(len(matrix)), 2)}
    return max(
        combinations(range(len(matrix)), count),
        key=lambda group: sorted(map(ranks.__getitem__, combinations(group, 2))),
    )


def topology(evidence: Evidence) -> Iterator[Finding]:
    matrix, links, gpus = evidence.details["matrix"], evidence.facts["links"], evidence.facts["gpus"]
    if len(links) < 2:
        how = (
            f"All {gpus} GPUs are connected the same way, through {_path(next(iter(links)))}"
            if links
            else "There is one GPU"
        )
        yield Finding(
            "even-topology", "info", f"{how}, so the choice of GPUs does not matter.", "", quotes=cite(evidence, "0")
        )
        return
    slowest = min(links, key=speed_rank)
    pairs = [(a, b) for a, b in combinations(range(gpus), 2) if matrix[a][b] == slowest]
    named = ", ".join(f"{a}–{b}" for a, b in pairs[:6]) + (", …" if len(pairs) > 6 else "")
    message = f"The slowest {len(pairs)} of {sum(links.values())} pairs of GPUs ({named}) go through {_path(slowest)}."
    groups = [
        f"{','.join(map(str, group))} for {count} (at worst "
        f"{min((matrix[a][b] for a, b in combinations(group, 2)), key=speed_rank)})"
        for count in (2, 4, 8)
        if count < gpus and math.comb(gpus, count) <= MOST_COMBINATIONS and (group := best_group(matrix, count))
    ]
    remedy = f"With CUDA_DEVICE_ORDER=PCI_BUS_ID, set CUDA_VISIBLE_DEVICES to {', or '.join(groups)}."
    yield Finding("slow-pairs", "info", message, remedy if groups else "", quotes=cite(evidence, str(pairs[0][0])))


def nccl_tests(evidence: Evidence, nvlinked: Evidence | None) -> Iterator[Finding]:
    facts, largest_bytes = evidence.facts, evidence.facts["largest_row"]["bytes"]
    busbw, quotes, remedy = facts["busbw_gb_s"], cite(evidence, "largest"), ""
    message = f"The bus bandwidth is {number(busbw)} GB/s for a message of {size(largest_bytes)}."
    name, severity = "link-speed", "info"
    if largest_bytes < FULL_RATE_BYTES or not busbw:
        too_small = largest_bytes < FULL_RATE_BYTES
        message += " That size is too small to show the link's bandwidth." if too_small else " One rank uses no link."
        remedy = RUN_TESTS
    else:
        if (
            nvlinked
            and facts["hosts"] == 1
            and busbw < SLOW_NVLINK_GB_S
            and all(each.startswith("NV") for each in nvlinked.facts["links"])
        ):
            name, severity, quotes = "slow-link", "problem", quotes + cite(nvlinked, "0")
            message += " The topology shows NVLink, which is far faster."
        elif busbw < SLOW_GB_S:
            name, severity = "slow-link", "warning"
            message += " That is slow: even PCIe 3 is usually faster."
        if facts["collective"] in (None, "all_reduce"):
            example = duration(EXAMPLE_GRAD_BYTES / busbw / 1e9)
            message += f" An all-reduce of 100 million float32 gradients would take {example} on two workers."
            message += " On more workers it takes up to twice as long."
        remedy = (
            "Run it with NCCL_DEBUG=INFO, and explain that log, to see the transport." if name == "slow-link" else ""
        )
    latency_us = facts["latency_us"]
    message += (
        f" The latency is {number(latency_us)} µs." if latency_us else " No message is small enough to show latency."
    )
    if facts["tables"] > 1:
        first = "all-reduce" if facts["collective"] == "all_reduce" else "one"
        message += f" The file holds {facts['tables']} tables, and this is its first {first}."
    yield Finding(name, severity, message, remedy, quotes=quotes)  # type: ignore[arg-type]
    if "wrong" in evidence.quotes:
        remedy = "Do not train on this link. Try NCCL_P2P_DISABLE=1, and check PCIe ACS and the IOMMU."
        yield Finding("wrong-sums", "problem", "nccl-tests got wrong results.", remedy, quotes=cite(evidence, "wrong"))


def _named(gpus: list[str]) -> str:
    return f"{'GPUs' if len(gpus) > 1 else 'GPU'} {', '.join(gpus[:8])}{', …' if len(gpus) > 8 else ''}"


def gpu_log(evidence: Evidence) -> Iterator[Finding]:
    facts, courses = evidence.facts, evidence.details
    if facts["gpus"] is None:
        lack = (
            f"its mean utilisation is {facts['overall_utilization_pct']:.0f}%, but no column says which GPU a row is of"
            if facts["header"]
            else "it has no header to say which column is the utilisation, or which GPU a row is of"
        )
        message = f"We cannot tell how each GPU fared in {evidence.name}: {lack}."
        yield Finding("cannot-tell", "info", message, f"Log with “{QUERY}”.", quotes=cite(evidence, "first"))
        return
    # A short job in a long log is busy for a small share of it, but then without a break.
    idle = [
        gpu
        for gpu, each in courses.items()
        if each["busy_share"] < IDLE_SHARE
        and (each["active_pct"] < LOW_PCT or each["busy_share"] * each["readings"] < FEWEST_BUSY)
    ]
    working = {gpu: course for gpu, course in courses.items() if gpu not in idle}
    swinging = [
        gpu for gpu, each in working.items() if each["low_share"] >= DIPPING_SHARE and each["dips"] >= FEWEST_DIPS
    ]
    low = [gpu for gpu, each in working.items() if gpu not in swinging and each["active_pct"] < LOW_PCT]
    diagnose = "“scalelab diagnose” shows by experiment which it is."

    def about(gpus: list[str], name: str, severity: Severity, message: str, remedy: str) -> Finding:
        quotes = cite(evidence, f"lowest {gpus[0]}") if severity != "info" else ()
        return Finding(name, severity, f"{_named(gpus)}: {message}", remedy, quotes=quotes)

    if idle:
        mean = max(facts["mean_utilization_pct"][gpu] for gpu in idle)
        message = f"idle, at a mean of {mean:.0f}%" + (f", while {_named(list(working))} worked." if working else ".")
        remedy = "If the job should use them, check that it starts a rank for each, and that each calls set_device()."
        yield about(idle, "idle-gpu", "warning", message, remedy)
    if swinging:
        each = courses[swinging[0]]
        message = (f"on GPU {swinging[0]}, for one, " if len(swinging) > 1 else "") + (
            f"utilisation swings between {each['high_pct']:.0f}% and {each['low_pct']:.0f}%, with "
            f"{plural(each['dips'], 'dip')} that take {100 * each['low_share']:.0f}% of the time."
        )
        remedy = f"The GPU waits for the CPU: usually for data loading, or for checkpoints or evaluation. {diagnose}"
        yield about(swinging, "utilization-swings", "warning", message, remedy)
    if low:
        ends = dict.fromkeys(f"{end(courses[gpu]['active_pct'] for gpu in low):.0f}%" for end in (min, max))
        message = f"utilisation is only {' to '.join(ends)} on average."
        yield about(
            low,
            "low-utilization",
            "warning",
            message,
            f"The batch may be too small, or data loading too slow. {diagnose}",
        )
    if steady := [gpu for gpu in working if gpu not in swinging + low]:
        least = min(courses[gpu]["active_pct"] for gpu in steady)
        message = f"busy, at {least:.0f}% or more on average. Waiting in an all-reduce counts as busy too."
        yield about(steady, "busy-gpu", "info", message, "")
    if facts["skipped_rows"]:
        message = f"{plural(facts['skipped_rows'], 'row')} of {evidence.name} had no readable utilisation."
        yield Finding("rows-left-out", "info", message, "")
