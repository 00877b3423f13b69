"""Turns estimates into words, with no more digits than their noise allows."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Literal

from scalelab.results.format import CPU_KINDS, Experiment, Machine, Point
from scalelab.results.stats import Estimate, NotMeasured

Outcome = Literal["held", "partly held", "did not hold", "cannot tell", "not tested"]
Sentence = Callable[[], str]
_BY_SIDE: dict[int, Outcome] = {1: "held", 0: "cannot tell", -1: "did not hold"}


@dataclass(frozen=True)
class Claim:
    """An answer that was given in the forum, and how it fared."""

    said: str
    outcome: Outcome
    evidence: str


def number(value: float, digits: int = 3) -> str:
    if value == 0:
        return "0"
    places = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{value:.0e}" if places > 9 or value > 1e12 else f"{round(value, places):,.{max(0, places)}f}"


def rounded(estimate: Estimate, unit: str = "") -> list[str]:
    """The value and the interval's ends: two digits, three if the interval is narrow, more to tell the ends apart."""
    value, low, high = values = estimate.value, estimate.low, estimate.high
    if value <= 0 or low == high or high - low > value:
        return [f"{each:.0f}" if unit == "%" else number(each, 2) for each in values]
    places = 0 if unit == "%" else 1 - math.floor(math.log10(value))
    places += unit != "%" and high - low < 5 * 10**-places and not (unit == "×" and value < 1)
    ends = round(low, places), round(high, places)
    places += ends[0] == ends[1] or (unit == "×" and 1 in ends)
    places += unit == "×" and estimate.side_of(1) != 0 and 1 in (round(low, places), round(high, places))
    return [f"{round(each, places):,.{max(0, places)}f}" for each in values]


def miss(predicted_over_measured: Estimate) -> str:
    """Such as "6% over"."""
    off = 100 * (predicted_over_measured.value - 1)
    return "within 1% of" if abs(off) < 1 else f"{abs(off):.0f}% {'over' if off > 0 else 'under'}"


def interval(estimate: Estimate, unit: str = "") -> str:
    """Such as "1.83× (1.70 to 1.96)". A unit that is a word brings its own space."""
    value, low, high = rounded(estimate, unit)
    return f"{value}{unit}" if low == high else f"{value}{unit} ({low} to {high})"


def time_unit(whole_s: float) -> tuple[float, int, str]:
    """The scale, decimal places and name that give a time of `whole_s` three digits."""
    scale, unit = (1, "s") if whole_s >= 1 else (1000, "ms")
    return scale, max(0, 2 - math.floor(math.log10(max(whole_s * scale, 1e-3)))), unit


def duration(seconds: float, whole_s: float = 0) -> str:
    """Such as "52.3 ms". As a part of `whole_s`, it gets the unit and the last digit of that."""
    scale, places, unit = time_unit(whole_s or abs(seconds))
    return f"{seconds * scale:z,.{places}f} {unit}"


def durations(estimate: Estimate, whole_s: float = 0) -> str:
    """Such as "52.3 ms (49.0 to 55.6)"."""
    value, low, high = (duration(each, whole_s or abs(estimate.value)) for each in astuple(estimate))
    return f"{value} ({low.split()[0]} to {high.split()[0]})"


def size(count_bytes: float) -> str:
    unit, scale = ("GiB", 2**30) if count_bytes >= 2**30 else ("MiB", 2**20) if count_bytes > 1e5 else ("KiB", 2**10)
    return f"{number(count_bytes / scale, 3 if count_bytes >= 100 * scale else 2)} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def versus(subject: str, baseline: str, speedup: Estimate) -> str:
    """A clause that claims a difference only if the interval leaves out 1."""
    if side := speedup.side_of(1):
        return (
            f"{subject} ran {'faster' if side > 0 else 'slower'} than {baseline}, at {interval(speedup, '×')} the speed"
        )
    return f"we cannot tell {subject} from {baseline}, at {interval(speedup, '×')} the speed"


def sentence(clause: str) -> str:
    keeps_case = clause.startswith(("nn.", "raft_", "train_"))
    return (clause if keeps_case else clause[:1].upper() + clause[1:]) + ("" if clause.endswith(".") else ".")


def sentences(*writers: Sentence) -> list[str]:
    """What each writer says, or why it can say nothing."""
    said = []
    for write in writers:
        try:
            said.append(sentence(text) if (text := write()) else "")
        except NotMeasured as reason:
            said.append(f"Not measured: {reason}")
    return [text for text in dict.fromkeys(said) if text]


def prose(*writers: Sentence) -> str:
    """The sentences that can be written. An answer's first one is short and direct, and the rest is its evidence."""
    said, reasons = [], []
    for write in writers:
        try:
            said += [sentence(text)] if (text := write()) else []
        except NotMeasured as reason:
            reasons.append(str(reason))
    return " ".join(said) or f"This run cannot answer the question. {reasons[0]}"


def claim(said: str, judge: Callable[[], tuple[Outcome, str]]) -> Claim:
    try:
        outcome, evidence = judge()
    except NotMeasured as reason:
        return Claim(said, "not tested", str(reason))
    return Claim(said, outcome, sentence(evidence))


def held_if_above(estimate: Estimate, threshold: float) -> Outcome:
    return _BY_SIDE[estimate.side_of(threshold)]


def held_if_below(estimate: Estimate, threshold: float) -> Outcome:
    return _BY_SIDE[-estimate.side_of(threshold)]


def workers_noun(point: Point) -> str:
    """Such as "2 CPU cores"."""
    nouns = {
        "gpus": plural(point.workers, "GPU"),
        "partitions": f"{plural(point.workers, 'partition')} of one GPU",
        "shared-gpu": f"{point.workers} replicas sharing one GPU" if point.workers > 1 else "1 GPU",
        "cores": plural(point.workers, "CPU core"),
        "shared-cores": f"{plural(point.workers, 'worker')} on too few CPU cores",
    }
    return nouns[point.worker_kind]


def workers_were(points: list[Point], experiment: Experiment, machine: Machine) -> str:
    """What stood behind the word "worker", for the foot of a figure."""
    widest = max(points, key=lambda point: point.workers)
    gpu = machine.gpus[0] if machine.gpus else None
    if gpu is None or widest.worker_kind in CPU_KINDS:
        shared = "processes or threads sharing " if widest.worker_kind == "shared-cores" else ""
        return f"Workers: {shared}CPU cores ({machine.cpu.replace('(R)', '').replace('(TM)', '')})"
    if widest.worker_kind == "partitions":
        return (
            f"Workers: partitions of one {gpu.name}, {experiment.facts['partition_sms']:.0f} "
            f"of {gpu.multiprocessors} SMs each"
        )
    if widest.workers == 1:
        return f"Worker: one whole {gpu.name}"
    return f"Workers: {'separate GPUs,' if widest.worker_kind == 'gpus' else 'replicas sharing one'} {gpu.name}"


def machine_line(machine: Machine) -> str:
    gpus = f"{len(machine.gpus)} × {machine.gpus[0].name}" if machine.gpus else "no GPU used"
    return (
        f"{gpus}; {plural(machine.cores, 'core')} of {machine.cpu}; {size(machine.memory_bytes)} of memory; "
        f"{machine.system}, Python {machine.python}, torch {machine.torch}"
    )
