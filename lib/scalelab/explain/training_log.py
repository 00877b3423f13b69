"""Finds the runs in a training log or among typed lines: each one's settings and speeds, and the lines that say so."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct

from scalelab.explain import log_lines, post, typed
from scalelab.explain.cells import FOREIGN, GPU_TYPE
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import Measure
from scalelab.explain.log_lines import LogLine
from scalelab.explain.pace import Tick
from scalelab.explain.record import Evidence, Labels, Line, Numbers, Quotes, quoted
from scalelab.explain.units import Speed

SWITCH = r"\b(NCCL_P2P_DISABLE|NCCL_IB_DISABLE|CUDA_LAUNCH_BLOCKING)(?:=|['\"]\] ?= ?)['\"]?1\b"
# What a command or a typed name says of a run.
LABELS = {
    "variant": r"\b(?:d?dp|fsdp|deepspeed|zero ?\d|horovod|gloo|docker|compiled?)\b",
    "precision": r"\b(?:[bf]f?p?(?:16|32)|tf32|amp)\b(?!\W*false)",
    "model": r"\b(?:res(?:net|next)|bert|gpt|vit|llama|yolo|u ?net|vgg|efficientnet|mobilenet|t5)[\w.-]*",
    "gpu type": GPU_TYPE,
}
BEGINNINGS = {"launch", "began", "alone", "gpus", "machines"}  # settings that begin a run, even if nothing differs
SIGNS = ("it/s", "s/it", "per_second", "loss", "Loss", "samples/s", "step", "Step", "iter")  # a long log must show one
LONG_BYTES = 2**21
MOST_ALIKE = 200
THEN_EVERY = 47  # with any multiple of 210 added, it is out of step with a loader's workers
MOST_RUNS = 200
MOST_STEPS_PER_S = 2000  # a faster bar counts bytes or files
DIGITS_AND_SIGNS = bytes(range(65)).replace(b"\n", b"")  # what ASCII has before its letters


class Reading(NamedTuple):
    per_s: float
    line: Line
    speed: Speed
    meaning: Measure
    entry: LogLine


Track = list[Reading]  # what one statement of the program printed


class Section(Struct):
    """The part of a file that is one run's."""

    settings: Numbers = {}
    lines: list[Line] = []  # that give them
    labels: Labels = {}
    tracks: dict[Any, Track] = {}
    ticks: dict[tuple[str, str], list[Tick]] = {}  # by the shape of their lines, and what they count
    title: str = ""  # of a run in a file of metrics
    has_metrics: bool = False

    def add(self, settings: Numbers, line: Line) -> None:
        self.settings |= settings
        if settings:
            self.lines.append(line)

    def only_prepared(self) -> bool:
        """Whether it has only bars without a name, before a “Running training”."""
        return "began" not in self.settings and not any(shape for shape, *_ in self.tracks)


def _labels(text: str) -> Labels:
    words = {name: re.findall(pattern, text.replace("_", " "), re.I) for name, pattern in LABELS.items()}
    return {name: " ".join(dict.fromkeys(each)) for name, each in words.items() if each}


class TrainingLog:
    """What a log says of a run comes before its timings, so settings wait in `next` until a timing follows."""

    def __init__(self) -> None:
        self.post = Evidence(kind="prose", facts={"speedup": None})  # quotes timings that are not read
        self.sections: list[Section] = []
        self.next = Section()
        self.batches: list[tuple[Numbers, Line]] = []  # of the captions
        self.quotes: Quotes = {}
        self._title = ""
        self._measure = ""
        self._alike: dict[bytes, int] = {}

    def feed(self, first: int, text: str) -> None:
        is_long = first > 1 or len(text) > LONG_BYTES
        if is_long and not self.sections and not any(sign in text for sign in SIGNS):
            return
        lines = text.split("\n")
        shapes = text.encode("ascii", "ignore").translate(None, DIGITS_AND_SIGNS).split(b"\n")
        every = THEN_EVERY + 210 * (len(lines) // 20_000)
        for at, shape in enumerate(shapes):
            seen = self._alike[shape] = self._alike.get(shape, 0) + 1
            is_due = seen <= MOST_ALIKE or not seen % every
            if is_due and len(self.sections) <= MOST_RUNS and "NCCL INFO" not in lines[at]:
                with suppress(Unreadable):  # a damaged number costs only its line
                    self._line((first + at, lines[at]), recurs=seen > 1)
        if len(self._alike) > 50 * MOST_ALIKE:
            self._alike.clear()

    def add_run(self, title: str, lines: list[Line], ticks: list[Tick], noun: str) -> None:
        """From a file of metrics. Its settings hold for all of it."""
        entries = [(entry, line) for line in lines if (entry := log_lines.read(line[1]))]
        for entry, line in entries:
            self.next.add(dict(entry.settings.items() - self.next.settings.items()), line)
            entry.settings = {}
        self.next.settings["launch"] = 1
        section = self._current()
        section.title = title
        section.has_metrics = True
        section.ticks["", noun] = ticks
        for entry, line in entries:
            self._logged(entry, line)

    def _line(self, line: Line, recurs: bool) -> None:
        text = line[1]
        if re.search(FOREIGN, text[:300]):
            return
        said = typed.read(text)
        if said:
            self._typed(said, line)
            return
        entry = log_lines.read(text)
        if entry and (entry.is_sure or recurs):
            self._logged(entry, line)
        else:
            post.note(self.post, *line)

    def _typed(self, said: typed.TypedLine, line: Line) -> None:
        # The settings above a count may be of another run, and are forgotten.
        if said.workers:
            self.next = Section(labels=_labels(line[1].partition(":")[0]) | {"variant": said.name})
            if self.batches and not said.numbers:
                self.next.add(*self.batches[-1])
            self.next.add(said.numbers | {said.unit: said.workers, "nodes": said.nodes}, line)
        else:
            if said.numbers:
                self.next.add(said.numbers, line)
                self.batches.append((said.numbers, line))
            self._title = said.name or self._title
            self._measure = said.measure or self._measure
        if said.speed:
            self._logged(
                LogLine(speeds=[said.speed._replace(label=said.measure or self._measure)], shape="typed"), line
            )
            self.next.settings["launch"] = 1  # no log belongs to this run

    def _logged(self, entry: LogLine, line: Line) -> None:
        if entry.shape == "command":
            self.next.labels = _labels(line[1]) | self.next.labels
            self.quotes = dict.fromkeys(re.findall(SWITCH, line[1]), quoted(*line)) | self.quotes
        elif "batch" in self.next.settings:  # a later one is for validation
            entry.settings.pop("batch", None)
        if "began" in entry.settings and self.sections and self.sections[-1].only_prepared() and not self.next.settings:
            self.next = self.sections.pop()
            self.next.tracks.clear()
        self.next.add(entry.settings, line)
        if entry.clock:
            ticks = self.next.ticks.setdefault((entry.shape, entry.noun), [])
            ticks.append(Tick(entry.progress[-1], *entry.clock, entry.progress[:-1], line))
            if ticks[1:] or (self.sections and not self.next.settings):  # one alone may stand among a run's settings
                self._current()
        for speed in entry.speeds:
            parsed = speed.parsed(line[0])
            if speed.is_in_doubt:
                self.quotes.setdefault("unclear", quoted(*line))
            elif parsed:
                meaning, per_s = parsed
                key = entry.shape, entry.length, speed.label, meaning.quantity
                if meaning.quantity != "step" or per_s < MOST_STEPS_PER_S:
                    self._current().tracks.setdefault(key, []).append(Reading(per_s, line, speed, meaning, entry))

    def _current(self) -> Section:
        """The one that a timing belongs to."""
        waiting = self.next.settings
        if not self.sections or waiting.keys() & BEGINNINGS or waiting.items() - self.sections[-1].settings.items():
            self.next.labels["section"] = self._title
            self.sections.append(self.next)
            self._alike = dict.fromkeys(self._alike, 1)
        else:
            for key, ticks in self.next.ticks.items():
                self.sections[-1].ticks.setdefault(key, []).extend(ticks)
        self.next = Section()
        return self.sections[-1]
