"""Reads the CSV that `nvidia-smi --query-gpu=... --format=csv -l` writes."""

import csv
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain

import numpy as np

from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Line, printable

UTILIZATION = re.compile(r"utili[sz]ation[._ ]gpu", re.IGNORECASE)
WITHOUT_HEADER = re.compile(r"(?:^|, )\d{1,3} %(?:,|$)")
IDENTITIES = ("index", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id", "serial", "gpu_serial")
CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d[.,]\d+)")
SAME_POLL_S, MOST_IN_A_POLL, MOST_GPUS, PLOT_POINTS, BUSY_PCT = 0.05, 64, 4096, 300, 10


def recognises(head: str) -> bool:
    lines = [line for line in head[: 2**14].split("\n")[:30] if line.strip()]
    bare = [line for line in lines if WITHOUT_HEADER.search(line)]
    header = any(UTILIZATION.search(line) and "--query" not in line for line in lines)
    return header or (len(bare) > 0.8 * len(lines) and len(bare) > 1 and bare[0] == lines[0])


@lru_cache(1024)
def _percent(cell: str) -> float | None:
    found = re.fullmatch(r"\s*'?(\d{1,3}(?:[.,]\d+)?)\s*%?\s*", cell)
    return value if found and (value := float(found[1].replace(",", "."))) <= 100 else None


def read(chunks: Iterator[tuple[int, str]]) -> Evidence:
    lines = chain.from_iterable(text.removesuffix("\n").split("\n") for _, text in chunks)
    before: list[str] = []
    for line in lines:
        if UTILIZATION.search(line) and "--query" not in line:
            return _with_header(line, len(before) + 1, lines)
        before.append(line)
        if len(before) > 200:
            break
    return _without_header(chain(before, lines))


def _without_header(lines: Iterator[str]) -> Evidence:
    """A per cent may be utilisation, memory traffic or a fan's speed, so nothing is made of it."""
    rows, quotes = 0, dict[str, Line]()
    for number, line in enumerate(lines, 1):
        if " %" in line:
            rows += 1
            quotes = quotes or {"first": (number, printable(line))}
    facts = {"rows": rows, "header": False, "gpus": None, "mean_utilization_pct": None}
    return Evidence(kind="gpu-log", facts=facts, quotes=quotes)


def _with_header(header: str, header_at: int, lines: Iterator[str]) -> Evidence:
    style = {"delimiter": max(",;\t|", key=header.count), "skipinitialspace": True}

    def cells(line: str) -> list[str]:
        if '"' not in line:
            return line.split(style["delimiter"])  # type: ignore[arg-type]
        try:
            return next(csv.reader([line], **style))  # type: ignore[arg-type]
        except csv.Error:
            return []

    names = [name.strip().lower() for name in cells(header)]
    if (column := next((at for at, name in enumerate(names) if UTILIZATION.search(name)), None)) is None:
        raise Unreadable(f"Its header on line {header_at} is damaged.")
    identity = next((names.index(name) for name in IDENTITIES if name in names), None)
    clock = names.index("timestamp") if "timestamp" in names else None
    width = max(at for at, name in enumerate(names) if name) + 1
    readings: dict[str, array[float]] = defaultdict(lambda: array("f"))
    lowest: dict[str, tuple[float, int, str]] = {}
    skipped, place, last_s, told_apart = 0, 0, -1.0, identity is not None or clock is not None
    for number, line in enumerate(lines, header_at + 1):
        row = cells(line)
        if len(row) < width or any(map(str.strip, row[len(names) :])) or (value := _percent(row[column])) is None:
            skipped += bool(line.strip(" ,;\t|-:")) and not UTILIZATION.search(line)
            continue
        if identity is not None:
            gpu = row[identity].strip()
        elif clock is not None and (time := CLOCK.search(row[clock])):  # one poll lists the GPUs in order, at once
            now_s = 3600 * int(time[1]) + 60 * int(time[2]) + float(time[3].replace(",", "."))
            place, last_s = place + 1 if abs(now_s - last_s) < SAME_POLL_S else 0, now_s
            gpu = str(min(place, MOST_IN_A_POLL))
        else:
            gpu, told_apart = "0", False
        readings[gpu].append(value)
        if gpu not in lowest or value < lowest[gpu][0]:
            lowest[gpu] = value, number, line
        if len(readings) > MOST_GPUS:
            raise Unreadable(f"It names more than {MOST_GPUS} GPUs. Add “index” to the query.")
    if not readings:
        raise Unreadable(f"It has nvidia-smi's header on line {header_at}, but no row with a utilisation in per cent.")

    values = {printable(gpu, 48): np.asarray(each, dtype=float) for gpu, each in readings.items()}
    if identity is None:  # polls that follow each other quickly run together, and then differ in size
        sizes = [len(each) for each in values.values()]
        told_apart &= max(sizes) - min(sizes) <= 1 and (min(sizes) > 1 or len(sizes) == 1)
    facts = {
        "rows": sum(map(len, values.values())),
        "header": True,
        "gpus": len(values) if told_apart else None,
        "mean_utilization_pct": {gpu: float(each.mean()) for gpu, each in values.items()} if told_apart else None,
        "overall_utilization_pct": float(np.concatenate(list(values.values())).mean()),
        "skipped_rows": skipped,
    }
    quotes = {f"lowest {printable(gpu, 48)}": (at, printable(line)) for gpu, (_, at, line) in lowest.items()}
    quotes["first"] = header_at, printable(header)
    details = {gpu: _course(each) for gpu, each in values.items()} if told_apart else {}
    return Evidence(kind="gpu-log", facts=facts, quotes=quotes, details=details)


def _course(values: np.ndarray) -> dict[str, object]:
    """How utilisation went from the first busy reading to the last, so that start-up does not count as a dip."""
    busy = np.flatnonzero(values >= BUSY_PCT)
    active = values[busy[0] : busy[-1] + 1] if len(busy) else values
    high = float(np.percentile(active[active >= BUSY_PCT], 75)) if len(busy) else 0.0
    low = active < high / 2
    parts = np.array_split(values, min(len(values), PLOT_POINTS))
    return {
        "readings": len(values),
        "busy_share": len(busy) / len(values),
        "active_pct": float(active.mean()),
        "high_pct": high,
        "low_pct": float(np.median(active[low])) if low.any() else high,
        "low_share": float(low.mean()),
        "dips": int(np.count_nonzero(np.diff(low.astype(int)) == 1)),
        "plot": [[round(float(f(part)), 1) for f in (np.min, np.mean, np.max)] for part in parts],
    }
