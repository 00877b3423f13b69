"""Reads the report of Lightning's simple profiler, and says how much of the run its rows cover."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scalelab.answers.times import long_duration
from scalelab.explain.cells import printed_tables
from scalelab.explain.record import Evidence, Findings, Line, Parts, quoted
from scalelab.explain.trace_findings import LOAD_FASTER
from scalelab.results.findings import Severity
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.words import number

HEADER = r"Action[\s|]+Mean duration \(s\).*"
FIGURE = r"[\s|]+(\d+(?:\.\d*)?(?:e[+-]\d+)?|-|_)"
ROW = rf"[\s|]*([A-Za-z\[][^|]*?){FIGURE}{FIGURE}(?:{FIGURE}{FIGURE})?[\s|%]*"
WHOLE_STEP = r"run_training_batch"
# Rows hold each other. So each part is the sum of these groups, and a group counts with its largest row.
PARTS = {
    "training steps": ("model_forward|training_step", "backward", r"optimizer_step\w*"),
    "data loading": ("train_dataloader_next|get_train_batch",),
    "validation": ("validation_step|evaluation_step_and_end", r"val\w*_next|get_validate_batch"),
    "copies to the device": ("batch_to_device",),
}
HOOKS = r"on_(?:train|validation|batch|epoch|fit)\w*_(?:start|end)|setup|prepare_data"
COVERS = 0.8
UNSEEN = (
    "This profiler times only the hooks that it lists, and does not wait for the GPU. The rest is often a wait for the "
    "GPU where a loss is logged. “scalelab diagnose” times every line."
)


class Row(NamedTuple):
    total_s: float
    mean_s: float
    name: str
    line: Line


def _row(line: Line, cells: re.Match[str]) -> Row:
    """Old releases have no count of calls before the total."""
    name, mean, *totals = (cell.strip("-_") or "0" for cell in cells.groups() if cell)
    return Row(float(totals[:2][-1]), float(mean), name, line)


def _named(pattern: str, rows: list[Row]) -> list[Row]:
    """The largest first."""
    return sorted((row for row in rows if re.search(f"(?:{pattern})$", row.name)), reverse=True)


def _total_s(groups: Iterable[str], rows: list[Row]) -> float:
    return sum(row.total_s for group in groups for row in _named(group, rows)[:1])


def read(text: str) -> Iterator[Evidence]:
    for header, lines in printed_tables(HEADER, ROW, text):
        rows = [_row(*each) for each in lines]
        parts_s = {part: _total_s(groups, rows) for part, groups in PARTS.items()}
        parts_s["training steps"] = _total_s([WHOLE_STEP], rows) or parts_s["training steps"]
        parts_s["hooks"] = sum(row.total_s for row in _named(HOOKS, rows))
        steps = _named(f"{WHOLE_STEP}|{PARTS['training steps'][0]}", rows)[:1]
        facts = {
            "rows": len(rows),
            "total_s": _total_s(["^Total"], rows) or None,
            "covered_s": sum(parts_s.values()),
            "steps": sum(round(row.total_s / row.mean_s) for row in steps if row.mean_s),
            "parts_s": parts_s,
        }
        quotes = {"header": quoted(*header)}
        for row in _named(PARTS["data loading"][0], rows)[:1]:
            quotes["loader"] = quoted(*row.line)
        if facts["covered_s"]:
            yield Evidence(kind="lightning-profile", facts=facts, quotes=quotes)


def findings(evidence: Evidence, logs: Parts) -> Findings:
    """Without a row for the total, the progress bar in the same file gives it."""
    facts = evidence.facts
    covered_s = facts["covered_s"]
    runs = [run for log in logs if log.name == evidence.name for run in log.runs()]
    bar = runs[0].timings.get("step") if len(runs) == 1 else None
    whole_s = facts["total_s"] or (bar and facts["steps"] / bar.per_s)
    covered = f"{number(covered_s)} s"
    message = f"The profiler's rows cover {covered}. Nothing says how long the whole run took."
    if whole_s:
        whole = "The run took" if facts["total_s"] else f"By the progress bar, its {facts['steps']:,} steps took"
        share = number(100 * min(1, covered_s / whole_s), 2)
        message = f"{whole} {long_duration(whole_s)}, of which the profiler's rows cover {covered}, or {share}%."
    loading_pct = 100 * facts["parts_s"]["data loading"] / (whole_s or covered_s)
    if loading_pct > INPUT_BOUND_PCT:
        said = f"Data loading is {loading_pct:.0f}% of {'the run' if whole_s else 'the time that the profiler saw'}."
        yield evidence.finding("input-bound", "problem", said, LOAD_FASTER, "loader")
    parts = sorted(facts["parts_s"].items(), key=lambda part: -part[1])
    shown = ", ".join(f"{part} {number(seconds)} s" for part, seconds in parts if seconds > covered_s / 100)
    misses = not whole_s or covered_s < COVERS * whole_s
    severity: Severity = "warning" if whole_s and misses else "info"
    yield evidence.finding("profile-shares", severity, f"{message} Its parts: {shown}.", UNSEEN * misses, "header")
