"""Reads the files that trainers log their metrics to: TensorBoard's events, and CSV files with a row for each step.

Their speeds and settings reach `TrainingLog` as the lines that a script would have printed.
"""

import csv
import io
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from scalelab.explain import log_lines, pace
from scalelab.explain.cells import amount, decimal_mark, split
from scalelab.explain.files import Unreadable
from scalelab.explain.pace import Tick
from scalelab.explain.training_log import TrainingLog

EVENTS = rb"(?s).{21,40}brain\.Event:"
# The surest first. Weights & Biases counts its _step up with each call of log(), unless it is given one.
STEPS = (r"(?:\w+/)?global[ _]?steps?", r"(?:train\w*/)?(?:iter(?:ation)?|steps?|batches)", "_step")
CLOCKS = (
    r"_?runtime|relative[ _]time(?: \(\w+\))?",
    r"_?time[ _]?stamp|wall[ _]?(?:clock|time)|date[ _]?time|created[ _]at",
    r"(?:train\w*/)?(?:elapsed(?:[ _]time)?|(?:total[ _])?time)(?:_s|_sec\w*| \(s\))?",
)
NOT_STEPS = r"(?i)(?<![a-z])(?:val|eval|test|hp_metric)| vs "  # Megatron also counts samples and tokens
TRAINERS_BATCH = rb'"(per_device_train_batch_size|gradient_accumulation_steps)": (\d{1,9})'
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 12
ALL_UP_TO = 30_000  # records or rows
MOST_TICKS = 10_000
MOST_SPEEDS = 150
NO_TIMES = (
    "It has steps, but no time. Lightning's CSVLogger writes none, and a chart of Weights & Biases only if time is its "
    "x axis. Give the run's TensorBoard file, or log a column such as step_time."
)
T = TypeVar("T")
Values = dict[str, list[tuple[int, int, Any]]]  # by name: the line, the step and the value


def _sampled(items: Iterable[T], first: int = 1) -> Iterator[tuple[int, T]]:
    """With their numbers. Of later ones ever fewer, and by chance, since metrics come in turns."""
    draw = random.Random(0).random
    return ((number, item) for number, item in enumerate(items, first) if number * draw() < ALL_UP_TO)


def _at_most(most: int, items: list[T]) -> list[T]:
    return items[:: math.ceil(len(items) / most) or 1]


def _as_label(name: str) -> str:
    """What a script would print for a metric, or nothing if it says nothing of speed."""
    label = re.sub(r"(?i)^(?:train(?:ing)?|perf\w*|tim(?:e|ing)s?|throughput|speed)/|_step$(?<!per_step)", "", name)
    label = re.sub(r"^device/(.*)", r"\1_per_gpu", label)  # Lightning's ThroughputMonitor
    entry = log_lines.read(f"step: 1, {label}: 2")
    return label if entry and (entry.speeds or entry.settings or entry.data) and "/val" not in name else ""


def _add_run(log: TrainingLog, title: str, ticks: list[Tick], values: Values, noun: str = "step") -> None:
    rows: dict[int, tuple[int, list[str]]] = {}
    for label, each in values.items():
        for line, step, value in _at_most(MOST_SPEEDS, each):
            rows.setdefault(step, (line, [f"step: {step}"]))[1].append(f"{label}: {value:.6f}".rstrip("0").rstrip("."))
    lines = [(line, ", ".join(fields)) for _, (line, fields) in sorted(rows.items())]
    log.add_run(title, lines, ticks, noun)


def _records(stream: io.BufferedReader) -> Iterator[bytes]:
    """Each is its length, a checksum, the event and a checksum. A running job may not have written all of its last."""
    while size := int.from_bytes(stream.read(12)[:4], "little"):
        record = stream.read(size)
        if len(stream.read(4)) == 4:
            yield record


def read_events(stream: io.BufferedReader, log: TrainingLog) -> None:
    """The clock is that of the training metric with most steps. An event's number stands for its line."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    logged: dict[str, list[tuple[int, int, float]]] = defaultdict(list)
    labels: dict[str, str] = {}
    values: Values = defaultdict(list)
    for number, record in _sampled(_records(stream)):
        try:
            event = Event.FromString(record)
        except DecodeError:
            raise Unreadable(f"It is a TensorBoard file, and its record {number:,} is damaged.") from None
        for value in event.summary.value:
            tag = value.tag
            logged[tag].append((number, event.step, event.wall_time))
            if tag not in labels:
                labels[tag] = _as_label(tag)
            if tag == "args/text_summary":  # the Trainer's
                for name, size in re.findall(TRAINERS_BATCH, b"".join(value.tensor.string_val)):
                    log.feed(number, f"{name.decode()}={int(size)}")
            elif (
                labels[tag] and value.WhichOneof("value") in ("simple_value", "tensor") and not value.tensor.string_val
            ):
                scalars = make_ndarray(value.tensor).flat[:1] if value.HasField("tensor") else [value.simple_value]
                values[labels[tag]] += [(number, event.step, each) for each in scalars]
    tags = [tag for tag in logged if not re.search(NOT_STEPS, tag) and tag != "epoch"]
    tag = max(tags, key=lambda tag: len({step for _, step, _ in logged[tag]}), default="")
    own = _at_most(MOST_TICKS, logged[tag])
    ticks = [Tick(step, at, "", (), (n, f"{tag} at step {step}, after {at - own[0][2]:.1f} s")) for n, step, at in own]
    if len({tick.step for tick in ticks}) < 2 and not values:
        raise Unreadable("It is a TensorBoard file, but no training metric in it has two steps.")
    counts_epochs = "epoch" in tag.lower() and len(own) > 1 and own[1][1] - own[0][1] == 1
    noun = "sample" if "/Samples/" in tag else "epoch" if counts_epochs else "step"  # as DeepSpeed counts
    _add_run(log, "", ticks, values, noun)


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def _first(patterns: tuple[str, ...], names: Any) -> list[str]:
    return [name for pattern in patterns for name in names if re.fullmatch(pattern, name, re.I)]


def header_of(text: str) -> Header | None:
    """That of a CSV file with a column of steps."""
    lines = [line[:100_000] for line in text.split("\n", HEADER_WITHIN_LINES + 3)[:-1]]
    for at, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        delimiter = max(DELIMITERS, key=line.count)
        cells = split(line, delimiter)
        has_steps = _first(STEPS, [cell.rpartition(" - ")[2] for cell in cells])
        if has_steps and any(len(split(row, delimiter)) == len(cells) > 1 for row in lines[at + 1 :]):
            return Header(at + 1, delimiter, cells)
    return None


def read_csv(chunks: Iterable[str], header: Header, log: TrainingLog) -> None:
    """A chart of Weights & Biases names its columns "RUN - METRIC", and has one that all runs share."""
    lines = chain.from_iterable(chunk.removesuffix("\n").split("\n") for chunk in chunks)
    *above, _ = (next(lines) for _ in range(header.line))
    log.feed(1, "\n".join(above))
    rows = {}
    for line, text in _sampled(lines, header.line + 1):
        with suppress(csv.Error):
            cells = next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True))
            if len(cells) >= len(header.cells):
                rows[line] = cells
    some = " ; ".join(chain(*_at_most(100, list(rows.values()))))
    mark = decimal_mark(some) or ("," if header.delimiter == ";" else ".")
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for at, cell in enumerate(header.cells):
        run, _, name = cell.rpartition(" - ")
        if not re.search("__M(?:IN|AX)$", name):
            runs[run][name] = at
    shared = runs.pop("", {}) if runs.keys() - {""} else {}
    shared = {"_step" if name == "Step" else name: at for name, at in shared.items()}
    for run, own in runs.items():
        own_rows = {line: cells for line, cells in rows.items() if not shared or any(cells[at] for at in own.values())}
        _read_run(log, run, shared | own, own_rows, mark)


def _read_run(log: TrainingLog, title: str, columns: dict[str, int], cells: dict[int, list[str]], mark: str) -> None:
    counter = next(iter(_first(STEPS, columns)), "")
    if not counter:
        return
    counted = [(line, row) for line, row in cells.items() if row[columns[counter]][:1].isdigit()]

    def rows(name: str, most: int) -> Iterator[tuple[int, int, str]]:
        """The line, the step and the cell, where that has a value."""
        at = columns[name]
        for line, row in _at_most(
            most, [(line, row) for line, row in counted if row[at][-1:].isdigit() or re.match(r"\d", row[at])]
        ):
            yield line, int(amount(row[columns[counter]], line, mark) or 0), row[at]

    ticks: list[Tick] = []
    for name in _first(CLOCKS, columns):
        ticks = [_tick(name, counter, mark, *row) for row in rows(name, MOST_TICKS)]
        times_s = [tick.time_s for tick in ticks]
        only_grows = times_s == sorted(times_s) and times_s[1:] and times_s[-1] > 2 * times_s[1] - times_s[0]
        if ticks and (only_grows or not re.fullmatch(CLOCKS[-1], name, re.I) or ticks[0].day):
            if re.fullmatch(CLOCKS[1], name, re.I) and not ticks[0].day and 36_000 < times_s[0] < 73_000:
                raise Unreadable(f"“{name}” may hold seconds, or a spreadsheet's days. Give dates, or name it runtime.")
            del columns[name]
            break
        ticks = []  # then it is each step's own time
    values: Values = defaultdict(list)
    for name in columns.keys() - {counter}:
        label = _as_label(name)
        for line, step, cell in rows(name, MOST_SPEEDS) if label else []:
            with suppress(Unreadable):
                values[label].append((line, step, amount(cell, line, mark)))
    if not ticks and not values:
        raise Unreadable(NO_TIMES)
    _add_run(log, title, ticks, values, "logged step" if counter == "_step" else "step")


def _tick(clock: str, counter: str, mark: str, line: int, step: int, cell: str) -> Tick:
    time_s, day = pace.time_of_day(cell) or (amount(cell, line, mark) or 0, "")
    while time_s > 1e11:  # since 1970, in a smaller unit
        time_s /= 1000
    return Tick(step, time_s, day, (), (line, f"{counter}: {step}, {clock}: {cell if day else round(time_s, 3)}"))
