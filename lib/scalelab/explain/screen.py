"""Reads the screen that a plain `nvidia-smi` prints."""

import re

import numpy as np
from msgspec import Struct

from scalelab.answers.harmless import printable
from scalelab.explain import gpu_log
from scalelab.explain.record import Evidence, Facts, Parts, Quotes, quoted

GPU = r"\|\s*(\d{1,2})\s+([^|]{2,40}?)\s+(?:On|Off|WDDM|TCC|MCDM|N/A)?\s*\|\s*[\dA-Fa-f]{4,8}:\w\w:\w\w\.\d"
USE = r"\|\s*(?:(\d{1,7})MiB\s*/\s*(\d{1,7})MiB|[^|]{0,30})\s*\|\s*(?:(\d{1,3})\s?%|N/A|ERR!|Not Supported)\s"
PROCESS = r"\|\s*(\d{1,2})\s+(?:\S+\s+\S+\s+)?(\d{2,8})\s+C\s"
DRIVER = r"Driver Version:\s*([\d.]{1,12})"
DATE = r"\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}"
MOST_APART = 4  # more screens, each at its own time, are a log of one machine
MOST_SCREENS = 64


class _Screen(Struct):
    date: str
    driver: str | None
    cards: dict[str, str] = {}
    pct: Facts = {}
    used_mib: Facts = {}
    processes: Facts = {}  # the GPUs of each
    quotes: Quotes = {}


class Screens:
    def __init__(self) -> None:
        self.screens: list[_Screen] = []
        self._date = ""
        self._open = ""  # the GPU whose second line has not come yet

    def feed(self, first: int, text: str) -> None:
        for number, whole in enumerate(text.split("\n") if "MiB |" in text or "GPU-Util" in text else [], first):
            line = whole[:300]
            if date := re.search(DATE, line):
                self._date = date[0]
            elif driver := re.search(DRIVER, line):
                self.screens.append(_Screen(self._date, driver[1]))
            elif gpu := re.search(GPU, line):
                if not self.screens or gpu[1] in self.screens[-1].cards:
                    self.screens.append(_Screen(self._date, None))
                self.screens[-1].cards[gpu[1]] = printable(gpu[2])
                self._open = gpu[1]
            elif self._open and (use := re.search(USE, line)):
                screen = self.screens[-1]
                screen.pct[self._open] = use[3] and int(use[3])
                screen.used_mib[self._open] = use[1] and int(use[1])
                screen.quotes[self._open] = quoted(number, line)
                self._open = ""
            elif self.screens and (process := re.search(PROCESS, line)):
                self.screens[-1].processes.setdefault(process[2], []).append(process[1])

    def result(self) -> Parts:
        screens = [each for each in self.screens if each.pct]
        is_log = len({each.date for each in screens}) == len(screens) > MOST_APART
        machines = {str([each.cards, list(each.pct)]) for each in screens}
        if is_log and len(machines) == 1 and not any(None in each.pct.values() for each in screens):
            return [_as_log(screens)]
        return list(map(_evidence, screens[:MOST_SCREENS]))


def _evidence(screen: _Screen) -> Evidence:
    facts = {
        "gpus": len(screen.pct),
        "driver": screen.driver,
        "cards": screen.cards,
        "utilization_pct": screen.pct,
        "memory_used_mib": screen.used_mib,
    }
    details = {"processes": list(screen.processes.values())}
    return Evidence(kind="gpu-screen", facts=facts, quotes=screen.quotes, details=details)


def _as_log(screens: list[_Screen]) -> Evidence:
    values = {("", gpu): np.array([each.pct[gpu] for each in screens], float) for gpu in screens[0].pct}
    lowest = {gpu: screens[each.argmin()].quotes[gpu[1]] for gpu, each in values.items()}
    return gpu_log.summed_up(values, lowest, min(screens[0].quotes.values()))
