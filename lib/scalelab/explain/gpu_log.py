"""Reads the logs of `nvidia-smi --query-gpu=... --format=csv -l` and of `nvidia-smi dmon`, and keeps machines apart."""

import math
import re
from array import array
from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from scalelab.answers.harmless import printable
from scalelab.explain.cells import split
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Facts, Line, Parts, Quotes, quoted

UTILIZATION = r"utili[sz]ation[._ ]gpu"
# The names of dmon's columns, or of a query's. A command or a sentence is no header.
HEADER = re.compile(
    r".*?#\s*(?P<dmon>(?:date\s+)?(?:time\s+)?gpu\s+(?!pid)(?:\w+\s+){0,9}sm\b.*)"
    rf"|(?=.*{UTILIZATION})(?!.*(?:--query|(?:[^\s,;|]+ +){{4}})).*"
)
WITHOUT_HEADER = r"(?:^|, )\d{1,3} %(?:,|$)"
# What srun, pdsh, mpirun and kubectl put before each line, and the line that `tail` puts before each file.
LABEL = re.compile(r"\s*(?:([\w.-]+): |\[\d+,(\d+)\]<stdout>:|\[([\w./-]+)\] (?!%))")
FILE_NAME = re.compile(r"==> (.{1,200}) <==|[#=\-\s]*((?:node|host|machine|server)[\w .:-]{0,40}?)[:=\-\s]*$", re.I)
# The names of the columns that a Header places.
COLUMNS = (
    rf"sm|.*{UTILIZATION}.*",
    r"index|gpu",
    r"timestamp|time",
    r"(?:host|node)(?:_?name)?|machine|server|pod|instance",
    r"(?:gpu_|pci\.)?(?:uuid|bus_id|serial)",
)
SUMMARY = {"total", "grand total", "sum", "mean", "average", "avg", "median", "max", "min"}  # a spreadsheet's last row
CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)")
SAME_POLL_S = 0.05
FEWEST_IN_A_RUN = 3  # readings of a GPU under one header
MOST_GPUS = 4096
LONGEST_LINE = 4000
PLOT_POINTS = 300
BUSY_PCT = 10


class Header(NamedTuple):
    """Where the columns are. One that is missing is at -1, where each row is given an empty cell."""

    delimiter: str | None
    width: int
    utilization: int
    gpu: int
    clock: int
    host: int
    uuid: int


class GpuReadings:
    def __init__(self) -> None:
        self.pct = array("d")
        self.lowest = math.inf, (0, "")  # with its line
        self.stamp = ""  # the latest
        self.uuid = ""

    def add(self, pct: float, line: Line) -> None:
        self.pct.append(pct)
        if pct < self.lowest[0]:
            self.lowest = pct, line


Gpus = dict[tuple[str, str], GpuReadings]  # by machine and index


@lru_cache(1024)
def _percent(cell: str) -> float | None:
    number = re.fullmatch(r"\s*'?(\d{1,3}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?)\s*%?\s*", cell)
    pct = float(number[1].replace(",", ".")) if number else math.inf
    return pct if pct <= 100 else None


def _clock_s(stamp: str) -> float:
    clock = CLOCK.search(stamp)
    return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", ".")) if clock else math.nan


def _is_another_clock(before: str, now: str) -> bool:
    """It goes back, but not at midnight. Or it stands still to the millisecond."""
    return 0 < _clock_s(before) - _clock_s(now) < 23 * 3600 or bool(before == now and re.search(r"[.,]\d{3}\s*$", now))


def _header(line: str) -> Header | None:
    header = HEADER.match(line[:LONGEST_LINE].lower())
    if not header:
        return None
    delimiter = None if header["dmon"] else max(",;\t|", key=line.count)
    names = split((header["dmon"] or header[0]).rstrip(",;| \t"), delimiter or " ")
    places: Any = [next((at for at, name in enumerate(names) if re.fullmatch(each, name)), -1) for each in COLUMNS]
    return Header(delimiter, len(names), *places)


class GpuLog:
    """A machine is a label before the line, a column or a file's name. At any other sign of one, we cannot tell."""

    def __init__(self) -> None:
        self.gpus: Gpus = defaultdict(GpuReadings)
        self.quotes: Quotes = {}
        self.skipped = 0  # rows without a utilisation, or without a header
        self.told_apart = True
        self._headers: dict[str, Header] = {}  # by label
        self._header_counts = Counter[tuple[str, str, Header]]()
        self._file = ""
        self._last_s = math.nan  # these two only if no column says which GPU a row is of
        self._place = -1

    def feed(self, first: int, text: str) -> None:
        if not self._headers and not (
            re.search(f"(?i){UTILIZATION}", text[: 2**20]) or " sm " in text or " %" in text[: 2**12]
        ):
            return
        for number, line in enumerate(text.split("\n"), first):
            label = ""
            prefix = (": " in line or "[" in line) and LABEL.match(line)
            if prefix:
                label = "".join(prefix.groups(""))
                line = line[prefix.end() :]
            header = self._headers.get(label) or self._headers.get("")
            if not (header and self._row(header, label, number, line)):
                self._other(label, number, line)

    def _other(self, label: str, number: int, line: str) -> None:
        header = _header(line)
        file = FILE_NAME.fullmatch(line)
        if header:
            self.quotes.setdefault("first", quoted(number, line))
            self._headers[label] = header
            self._header_counts[self._file, label, header] += bool(header.delimiter)  # dmon repeats it on each page
        elif file:
            self._file = file[1] or file[2]
        elif not self._headers and re.search(WITHOUT_HEADER, line):
            self.quotes.setdefault("first", quoted(number, line))
            self.skipped += 1

    def _row(self, header: Header, label: str, number: int, line: str) -> bool:
        delimiter, width, utilization, gpu, clock, host, uuid = header
        cells = split(line[:LONGEST_LINE], delimiter) if delimiter and '"' in line else line.split(delimiter)
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            return False
        pct = _percent(cells[utilization])
        if pct is None or cells[0].lower() in SUMMARY:
            self.skipped += bool(pct is None and re.search(r"\d", line))
            return False
        cells.append("")
        stamp = cells[clock]
        index = (cells[gpu] or cells[uuid]).strip() or self._place_in_poll(stamp)
        readings = self.gpus[self._file + (cells[host].strip() or label), index]
        if (stamp <= readings.stamp and _is_another_clock(readings.stamp, stamp)) or readings.uuid not in (
            "",
            cells[uuid],
        ):
            self.told_apart = False
        readings.stamp = stamp
        readings.uuid = cells[uuid]
        readings.add(pct, (number, line))
        if len(self.gpus) > MOST_GPUS:
            raise Unreadable(f"It names more than {MOST_GPUS} GPUs. Add “index” to the query.")
        return True

    def _place_in_poll(self, stamp: str) -> str:
        now_s = _clock_s(stamp)
        self._place = self._place + 1 if abs(now_s - self._last_s) < SAME_POLL_S else 0
        self._last_s = now_s
        self.told_apart &= not math.isnan(now_s)
        return str(self._place)

    def result(self) -> Parts:
        if not self._headers:  # a per cent may be utilisation, memory traffic or a fan's speed
            facts = {"rows": self.skipped, "header": False, "gpus": None, "mean_utilization_pct": None}
            return [Evidence(kind="gpu-log", facts=facts, quotes=self.quotes)] if self.skipped > 1 else []
        if not self.gpus:
            raise Unreadable(
                f"It has nvidia-smi's header on line {self.quotes['first'][0]}, but no row with a utilisation."
            )
        sizes = [len(each.pct) for each in self.gpus.values()]
        if self._place >= 0:  # polls that follow each other quickly run together, and then differ in size
            self.told_apart &= min(sizes) >= max(2, max(sizes) - 1)
        # A query prints its header once, unless a loop runs it for each reading. Else they may be several machines'.
        self.told_apart &= not 1 < max(self._header_counts.values()) <= max(sizes) / FEWEST_IN_A_RUN
        return [summed_up(self.gpus, self.quotes, self._scale(), self.told_apart, self.skipped)]

    def _scale(self) -> int:
        """nvidia-smi prints whole numbers, and a spreadsheet makes 0.98 of 98 %."""
        pct = np.concatenate([each.pct for each in self.gpus.values()])
        if pct.max() > 1:
            return 1
        has_signs = any("%" in each.lowest[1][1] for each in self.gpus.values())
        has_fractions = (pct % 1).any()
        if has_fractions and not has_signs:
            return 100
        if has_fractions or (not has_signs and max(np.mean(each.pct) for each in self.gpus.values()) > 0.3):
            raise Unreadable("Its utilisation is never over 1. If a spreadsheet made 1 of 100%, give the original.")
        return 1


def summed_up(gpus: Gpus, quotes: Quotes, scale: int = 1, told_apart: bool = True, skipped: int = 0) -> Evidence:
    """With several machines, a GPU is named MACHINE/INDEX."""
    machines = len(dict(gpus.keys()))
    pct = {}
    for (machine, index), readings in gpus.items():
        name = printable(f"{machine}/{index}" if machines > 1 else index, 90)
        quotes[f"lowest {name}"] = quoted(*readings.lowest[1])
        pct[name] = np.multiply(readings.pct, scale).round(3)
    everything = np.concatenate(list(pct.values()))
    means = {name: float(each.mean()) for name, each in pct.items()}
    apart = {"gpus": len(pct), "machines": machines, "mean_utilization_pct": means}
    facts = {
        "rows": len(everything),
        "header": True,
        **(apart if told_apart else dict.fromkeys(apart)),
        "overall_utilization_pct": float(everything.mean()),
        "skipped_rows": skipped,
    }
    details = {name: _course(each) for name, each in pct.items() if told_apart}
    return Evidence(kind="gpu-log", facts=facts, quotes=quotes, details=details)


def _course(pct: np.ndarray) -> Facts:
    """How utilisation went from the first busy reading to the last, so that start-up does not count as a dip."""
    busy = np.flatnonzero(pct >= BUSY_PCT)
    active = pct[busy[0] : busy[-1] + 1] if busy.size else pct
    high = float(np.percentile(pct[busy], 75)) if busy.size else 0.0
    low = active < high / 2
    parts = np.array_split(pct, min(pct.size, PLOT_POINTS))
    return {
        "readings": pct.size,
        "busy_share": busy.size / pct.size,
        "active_pct": float(active.mean()),
        "high_pct": high,
        "low_pct": float(np.median(active[low])) if low.any() else high,
        "low_share": float(low.mean()),
        "dips": int(np.sum(low[1:] > low[:-1])),
        "plot": np.round([(part.min(), part.mean(), part.max()) for part in parts], 1).tolist(),
    }
