"""Reads the logs of `nvidia-smi --query-gpu=... --format=csv -l` and of `nvidia-smi dmon`, and keeps machines apart."""

import math
import re
from array import array
from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from scalelab.answers.harmless import printable
from scalelab.explain import cells
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Facts, Line, Parts, quoted

UTILIZATION = re.compile(r"utili[sz]ation[._ ]gpu", re.IGNORECASE)
DMON = r"#\s*((?:Date\s+)?(?:Time\s+)?gpu\s+(?!pid)(?:\w+\s+){0,9}sm\b.*)"
NO_HEADER = r"--query|(?:[^\s,;|]+ +){4}"  # a command, or a sentence
WITHOUT_HEADER = r"(?:^|, )\d{1,3} %(?:,|$)"
# What srun, pdsh, mpirun and kubectl put before each line, and the line that `tail` puts before each file.
LABEL = re.compile(r"\s*(?:([\w.-]+): |\[\d+,(\d+)\]<stdout>:|\[([\w./-]+)\] (?!%))")
FILE_NAME = re.compile(r"==> (.{1,200}) <==|[#=\-\s]*((?:node|host|machine|server)[\w .:-]{0,40}?)[:=\-\s]*$", re.I)
# The names of the columns that a Header places.
COLUMNS = (
    r"sm|.*utili[sz]ation[._ ]gpu.*",
    r"index|gpu",
    r"timestamp|time",
    r"(?:host|node)(?:_?name)?|machine|server|pod|instance",
    r"(?:gpu_|pci\.)?(?:uuid|bus_id|serial)",
)
SUMMARY = {"total", "grand total", "sum", "mean", "average", "avg", "median", "max", "min"}  # a spreadsheet's last row
CLOCK = re.compile(r"(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)")
SAME_POLL_S, MOST_IN_A_POLL, MOST_GPUS, PLOT_POINTS, BUSY_PCT = 0.05, 64, 4096, 300, 10
LONGEST_QUOTED = 4000  # of a line with quotation marks
JUMP_S = 2
FEWEST_IN_A_PART = 3
Gpu = tuple[str, str]  # its machine, and its index there


@lru_cache(1024)
def _percent(cell: str) -> float | None:
    found = re.fullmatch(r"\s*'?(\d{1,3}(?:[.,]\d+)?(?:[eE][+-]?\d\d?)?)\s*%?\s*", cell)
    return value if found and (value := float(found[1].replace(",", "."))) <= 100 else None


def _clock_s(stamp: str) -> float:
    found = CLOCK.search(stamp)
    return 3600 * int(found[1]) + 60 * int(found[2]) + float(found[3].replace(",", ".")) if found else math.nan


class Header(NamedTuple):
    delimiter: str | None
    width: int
    column: int
    identity: int | None
    clock: int | None
    host: int | None
    uuid: int | None


def _cells(line: str, delimiter: str | None) -> list[str]:
    return cells.split(line[:LONGEST_QUOTED], delimiter) if delimiter and '"' in line else line.split(delimiter)


def _header(line: str) -> Header | None:
    delimiter = None
    if dmon := re.search(DMON, line):
        line = dmon[1]
    elif UTILIZATION.search(line) and not re.search(NO_HEADER, line):
        delimiter = max(",;\t|", key=line.count)
    else:
        return None
    names = [name.strip(" *`") for name in _cells(line.lower().rstrip(",;| \t"), delimiter)]
    places: Any = [next((at for at, name in enumerate(names) if re.fullmatch(each, name)), None) for each in COLUMNS]
    return None if places[0] is None else Header(delimiter, len(names), *places)


class GpuLog:
    """A machine is a label before the line, a column, a file's name, or a part in which the clock starts anew."""

    def __init__(self) -> None:
        self.readings: dict[Gpu, array[float]] = defaultdict(lambda: array("f"))
        self.lowest: dict[Gpu, tuple[float, int, str]] = {}
        self.headers: dict[str, Header] = {}  # by label
        self.first: Line = 0, ""  # the first header, or without one the first row
        self.rows_bare = self.skipped = self._place = 0
        self.told_apart = True
        self.by_order = False
        self.has_signs = False
        self._part = Counter[str]()
        self._name = ""
        self._at_header = Counter[Gpu]()
        self._stamps: dict[Gpu, str] = {}
        self._uuids: dict[str, dict[str, int]] = defaultdict(dict)
        self._last_s = -1.0
        self._ended = set[str]()

    def feed(self, first: int, text: str) -> None:
        if not self.headers and not (UTILIZATION.search(text[: 2**20]) or " sm " in text or " %" in text[: 2**12]):
            return
        for number, line in enumerate(text.split("\n"), first):
            label = ""
            if (": " in line or "[" in line) and (found := LABEL.match(line)):
                label = "".join(found.groups(""))
                line = line[found.end() :]
            header = self.headers.get(label) or self.headers.get("")
            if not (header and self._row(header, label, number, line)):
                self._other(label, number, line)

    def _other(self, label: str, number: int, line: str) -> None:
        if header := _header(line):
            if not self.headers:
                self.first = quoted(number, line)
            rows = Counter({gpu: len(each) for gpu, each in self.readings.items() if gpu[0] == self._machine(label)})
            is_long = max((rows - self._at_header).values(), default=0) >= FEWEST_IN_A_PART
            if self.headers.get(label) == header and header.delimiter:  # dmon repeats its header on every page
                self.told_apart &= label not in self._ended  # two in a row: their rows will be mixed
                if is_long and not any(map(CLOCK.search, self._stamps.values())):
                    self._part[label] += 1
            self.headers[label] = header
            self._at_header |= rows
            self._ended.add(label)
        elif named := FILE_NAME.fullmatch(line):
            self._name = named[1] or named[2]
            self._part = Counter()
            self._ended.clear()
        elif not self.headers and re.search(WITHOUT_HEADER, line):
            self.rows_bare += 1
            if self.rows_bare == 1:
                self.first = quoted(number, line)

    def _machine(self, label: str) -> str:
        part = self._part[label]
        return f"{self._name} {label} {f'part {part + 1}' if part else ''}".strip()

    def _row(self, header: Header, label: str, number: int, line: str) -> bool:
        delimiter, width, column, identity, clock, host, uuid_at = header
        row = _cells(line, delimiter)
        if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
            return False
        value = _percent(row[column])
        if value is None or row[0].lower() in SUMMARY:
            self.skipped += value is None and bool(re.search(r"\d", line)) and not _header(line)
            return False
        if host is not None:
            label = row[host].strip()
        if identity is None:
            identity = uuid_at
            uuid_at = None
        if identity is not None:
            index = row[identity].strip()
        elif clock is not None and not math.isnan(now_s := _clock_s(row[clock])):
            self._place = self._place + 1 if abs(now_s - self._last_s) < SAME_POLL_S else 0
            index = str(min(self._place, MOST_IN_A_POLL))
            self._last_s = now_s
            self.by_order = True
        else:
            index = "0"
            self.told_apart = False
        if uuid_at is not None and not label:
            known = self._uuids[index]
            self._part[label] = known.setdefault(row[uuid_at], len(known))
        gpu = self._machine(label) if self._part or self._name else label, index
        if clock is not None and uuid_at is None:
            if (stamp := row[clock]) <= (before := self._stamps.get(gpu, "")) and self._began_anew(before, stamp):
                self._part[label] += 1
                gpu = self._machine(label), index
            self._stamps[gpu] = stamp
        self.readings[gpu].append(value)
        self._ended.clear()
        if gpu not in self.lowest or value < self.lowest[gpu][0]:
            self.lowest[gpu] = value, number, line
            self.has_signs |= "%" in row[column] or not delimiter
            if len(self.readings) > MOST_GPUS:
                raise Unreadable(f"It names more than {MOST_GPUS} GPUs. Add “index” to the query.")
        return True

    def _began_anew(self, before: str, now: str) -> bool:
        """A clock that stands still, or goes back a little, is that of several machines whose rows are mixed."""
        back_s = _clock_s(before) - _clock_s(now)
        if 0 <= back_s < JUMP_S and re.search(r"[.,]\d{3}", now) and not self.by_order:
            self.told_apart = False
        is_earlier_day = re.match(r"\s*\d{4}[/-]\d\d[/-]\d\d", now) and now.split()[:1] < before.split()[:1]
        return JUMP_S <= back_s <= 23 * 3600 or bool(is_earlier_day)

    def result(self) -> Parts:
        if not self.headers:  # a per cent may be utilisation, memory traffic or a fan's speed, so nothing is made of it
            facts = {"rows": self.rows_bare, "header": False, "gpus": None, "mean_utilization_pct": None}
            return [Evidence(kind="gpu-log", facts=facts, quotes={"first": self.first})] if self.rows_bare > 1 else []
        if not self.readings:
            raise Unreadable(f"It has nvidia-smi's header on line {self.first[0]}, but no row with a utilisation.")
        everything = np.concatenate(list(self.readings.values()))
        scale = 1
        if everything.max() <= 1 and (everything % 1).any():  # nvidia-smi prints whole numbers
            if self.has_signs:
                raise Unreadable(
                    "Its utilisation is in fractions of 1%. If a spreadsheet made those, give the original."
                )
            scale = 100  # a spreadsheet made 0.98 of 98 %
        elif everything.max() <= 1 and not self.has_signs and max(map(np.mean, self.readings.values())) > 0.3:
            raise Unreadable("Its utilisation is only ever 0 or 1. If a spreadsheet made 1 of 100%, give the original.")
        values = {gpu: np.round(scale * np.array(each, float), 3) for gpu, each in self.readings.items()}
        if self.by_order:  # polls that follow each other quickly run together, and then differ in size
            for machine in dict(values.keys()):
                sizes = [len(each) for (own, _), each in values.items() if own == machine]
                self.told_apart &= max(sizes) - min(sizes) <= 1 and (min(sizes) > 1 or len(sizes) == 1)
        lowest = {gpu: each[1:] for gpu, each in self.lowest.items()}
        return [summed_up(values, lowest, self.first, self.told_apart, self.skipped)]


def summed_up(
    readings: dict[Gpu, np.ndarray], lowest: dict[Gpu, Line], first: Line, told_apart: bool = True, skipped: int = 0
) -> Evidence:
    """With several machines, a GPU is named MACHINE/INDEX."""
    machines = len(dict(readings.keys()))
    quotes = {"first": first}
    details = {}
    means = {}
    for gpu, values in readings.items():
        name = printable(f"{gpu[0] or 'part 1'}/{gpu[1]}" if machines > 1 else gpu[1], 90)
        quotes[f"lowest {name}"] = quoted(*lowest[gpu])
        details[name] = _course(values)
        means[name] = float(values.mean())
    everything = np.concatenate(list(readings.values()))
    apart = {"gpus": len(means), "machines": machines, "mean_utilization_pct": means}
    facts = {
        "rows": len(everything),
        "header": True,
        **(apart if told_apart else dict.fromkeys(apart)),
        "overall_utilization_pct": float(everything.mean()),
        "skipped_rows": skipped,
    }
    return Evidence(kind="gpu-log", facts=facts, quotes=quotes, details=details if told_apart else {})


def _course(values: np.ndarray) -> Facts:
    """How utilisation went from the first busy reading to the last, so that start-up does not count as a dip."""
    busy = np.flatnonzero(values >= BUSY_PCT)
    active = values[busy[0] : busy[-1] + 1] if len(busy) else values
    high = float(np.percentile(values[busy], 75)) if len(busy) else 0.0
    low = active < high / 2
    parts = np.array_split(values, min(len(values), PLOT_POINTS))
    return {
        "readings": len(values),
        "busy_share": len(busy) / len(values),
        "active_pct": float(active.mean()),
        "high_pct": high,
        "low_pct": float(np.median(active[low])) if low.any() else high,
        "low_share": float(low.mean()),
        "dips": int(np.sum(low[1:] > low[:-1])),
        "plot": np.round([(part.min(), part.mean(), part.max()) for part in parts], 1).tolist(),
    }
