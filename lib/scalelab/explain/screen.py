"""Reads the screen that a plain `nvidia-smi` prints."""

import re
from collections import defaultdict

import numpy as np
from msgspec import Struct

from scalelab.explain import gpu_log
from scalelab.explain.record import Evidence, Line, Quotes, printable

GPU = re.compile(r"\|\s*(\d{1,2})\s+([^|]{2,40}?)\s+(?:On|Off|WDDM|TCC|MCDM|N/A)?\s*\|\s*[\dA-Fa-f]{4,8}:\w\w:\w\w\.\d")
USE = re.compile(
    r"\|\s*(?:(\d{1,7})MiB\s*/\s*(\d{1,7})MiB|[^|]{0,30})\s*\|\s*(?:(\d{1,3})\s?%|N/A|ERR!|Not Supported)\s"
)
PROCESS = re.compile(r"\|\s*(\d{1,2})\s+(?:\S+\s+\S+\s+)?(\d{2,8})\s+C\s")
DRIVER = re.compile(r"Driver Version:\s*([\d.]{1,12})")
DATE = re.compile(r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}")
MOST_APART = 4  # more screens, each at its own time, are a log of one machine
MOST_SCREENS = 64


class _Screen(Struct):
    date: str
    driver: str | None
    cards: dict[str, str] = {}
    pct: dict[str, int | None] = {}
    used_mib: dict[str, int | None] = {}
    processes: dict[str, list[str]] = {}  # the GPUs of each
    quotes: Quotes = {}


class Screens:
    def __init__(self) -> None:
        self.screens: list[_Screen] = []
        self._date, self._open = "", ""
        self._driver: str | None = None

    def feed(self, first: int, text: str) -> None:
        for number, line in enumerate(text.split("\n") if "MiB |" in text or "GPU-Util" in text else [], first):
            if "|" not in line:
                self._date = date[0] if (date := DATE.search(line[:100])) else self._date
            elif driver := DRIVER.search(line := line[:300]):
                self._driver = driver[1]
            elif gpu := GPU.search(line):
                if not self.screens or self._driver or int(gpu[1]) <= max(map(int, self.screens[-1].cards)):
                    self.screens.append(_Screen(self._date, self._driver))
                self.screens[-1].cards[gpu[1]], self._open, self._driver = printable(gpu[2]), gpu[1], None
            elif self._open and (use := USE.search(line)):
                screen, index, self._open = self.screens[-1], self._open, ""
                screen.pct[index], screen.used_mib[index] = (int(each) if each else None for each in use.group(3, 1))
                screen.quotes[index] = number, printable(line)
            elif self.screens and (process := PROCESS.search(line)):
                self.screens[-1].processes.setdefault(process[2], []).append(process[1])

    def result(self) -> list[Evidence]:
        screens = [each for each in self.screens if each.pct]
        is_log = len({each.date for each in screens}) == len(screens) > MOST_APART
        if is_log and len({str(each.cards) for each in screens}) == 1 and (log := _as_log(screens)):
            return [log]
        return [
            Evidence(
                kind="gpu-screen",
                facts={"gpus": len(each.pct), "driver": each.driver, "cards": each.cards}
                | {"utilization_pct": each.pct, "memory_used_mib": each.used_mib},
                quotes=each.quotes,
                details={"processes": list(each.processes.values())},
            )
            for each in screens[:MOST_SCREENS]
        ]


def _as_log(screens: list[_Screen]) -> Evidence | None:
    found: dict[gpu_log.Gpu, list[tuple[int, Line]]] = defaultdict(list)
    for screen in screens:
        for index, pct in screen.pct.items():
            found["", index] += [(pct, screen.quotes[index])] if pct is not None else []
    if not all(found.values()):
        return None
    values = {gpu: np.array([pct for pct, _ in each], float) for gpu, each in found.items()}
    return gpu_log.summed_up(
        values, {gpu: min(each)[1] for gpu, each in found.items()}, min(screens[0].quotes.values())
    )
