"""Reads the table of an nccl-tests run, even where NCCL's own lines cut through its rows."""

import re
import statistics
from typing import NamedTuple

from msgspec import Struct

from scalelab.explain.record import Evidence, Parts, Quotes, quoted

HEAD = re.compile(r"(?<![\w.])(\d{1,15})\s+\d{1,15}\s+(?:float|half|double|bfloat16|u?int(?:8|32|64)?|f8e\dm\d)")
NUMBER = r"(?<!\S)-?\d{1,15}(?:\.\d+)?(?:e[+-]\d\d?)?(?![\d.:])"
INTERRUPTION = re.compile(r":\d+:\d+ \[\d+\].*")  # the host name before it stays, stuck to the row's last cell
DEVICE = re.compile(r"Rank +(\d{1,7}) .{0,40}? on +(\S+) device")
AVERAGE = r"Avg bus bandwidth *: *(\d{1,9}(?:\.\d+)?)"
WRONG = r"Out of bounds values *: *[1-9]"
NAME = re.compile(r"(all_reduce|all_gather|broadcast|reduce_scatter|alltoall|reduce|sendrecv|scatter|gather)_perf")
SMALL_BYTES = 8192  # up to here an all-reduce's time is its latency
LONGEST_LINE = 600


class _Row(NamedTuple):
    bytes: int
    time_us: float
    algbw: float
    busbw: float


class _Table(Struct):
    rows: list[_Row] = []
    quotes: Quotes = {}
    devices: dict[int, str] = {}
    name: str | None = None
    average: float | None = None


def _out_of_place(size: int, text: str) -> _Row | None:
    """Layouts differ in the columns before the time. The right three are those in which size / time is the algbw."""
    numbers = list(map(float, re.findall(NUMBER, text)))
    for time_us, algbw, busbw in zip(numbers[:2], numbers[1:], numbers[2:], strict=False):
        if time_us > 0 and 0.45 * size / time_us / 1000 - 0.01 <= algbw <= 1.05 * size / time_us / 1000 + 0.01:
            return _Row(size, time_us, algbw, busbw)
    return None


class NcclTests:
    def __init__(self) -> None:
        self.tables = [_Table()]
        self.seen = False
        self._open: int | None = None  # the size of a row whose figures have not come yet

    def feed(self, first: int, text: str) -> None:
        self.seen = self.seen or "busbw" in text or bool(first == 1 and HEAD.search(text[: 2**16]))
        for number, whole in enumerate(text.split("\n") if self.seen else [], first):
            own = whole[:LONGEST_LINE].partition(" NCCL ")[0]
            if "  " in own or "#" in own or "\t" in own or len(own) == len(whole):
                self._read(number, INTERRUPTION.sub("", own))

    def _read(self, number: int, line: str) -> None:
        table = self.tables[-1]
        if head := HEAD.search(line):
            self._open = int(head[1])
            line = line[head.end() :]
        if self._open is not None and (figures := _out_of_place(self._open, line)):
            if table.rows and (table.average is not None or self._open < table.rows[-1].bytes):
                self.tables.append(table := _Table(devices=table.devices))
            table.rows.append(figures)
            table.quotes["largest"] = quoted(number, f"{head[0] if head else f'{self._open} …'} {line}")
            self._open = None
        elif found := re.search(AVERAGE, line):
            table.average = float(found[1])
        elif re.search(WRONG, line):
            table.quotes["wrong"] = quoted(number, line)
        elif "concluded" not in line and (found := DEVICE.search(line) or NAME.search(line)):
            if table.rows:
                self.tables.append(table := _Table())
            if found.re is NAME:
                table.name = found[1]
            else:
                table.devices[int(found[1])] = found[2]

    def result(self) -> Parts:
        tables = [table for table in self.tables if table.rows]
        if not tables:
            return []
        table = max(tables, key=lambda each: each.name == "all_reduce")
        small_us = [row.time_us for row in table.rows if 0 < row.bytes <= SMALL_BYTES]
        facts = {
            "rows": len(table.rows),
            "busbw_gb_s": table.rows[-1].busbw,
            "avg_busbw_gb_s": table.average,
            "latency_us": statistics.median(small_us) if small_us else None,
            "smallest_row": table.rows[0]._asdict(),
            "largest_row": table.rows[-1]._asdict(),
            "ranks": max(table.devices) + 1 if table.devices else None,
            "hosts": len(set(table.devices.values())) or None,
            "collective": table.name,
            "tables": len(tables),
        }
        return [Evidence(kind="nccl-tests", facts=facts, quotes=table.quotes, details={"rows": table.rows[-200:]})]
