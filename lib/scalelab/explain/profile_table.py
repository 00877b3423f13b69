"""Reads the table of the profiler's `key_averages()`, and says what its rows show."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from scalelab.explain.cells import printed_tables
from scalelab.explain.record import Evidence, Findings, quoted
from scalelab.explain.trace_findings import LOAD_FASTER
from scalelab.results.points import INPUT_BOUND_PCT

HEADER = r"Name[ \t|]+Self CPU (?:total )?%.*"
SHARE_COLUMN = r"((?:Self )?(?:CPU|CUDA))(?: total)? %"
ROW = r"[ \t|]*(\S.*?)[ \t|]+(\d+\.\d+%[ \t|]+[\d.]+[mu]?s\b.*)"
# By topic, the rows' names.
TOPICS = {
    "loader": r"enumerate\(DataLoader\)|train_dataloader_next",
    "optimizer": r"Optimizer\.step",
    "waiting": r"cuda(?:Stream|Device|Event)Synchronize|aten::item|aten::_local_scalar_dense",
    "communication": r"nccl(?:Dev)?Kernel",
}
SUBJECTS = {
    "loader": "Data loading is {:.0f}% of the profiled time.",
    "optimizer": "The optimizer is {:.0f}% of the profiled time.",
    "waiting": "Waiting for the GPU is {:.0f}%, which is the GPU's work and no waste in itself.",
    "communication": "NCCL's kernels are {:.0f}% of the GPU's time.",
}


def read(text: str) -> Iterator[Evidence]:
    for header, rows in printed_tables(HEADER, ROW, text):
        columns = re.findall(SHARE_COLUMN, re.sub("XPU|Device", "CUDA", header[1]))
        quotes = {"header": quoted(*header)}
        shares: dict[str, Counter[str]] = defaultdict(Counter)
        for line, row in rows:
            pct: Any = dict(zip(columns, map(float, re.findall(r"(\d+\.\d+)%", row[2])), strict=False))
            for topic, pattern in TOPICS.items():
                share = pct.get("Self CUDA" if topic == "communication" else "CPU")
                if share and re.search(pattern, row[1]):
                    # Kernels follow each other, and the other rows may hold each other.
                    shares[topic]["" if topic == "communication" else row[1]] += share
                    quotes.setdefault(topic, quoted(*line))
        if rows:
            facts = {f"{topic}_pct": max(shares[topic].values(), default=None) for topic in TOPICS}
            yield Evidence(kind="profile-table", facts={"rows": len(rows)} | facts, quotes=quotes)


def findings(evidence: Evidence) -> Findings:
    pct = {topic: evidence.facts[f"{topic}_pct"] or 0 for topic in TOPICS}
    said = {topic: SUBJECTS[topic].format(pct[topic]) for topic in TOPICS if pct[topic]}
    if pct["loader"] > INPUT_BOUND_PCT:
        yield evidence.finding("input-bound", "problem", said["loader"], LOAD_FASTER, "loader")
    if pct["communication"] > INPUT_BOUND_PCT:
        message = (
            f"{said['communication']} That includes waiting for other ranks, and some of it may overlap with computing."
        )
        remedy = "Explain all ranks' traces, or run “scalelab diagnose”, to see how much of it holds up a step."
        yield evidence.finding("much-communication", "warning", message, remedy, "communication")
    message = " ".join(said.values())
    message = message or f"None of its {evidence.facts['rows']} rows is data loading, the optimizer or communication."
    message += (
        " The table adds up the CPU time of all threads, and may be cut short. A trace shows what a step waits for."
    )
    remedy = "Explain the file of export_chrome_trace() too, or run “scalelab diagnose”."
    yield evidence.finding("profile-shares", "info", message, remedy, *said or ["header"])
