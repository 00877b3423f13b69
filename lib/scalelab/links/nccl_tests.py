"""Reads the tables of nccl-tests, even where NCCL's own lines cut through their rows."""

import re
import statistics
from typing import NamedTuple

from msgspec import Struct

FULL_RATE_BYTES = 16 * 2**20  # a smaller message does not reach a link's bandwidth
RUN_TESTS = "Run all_reduce_perf -b 8 -e 1G -f 2 -g GPUS, with two or more."
SMALL_BYTES = 8192  # up to here an all-reduce's time is its latency

ROW_START = re.compile(r"(?<![\w.])(\d{1,15})\s+\d{1,15}\s+(?:float|half|double|bfloat16|u?int(?:8|32|64)?|f8e\dm\d)")
NUMBER = r"(?<!\S)-?\d{1,15}(?:\.\d+)?(?:e[+-]\d\d?)?(?![\d.:])"
# The host name before it stays, stuck to the row's last cell.
INTERRUPTION = re.compile(r"(?::\d+:\d+ \[\d+\]| NCCL ).*")
HEADING = re.compile(
    r"Rank +(?P<rank>\d{1,7}) .{0,40}? on +(?P<host>\S+) device(?: +\d+ \[\S+\] (?P<card>.*))?"
    r"|(?P<collective>all_reduce|all_gather|broadcast|reduce_scatter|alltoall|reduce|sendrecv|scatter|gather)_perf"
)
AVERAGE = re.compile(r"Avg bus bandwidth *: *(\d{1,9}(?:\.\d+)?)")
WRONG_SUMS = re.compile(r"Out of bounds values *: *[1-9]")
LONGEST_LINE = 600


class Row(NamedTuple):
    """Out of place, in GB/s."""

    bytes: int
    time_us: float
    algbw: float
    busbw: float


class NcclTest(Struct):
    """One table. None stands for what the output does not say."""

    rows: list[Row] = []
    host_by_rank: dict[int, str] = {}
    collective: str | None = None  # such as "all_reduce"
    ranks: int | None = None
    hosts: int | None = None
    card: str | None = None
    largest_bytes: int = 0
    busbw_gb_s: float | None = None  # at the largest size
    average_gb_s: float | None = None
    lines: dict[str, tuple[int, str]] = {}  # the number and text of the "largest" row, and of a "wrong" sum

    @property
    def latency_us(self) -> float | None:
        small_us = [row.time_us for row in self.rows if 0 < row.bytes <= SMALL_BYTES]
        return statistics.median(small_us) if small_us else None


def _out_of_place(size: int, text: str) -> Row | None:
    """Layouts differ in the columns before the time. The right three are those in which size / time is the algbw."""
    numbers = list(map(float, re.findall(NUMBER, text)))
    for time_us, algbw, busbw in zip(numbers[:2], numbers[1:], numbers[2:], strict=False):
        if time_us > 0 and 0.00045 * size / time_us - 0.01 <= algbw <= 0.00105 * size / time_us + 0.01:
            return Row(size, time_us, algbw, busbw)
    return None


class Parser:
    """Takes a long log line by line."""

    def __init__(self) -> None:
        self._tests = [NcclTest()]
        self._start: re.Match[str] | None = None  # of a row whose figures have not come yet

    def feed(self, number: int, line: str) -> None:
        test = self._tests[-1]
        line = INTERRUPTION.sub("", line[:LONGEST_LINE])
        if start := ROW_START.search(line):
            self._start = start
            line = line[start.end() :]
        if self._start and (row := _out_of_place(int(self._start[1]), line)):
            if test.average_gb_s is not None or row.bytes < test.largest_bytes:
                test = NcclTest(ranks=test.ranks, hosts=test.hosts, card=test.card)
                self._tests.append(test)
            test.rows.append(row)
            test.largest_bytes = row.bytes
            test.busbw_gb_s = row.busbw
            test.lines["largest"] = number, f"{self._start[0]} {line}"
            self._start = None
        elif average := AVERAGE.search(line):
            test.average_gb_s = float(average[1])
        elif WRONG_SUMS.search(line):
            test.lines["wrong"] = number, line
        elif "concluded" not in line and (heading := HEADING.search(line)):
            if test.rows:
                test = NcclTest()
                self._tests.append(test)
            test.collective = heading["collective"] or test.collective
            if heading["rank"]:
                test.host_by_rank[int(heading["rank"])] = heading["host"]
                test.ranks = max(test.host_by_rank) + 1
                test.card = heading["card"]
                test.hosts = len(set(test.host_by_rank.values()))

    def tests(self) -> list[NcclTest]:
        """All-reduces come first, and otherwise the order is the text's."""
        return sorted((test for test in self._tests if test.rows), key=lambda test: test.collective != "all_reduce")


def read(text: str) -> list[NcclTest]:
    """The tables in the text, all-reduces first."""
    parser = Parser()
    for number, line in enumerate(text.split("\n"), 1):
        parser.feed(number, line)
    return parser.tests()
