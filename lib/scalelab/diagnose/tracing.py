"""Runs the blocks in which lines are traced, and turns the ranks' reports into what each line costs the job."""

import itertools
import linecache
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from scalelab.answers.harmless import source_lines
from scalelab.diagnose import steps
from scalelab.diagnose.plan import Run
from scalelab.diagnose.wire import Message
from scalelab.results.format import LineCost, Place

TRACE_S, TRACE_SHARE, FEWEST_STEPS, MOST_STEPS = 3.0, 0.08, 3, 256
MOST_BLOCKS = 3  # while a costly line has run only once
WAITING = ("backward", "exchange")  # the kinds of line in which a rank can wait for another
MOST_EVENT_S = 3e-6  # that one event of the tracer is taken to cost
STRETCHES, LEAST_SHARE, COSTLY_SHARE, MOST_PERIOD_S = 5, 0.001, 0.03, 4.0
CONTEXT_LINES, LONGEST_LINE = 2, 300
Key = tuple[tuple[Place, ...], str, str]  # a stack, a kind and a part


@dataclass
class Trace:
    """Steps in a row."""

    ranks: list[list[steps.Step]]
    costs: list[dict[Key, dict[int, list[float]]]]  # each rank's seconds and events, by line and step
    elements: list[list[int]]  # in each rank's input, by step
    exchanged_bytes: int = 0
    waste: Message = field(default_factory=dict)
    lines: list[LineCost] = field(default_factory=list)
    facts: dict[str, float] = field(default_factory=dict)

    def add(self, replies: list[Message], passes_per_step: int) -> None:
        for rank, costs, elements, reply in zip(self.ranks, self.costs, self.elements, replies, strict=True):
            for done, stack, kind, part, seconds, events in reply["lines"]["costs"]:
                by_step = costs.setdefault((tuple(map(tuple, stack)), kind, part), defaultdict(lambda: [0, 0]))
                total = by_step[len(rank) + done // passes_per_step]
                total[:] = total[0] + seconds, total[1] + events
            elements += np.reshape(reply["lines"]["elements"], (-1, passes_per_step)).sum(1).tolist()
            rank += steps.split(reply, passes_per_step)
        self.exchanged_bytes += replies[0]["lines"]["exchanged_bytes"]


def trace(run: Run, most_steps: int) -> Trace:
    launch, stats, ranks = run.launch, run.stats, range(len(run.launch.hellos))
    found, passes = Trace([[] for _ in ranks], [{} for _ in ranks], [[] for _ in ranks]), stats.passes_per_step

    def block(count: int, step_s: float, untimed: int = 0) -> bool:
        order = {"lines": True, "goes_on": True, "untimed": untimed * passes, "passes": count * passes}
        found.add(launch.run(run.base | order, (untimed + count) * step_s), passes)
        # In the first step the tracer learns whose each function is.
        return conclude(found, [n for n in stats.kept(found.ranks, untouched=False) if n], stats.step_s)

    launch.ask("waste", stats.step_s)
    # A few steps first: tracing can slow a loop of pure Python many times over.
    block(FEWEST_STEPS, 3 * stats.step_s, untimed=int(stats.loader.get("workers", 0) > 0))
    traced_s = max(stats.step_s, min(step.total_s for step in found.ranks[0]))
    count = min(int(min(TRACE_S, TRACE_SHARE * launch.budget.seconds) / traced_s), MOST_STEPS)
    count = stats.period * -(-count // stats.period)
    for blocks in range(1, MOST_BLOCKS + 1):
        more = min(blocks * count, most_steps) - len(found.ranks[0])
        if more <= 0 or more * traced_s > launch.budget.left() / 8 or not block(more, traced_s):
            break
    launch.ask("rest", stats.step_s)
    reports = launch.ask("waste", stats.step_s)
    found.waste = max(reports, key=lambda each: sum(each["calls"].values()))
    return found


def conclude(found: Trace, kept: list[int], untraced_s: float) -> bool:
    """Fill in the lines from the steps that count. Returns whether a costly one has run only once.

    Ranks end a step together, so the one that waited least has set its length. Its lines are the job's in that step.
    """
    if not kept or not (keys := list({key for rank in found.costs for key in rank})):
        return False
    both = np.array([[[rank.get(key, {}).get(n, (0, 0)) for n in kept] for key in keys] for rank in found.costs], float)
    seconds, events = both[..., 0], both[..., 1]  # by rank, line and step
    slowed_s = seconds.sum(1).mean() - untraced_s
    event_s = np.clip(slowed_s / max(1, events.sum(1).max(0).mean()), 0, MOST_EVENT_S)
    seconds = np.maximum(0, seconds - event_s * events)
    waits = np.array([kind in WAITING for _, kind, _ in keys])
    late = seconds[:, waits].sum(1).argmin(0)
    job = np.take_along_axis(seconds, late[None, None], 0)[0]
    usual = np.sort(seconds, 0)[(len(seconds) - 1) // 2]
    step_s, once = job.sum(0).mean(), False
    found.lines = []
    for at, (stack, kind, part) in enumerate(keys):
        if (mean_s := job[at].mean()) < LEAST_SHARE * step_s:
            continue
        stalls = [n for n, each in zip(kept, job[at], strict=True) if each > job[at].max() / 4]
        rare = len(kept) >= 8 and np.median(job[at]) < job[at].max() / 10
        once |= rare and len(stalls) == 1 and mean_s > COSTLY_SHARE * step_s
        is_regular = rare and (len(stalls) > 2 or not np.median(job[at]))  # any two stalls look regular
        every, own_s = _period(stalls, kept) if is_regular else 1, seconds[:, at].mean(1)
        line = LineCost(
            stack=list(stack),
            kind=kind,
            part=part,
            samples_s=_samples(dict(zip(kept, job[at].tolist(), strict=True)), stalls, every),
            ranks=[rank for rank, each in enumerate(own_s) if waits[at] or each >= own_s.max() / 3],
            late_share=0 if waits[at] else max(0, 1 - usual[at].mean() / mean_s),
            every=every,
        )
        found.lines.append(line)
    found.lines.sort(key=lambda line: -line.seconds)
    found.facts = _batch_sizes(np.array(found.elements)[:, kept], late)
    return once


def _period(stalls: list[int], kept: list[int]) -> int:
    """Of a cost that comes in every n-th step and no other, or 1."""
    every = min((b - a for a, b in itertools.pairwise(stalls)), default=1)
    return every if stalls == [n for n in kept if (n - stalls[0]) % every == 0] else 1


def _samples(by_step: dict[int, float], stalls: list[int], every: int) -> list[float]:
    """The mean step of each period, or of each of a few stretches."""
    if every == 1:
        stretches = np.array_split(list(by_step.values()), min(STRETCHES, len(by_step)))
        return [float(stretch.sum() * len(stretches) / len(by_step)) for stretch in stretches]
    between_s = statistics.fmean(seconds for number, seconds in by_step.items() if number not in stalls)
    return [(by_step[number] + (every - 1) * between_s) / every for number in stalls]


def _batch_sizes(elements: Any, late: Any) -> dict[str, float]:
    """In how many steps the ranks' inputs differed in size, and in how many of those the late rank's was the larger."""
    smallest, largest = np.maximum(1, elements.min(0)), elements.max(0)
    uneven = largest > 1.1 * smallest
    larger = np.take_along_axis(elements, late[None], 0)[0] > (smallest + largest) / 2
    size_ratio = float(np.median((largest / smallest)[uneven])) if uneven.any() else 1
    return {
        "uneven_steps": int(uneven.sum()),
        "larger_was_late": int((uneven & larger).sum()),
        "size_ratio": size_ratio,
    }


def period(lines: list[LineCost], step_s: float) -> int:
    """Of the costliest line that comes every n-th step, if a block can hold it."""
    costly = [line for line in lines if line.seconds > COSTLY_SHARE * step_s]
    return next((line.every for line in costly if 1 < line.every <= MOST_PERIOD_S / step_s), 1)


def input_share(lines: list[LineCost]) -> float:
    return sum(line.seconds for line in lines if line.kind == "input") / (sum(line.seconds for line in lines) or 1)


def shown_path(file: str) -> str:
    """Relative to the folder that the command ran in, unless that would spell out the user's home."""
    if not file:  # no line of the user's was running
        return file
    path, home = Path(file).resolve(), Path.home().resolve()
    if path.is_relative_to(home) and not Path.cwd().is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    try:
        return Path(os.path.relpath(path)).as_posix()
    except ValueError:  # it is on another drive
        return path.name


def stored(lines: list[LineCost], places: dict[str, Place]) -> dict[str, Any]:
    """An experiment's `lines`, `places` and `source`."""
    source: dict[str, dict[int, str]] = defaultdict(dict)
    linecache.checkcache()
    named = dict.fromkeys((file, n) for file, n in itertools.chain(*(each.stack for each in lines), places.values()))
    shown = {file: shown_path(file) for file in {file for file, _ in named}}
    texts = {file: source_lines("".join(linecache.getlines(file)).removesuffix("\n")) for file in shown if file}
    for file, line in named:
        first = max(1, line - CONTEXT_LINES)
        for number, text in enumerate(texts.get(file, [])[first - 1 : line + CONTEXT_LINES], first):
            source[shown[file]][number] = text.rstrip()[:LONGEST_LINE]
    return {
        "lines": [each.model_copy(update={"stack": [(shown[f], n) for f, n in each.stack]}) for each in lines],
        "places": {topic: (shown[file], line) for topic, (file, line) in places.items()},
        "source": source,
    }
