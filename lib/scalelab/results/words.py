"""Turns estimates into words, with no more digits than their noise allows."""

import math
from collections.abc import Callable
from dataclasses import astuple

from scalelab.results.format import CPU_KINDS, Experiment, Machine, Point
from scalelab.results.points import maybe
from scalelab.results.stats import Estimate, NotMeasured

Sentence = Callable[[], str]


def number(value: float, digits: int = 3) -> str:
    if value == 0:
        return "0"
    places = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{value:.0e}" if places > 9 or value > 1e12 else f"{round(value, places):,.{max(0, places)}f}"


def rounded(estimate: Estimate, unit: str = "") -> list[str]:
    """The value and the interval's ends: two digits, three if the interval is narrow, more to tell the ends apart."""
    values = astuple(estimate)
    value, low, high = values
    if value <= 0 or low == high or high - low > value:
        return [f"{each:.0f}" if unit == "%" else number(each, 2) for each in values]
    places = 0 if unit == "%" else 1 - math.floor(math.log10(value))
    places += unit != "%" and high - low < 5 * 10**-places and not (unit == "×" and value < 1)
    ends = round(low, places), round(high, places)
    places += ends[0] == ends[1] or (unit == "×" and 1 in ends)
    places += unit == "×" and estimate.side_of(1) != 0 and 1 in (round(low, places), round(high, places))
    return [f"{round(each, places):,.{max(0, places)}f}" for each in values]


def interval(estimate: Estimate, unit: str = "") -> str:
    """Such as "1.83× (1.70 to 1.96)". A unit that is a word brings its own space."""
    value, low, high = rounded(estimate, unit)
    return f"{value}{unit}" if low == high else f"{value}{unit} ({low} to {high})"


def size(count_bytes: float) -> str:
    unit, scale = ("GiB", 2**30) if count_bytes >= 2**30 else ("MiB", 2**20) if count_bytes > 1e5 else ("KiB", 2**10)
    return f"{number(count_bytes / scale, 3 if count_bytes >= 100 * scale else 2)} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def times(value: float) -> str:
    """A ratio in running text, such as "7.6×" or "1.04×"."""
    return f"{number(value, 3 if 0.9 < value < 1.15 else 2)}×"


def versus(subject: str, baseline: str, speedup: Estimate, headline: bool = False) -> str:
    """A clause that claims a difference only if the interval leaves out 1. A headline gives the interval too."""
    side = speedup.side_of(1)
    gap = speedup.inverse() if side < 0 else speedup
    value, low, high = rounded(gap, "×")
    if not side:
        return f"we cannot tell {subject} from {baseline}" + (f" ({low} to {high}× the speed)" if headline else "")
    than = f"{'faster' if side > 0 else 'slower'} than {baseline}"
    return (
        f"{subject} ran {value}× {than} ({low} to {high})" if headline else f"{subject} ran {times(gap.value)} {than}"
    )


def sentence(clause: str) -> str:
    keeps_case = clause.startswith(("nn.", "raft_", "train_", "no_sync"))
    return (clause if keeps_case else clause[:1].upper() + clause[1:]) + ("" if clause.endswith(".") else ".")


def sentences(*writers: Sentence) -> list[str]:
    """What each writer says, or why it can say nothing."""
    said = []
    for write in writers:
        try:
            said.append(write())
        except NotMeasured as reason:
            said.append(f"Not measured: {reason}")
    return list(dict.fromkeys(sentence(text) for text in said if text))


def prose(lead: Sentence, *more: Sentence) -> str:
    """An answer, and then whichever further sentences can be written."""
    answer = " ".join(sentences(lead)).replace("Not measured:", "This run cannot answer the question.")
    return " ".join([answer, *map(sentence, filter(None, map(maybe, more)))])


def workers_noun(point: Point) -> str:
    """Such as "2 CPU cores"."""
    nouns = {
        "gpus": plural(point.workers, "GPU"),
        "partitions": f"{plural(point.workers, 'partition')} of one GPU",
        "shared-gpu": f"{point.workers} replicas sharing one GPU" if point.workers > 1 else "1 GPU",
        "cores": plural(point.workers, "CPU core"),
        "shared-cores": f"{plural(point.workers, 'worker')} on too few CPU cores",
        "rehearsed": plural(point.workers, "rehearsed GPU"),
    }
    return nouns[point.worker_kind]


def rehearsed_on(machine: Machine) -> str:
    one = "one GPU" if machine.gpus else "one CPU core, which stood in for a GPU,"
    return f"those workers were rehearsed: {one} ran the real code, and only their link was modelled"


def workers_were(points: list[Point], experiment: Experiment, machine: Machine) -> str:
    """What stood behind the word "worker", for the foot of a figure."""
    cpu = machine.cpu.replace("(R)", "").replace("(TM)", "")
    gpu = machine.gpus[0].name if machine.gpus else "GPU"
    real = {each.worker_kind for each in experiment.points} - {"rehearsed"}
    on_gpu = machine.gpus and not (real and real.issubset(CPU_KINDS))  # a rehearsal runs where its baselines do
    nouns = {
        "gpus": f"separate GPUs, {gpu}",
        "partitions": f"partitions of one {gpu}, {experiment.facts.get('partition_sms', 0):.0f} multiprocessors each",
        "shared-gpu": f"replicas sharing one {gpu}",
        "cores": f"CPU cores ({cpu})",
        "shared-cores": f"processes or threads sharing CPU cores ({cpu})",
        "rehearsed": f"rehearsed by one process on {f'one {gpu}' if on_gpu else f'a CPU ({cpu})'}",
    }
    kinds = {each.worker_kind for each in points if each.workers > 1 or each.worker_kind not in ("gpus", "shared-gpu")}
    if "shared-cores" in kinds:
        kinds.discard("cores")
    return f"Workers: {'; '.join(nouns[kind] for kind in sorted(kinds))}" if kinds else f"Worker: one whole {gpu}"


def machine_line(machine: Machine) -> str:
    gpus = f"{len(machine.gpus)} × {machine.gpus[0].name}" if machine.gpus else "no GPU used"
    return (
        f"{gpus}; {plural(machine.cores, 'core')} of {machine.cpu}; {size(machine.memory_bytes)} of memory; "
        f"{machine.system}, Python {machine.python}, torch {machine.torch}"
    )
