"""What timing tables and training logs say about the speed-up."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise, starmap

from scalelab.answers.times import long_duration
from scalelab.explain.headers import PREFERENCE
from scalelab.explain.pace_findings import MOST_RUNS, against_first
from scalelab.explain.record import Evidence, Findings, LoggedRun, Series
from scalelab.results.findings import Finding, Quote
from scalelab.results.points import GOOD_EFFICIENCY
from scalelab.results.words import number, plural, sentence

FAR_OVER_LINEAR = 1.3
NO_GAIN = 1.1  # from one count to the next
NOUNS = {"machines": "machine", "guessed": "presumed worker"}  # by unit. Only stored explanations hold a guess
NO_SECOND_RUN = "We cannot tell how it scales without two runs on different, stated numbers of GPUs."
NETWORK = "The slow run {}crosses machines, so suspect the network first. {}"
USUAL_NODE = 8  # GPUs
REHEARSE = (
    "This tests it on one GPU: “scalelab rehearse --gpus {},{} --gpus-per-node {} --inter ethernet-10g "
    "--inter ethernet-100g --inter ib-200g COMMAND”."
)
UNSET = "Unset {}, unless the job fails without it."
# By the topic of a log's quote.
WARNINGS = {
    "unclear": (
        "cannot-tell",
        "We cannot tell what the timing here is, so this line was left out.",
        "Write it without doubt, as in “4 GPUs: 1.25 s per step”. A comma may mark a fraction or thousands.",
    ),
    "NCCL_P2P_DISABLE": ("no-p2p", "P2P is switched off, so GPUs exchange data through host memory.", UNSET),
    "NCCL_IB_DISABLE": (
        "no-infiniband",
        "InfiniBand is switched off, so machines exchange data over TCP sockets.",
        UNSET,
    ),
    "CUDA_LAUNCH_BLOCKING": ("debug-variable", "CUDA_LAUNCH_BLOCKING makes the host wait for every kernel.", UNSET),
}
# By the words of a doubt, what settles it in a log and in a table.
ASKS = {
    "the time is": ("say “per step” or “per epoch”", "name the time column seconds_per_step or epoch_seconds"),
    " batch ": (
        "add a line such as “batch 32 per GPU” or “global batch 128”",
        "give a column global_batch or batch_per_gpu",
    ),
    "the rate is": ("say “per GPU” or give the whole job's rate",),
    "data set": ("give a column of the samples in an epoch",),
    "a step is": ("give the samples of one timed step as the global batch",),
}


def _change(speedup: float) -> str:
    times = re.sub(r"(?<=\.\d)0$", "", number(max(speedup, 1 / speedup)))
    return "as fast as" if times == "1.0" else f"{times}× {'faster' if speedup > 1 else 'slower'} than"


def _workers(count: int, unit: str) -> str:
    return plural(count, NOUNS.get(unit, "worker"))


def _speed(speedup: float, series: Series) -> str:
    return (
        f"{_workers(series.workers[-1], series.unit)} are {_change(speedup)} {_workers(series.workers[0], series.unit)}"
    )


def _network(series: Series) -> str:
    """What to do if, by any reading, the speed is lost where a run first takes more machines."""
    is_stated = any(each and each > 1 for each in series.nodes)
    nodes: list[float] = (
        [each or 1 for each in series.nodes] if is_stated else [math.ceil(n / USUAL_NODE) for n in series.workers]
    )
    at = nodes.count(nodes[0]) - 1
    growth = series.workers[-1] / series.workers[at]
    kept = min(each.speedups[-1] / each.speedups[at] / growth for each in series.readings)
    if nodes[-1] <= nodes[0] or kept >= GOOD_EFFICIENCY:
        return ""
    few, many = (series.workers[end] * (USUAL_NODE if series.unit == "machines" else 1) for end in (at, -1))
    return NETWORK.format("" if is_stated else "probably ", REHEARSE.format(few, many, round(many / nodes[-1])))


def _ambiguous(series: Series, subject: str) -> Finding:
    ways = " ".join(f"If {each.meaning}, {_speed(each.speedups[-1], series)}." for each in series.readings)
    asks = [ask[-1 if series.column else 0] for doubt, ask in ASKS.items() if doubt in ways]
    lack = "what the time is of" if "the time is" in ways else "how many samples each timing stands for"
    message = sentence(f"{subject}the speed-up depends on {lack}, which is not stated")
    remedy = f"To settle it, {', and '.join(asks)}. {_network(series)}".strip()
    return Finding("ambiguous-table", "warning", f"{message} {ways}", remedy)


def _cautions(series: Series, speedup: float) -> Iterator[str]:
    if series.measure == "epoch":
        yield "That assumes the same samples in all runs, split among the workers."
    if series.batch_from_bars:
        yield "The batch is taken from the numbers of steps, which assumes that they cover the same samples."
    if series.may_count_loaders:
        yield "If those are a DataLoader's workers, this is the gain from loader workers, and not scaling."
    if series.may_be_per_gpu and 0.5 < speedup < 1.15:  # as flat as a rate per GPU would be
        multiplied = speedup * series.workers[-1] / series.workers[0]
        yield f"But if the rates are for one GPU each, {_speed(multiplied, series)}."
    if series.model_parallel:
        yield "It is not plain scaling: the GPUs split the model, and share one batch."


def _plateau(series: Series, subject: str) -> Findings:
    points = zip(series.workers, series.readings[0].speedups, series.nodes, strict=False)
    for (few, before, nodes), (many, after, more_nodes) in pairwise(points):
        if many >= 1.5 * few and after < NO_GAIN * before:
            where = " on one node" if more_nodes == 1 else ""
            remedy = where and "Suspect what a node's GPUs share: its cores, its disks and the data loading."
            if nodes != more_nodes:
                remedy = "Suspect the link between the nodes."
            gain = f"there is no gain from {few} to {many} workers{where}: {number(after / before)}× the speed"
            yield Finding("plateau", "warning", sentence(subject + gain), remedy)
            return


def _series(series: Series) -> Findings:
    speedup = series.speedup
    ratio = series.steps_per_s_ratio
    stated = series.stated_speedup
    subject = f"for {series.name}, " if series.name else ""
    if not speedup or not series.efficiency:
        yield _ambiguous(series, subject)
        return
    speed = sentence(f"{subject}{_speed(speedup, series)}, in samples per second")
    misread = ""
    if ratio and ratio < 1 < speedup and speedup > 1.1 * ratio:
        misread = (
            f"It looks slower because a step takes {number(1 / ratio, 2)}× as long. "
            f"But that step holds {number(speedup / ratio, 2)}× the samples."
        )
    elif stated and not 0.9 < stated / speedup < 1.1:
        misread = f"The table states a different speed-up, of {stated:.3g}."
    if misread:
        yield Finding("step-time-misread", "warning", f"{speed} {misread}", "Compare samples per second, not steps.")
    column = f", by “{series.column}”" if series.column else ""
    linear = f"That is {number(100 * series.efficiency, 2)}% of linear scaling{column}."
    message = " ".join([speed, linear, *_cautions(series, speedup)])
    remedy = (
        _network(series) or "Timings cannot show why. Run “scalelab diagnose” on the script, or explain its NCCL log."
    )
    if series.efficiency > FAR_OVER_LINEAR:
        remedy = "Check that the runs did the same work and all finished, and that the first did not run out of memory."
        yield Finding("faster-than-linear", "warning", f"{message} So much is seldom real.", remedy)
    elif series.efficiency >= GOOD_EFFICIENCY:
        yield Finding("scales-well", "info", message, "")
    elif speedup < 1:
        yield Finding("slower-with-more", "problem", message, remedy)
    else:
        yield Finding("scales-poorly", "warning", message, remedy)
    if len(series.workers) > 2 and len(series.readings) == 1:
        yield from _plateau(series, subject)


def _verdict(series: Series, quotes: Iterable[Quote]) -> Findings:
    return (replace(finding, quotes=tuple(dict.fromkeys(quotes))) for finding in _series(series))


def table(evidence: Evidence) -> Findings:
    for series in evidence.series():
        topics = [f"{topic} {series.name}" for topic in ("caption", "header", "first", "last")]
        yield from _verdict(series, evidence.cite(*topics))
    count = evidence.facts["rows_left_out"]
    if count:
        message = f"{plural(count, 'row')} had no timing, or no other row to compare with."
        yield evidence.finding("rows-left-out", "info", message, "", "left out")


def _as_read(run: LoggedRun, quantity: str) -> str:
    timing = run.timings[quantity]
    parts = [_workers(run.workers, run.unit) if run.workers else "workers not stated"]
    parts += [label for name, label in run.labels.items() if name != "section"]
    for name, size in run.batches.items():
        if "batch" in name or size > 1:
            parts.append(f"{name.replace('worker ', 'per-GPU ')} {size:.0f}")
    if quantity == "samples":
        whose = f" per {timing.per}" if timing.per in ("worker", "node") else ""
        parts.append(f"{number(timing.per_s, 4)} {'tokens' if timing.is_tokens else 'samples'}/s{whose}")
        parts += [f"{long_duration(1 / run.timings['step'].per_s)} per step"] if "step" in run.timings else []
    else:
        parts.append(long_duration(1 / timing.per_s) + f" per {quantity}".removesuffix(" per time"))
        parts += [f"{long_duration(timing.length / timing.per_s)} per epoch"] * bool(
            quantity == "step" and timing.of_epoch and timing.length
        )
    if run.loading:
        parts.append(f"{run.loading.share:.0%} data loading")
    if run.steps_seen and run.steps_seen < 20:
        parts.append(f"after only {run.steps_seen:.0f} steps, so with start-up")
    return ", ".join(parts)


def _listed(name: str, message: str, remedy: str, runs: list[LoggedRun], quantity: str = "") -> Finding:
    """What the runs were taken to be, with the lines that say so."""
    shown = [(run, quantity or min(run.timings, key=PREFERENCE.index)) for run in runs[:MOST_RUNS]]
    quotes = [Quote(run.file, *line) for run, own in shown for line in sorted([*run.lines, run.timings[own].line])]
    read = "; ".join(starmap(_as_read, shown)) + "; …" * (len(runs) > MOST_RUNS)
    return Finding(name, "info", f"{message}: {read}.", remedy, quotes=tuple(dict.fromkeys(quotes)))


def _compared(evidence: Evidence) -> Findings:
    runs = list(map(LoggedRun.model_validate, evidence.details["compared"]))
    rest = runs
    for series in evidence.series():
        own = sorted((run for run in runs if run.id in series.runs), key=lambda run: run.workers or 0)
        ends = [Quote(run.file, *run.timings[series.measure].line) for run in (own[0], own[-1])]
        yield from _verdict(series, ends)
        yield _listed("as-read", "The runs are", "", own, series.measure)
        rest = [run for run in rest if run not in own]
    yield from against_first(rest)
    if rest == runs:
        why = evidence.details["reason"] or NO_SECOND_RUN
        remedy = "Give a log for each number of GPUs, with a first line such as “4 GPUs, batch 32 per GPU”."
        read = _listed("cannot-tell", "The runs are" if rest[1:] else "The run is", remedy, rest)
        yield replace(read, message=f"{read.message} {why}")
    elif rest:
        yield _listed("rows-left-out", "No other run can be compared with", "", rest)


def logs(evidence: Evidence) -> Findings:
    """The first of the logs that were compared speaks for them all."""
    if evidence.details.get("compared"):
        yield from _compared(evidence)
    for topic, (name, message, remedy) in WARNINGS.items():
        if topic in evidence.quotes:
            yield evidence.finding(name, "warning", message, remedy.format(topic), topic)
