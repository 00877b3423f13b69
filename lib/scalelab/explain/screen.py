"""Reads the screen that a plain `nvidia-smi` prints."""

import re
from collections import defaultdict

from msgspec import Struct

from scalelab.answers.harmless import printable
from scalelab.explain.gpu_log import GpuReadings, Gpus, summed_up
from scalelab.explain.record import Evidence, Facts, Parts, Quotes, quoted

DATE = r"(?P<date>\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4})"
DRIVER = r"Driver Version:\s*(?P<driver>[\d.]{1,12})"
GPU = (
    r"\|\s*(?P<gpu>\d{1,2})\s+(?P<name>[^|]{2,40}?)\s+(?:On|Off|WDDM|TCC|MCDM|N/A)?\s*"
    r"\|\s*[\dA-Fa-f]{4,8}:\w\w:\w\w\.\d"
)
USE = (
    r"\|\s*(?:(?P<mib>\d{1,7})MiB\s*/\s*\d{1,7}MiB|[^|]{0,30})\s*"
    r"\|\s*(?:(?P<pct>\d{1,3})\s?%|N/A|ERR!|Not Supported)\s"
)
LINE = re.compile(f"{DATE}|{DRIVER}|{GPU}|{USE}")
MOST_APART = 4  # more screens, each at its own time, are a log of one machine
MOST_SCREENS = 64


class _Screen(Struct):
    date: str = ""
    driver: str | None = None
    names: Facts = {}  # these three by GPU
    pct: Facts = {}
    used_mib: Facts = {}
    quotes: Quotes = {}


class Screens:
    def __init__(self) -> None:
        self.screens = [_Screen()]
        self._open = ""  # the GPU whose second line has not come yet

    def feed(self, first: int, text: str) -> None:
        for number, line in enumerate(text.split("\n") if "MiB |" in text or "GPU-Util" in text else [], first):
            cells = LINE.search(line[:300])
            if cells:
                self._read(cells, number)

    def _read(self, cells: re.Match[str], number: int) -> None:
        date, driver, gpu, name, mib, pct = cells.groups()
        if date or (driver and self.screens[-1].names) or gpu in self.screens[-1].names:
            self.screens.append(_Screen(date or ""))
        screen = self.screens[-1]
        if driver:
            screen.driver = driver
        elif gpu:
            screen.names[gpu] = printable(name)
            self._open = gpu
        elif self._open and not date:
            screen.pct[self._open] = pct and int(pct)
            screen.used_mib[self._open] = mib and int(mib)
            screen.quotes[self._open] = quoted(number, cells.string)
            self._open = ""

    def result(self) -> Parts:
        screens = [each for each in self.screens if each.pct]
        is_log = len({each.date for each in screens}) == len(screens) > MOST_APART
        machines = {str(each.names) for each in screens}
        if is_log and len(machines) == 1 and not any(None in each.pct.values() for each in screens):
            return [_as_log(screens)]
        return list(map(_evidence, screens[:MOST_SCREENS]))


def _evidence(screen: _Screen) -> Evidence:
    facts = {
        "gpus": len(screen.pct),
        "driver": screen.driver,
        "cards": screen.names,
        "utilization_pct": screen.pct,
        "memory_used_mib": screen.used_mib,
    }
    return Evidence(kind="gpu-screen", facts=facts, quotes=screen.quotes)


def _as_log(screens: list[_Screen]) -> Evidence:
    gpus: Gpus = defaultdict(GpuReadings)
    for screen in screens:
        for gpu, pct in screen.pct.items():
            gpus["", gpu].add(pct, screen.quotes[gpu])
    return summed_up(gpus, {})
