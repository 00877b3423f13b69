"""Works out a step's time, its stalls and its drift from the times at which steps were logged."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from scalelab.explain.record import Line, Pace, quoted

# A date is only told from another, and never worked with: 01/02 may be in either month.
CLOCK = (
    r"(?:(?P<day>\d+[-/.]\d+(?:[-/.]\d+)?|[A-Z][a-z]{2} +\d\d?|[IW]\d{4})[ T_,]+)?"
    r"(?<![\d:])(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)(?: ?(?P<half>[AP]M))?"
)
SHORTEST_S = 20  # between two readings of a clock that shows whole seconds
FEWEST_S = 5  # in all, on such a clock
NEIGHBOURS = 21
STALL = 1.5  # times what its neighbours take
STALL_SPREADS = 8  # times the median deviation, so that jitter makes none
PART_OF_A_STEP = 20  # stalls that come within so many steps, as a loader's do, are the usual pace
FEWEST_FOR_DRIFT = 10
PLOTTED = 300


class Tick(NamedTuple):
    step: int
    time_s: float
    day: str  # no time is taken between two of these, or of the epochs
    epoch: tuple[int, ...]
    line: Line


def time_of_day(text: str) -> tuple[float, str] | None:
    """The seconds, and the day that they count from."""
    clock = re.search(CLOCK, text)
    if not clock:
        return None
    hours = int(clock[2]) % 12 if clock["half"] else int(clock[2])
    return 3600 * hours + 60 * int(clock[3]) + float(clock[4].replace(",", ".")), f"{clock['day']} {clock['half']}"


def _stretches(ticks: Sequence[Tick]) -> Iterator[list[Tick]]:
    """In each, the steps and the clock go on. Several ranks may log one step, and not always in turn."""
    counts_on = all(after.step > before.step for before, after in pairwise(ticks) if after.epoch != before.epoch)
    stretch = [ticks[0]]
    for tick in ticks[1:]:
        last = stretch[-1]
        is_same = tick.day == last.day and (counts_on or tick.epoch == last.epoch)
        if is_same and tick.step > last.step and tick.time_s >= last.time_s:
            stretch.append(tick)
        elif not (is_same and stretch[-3:][0].step <= tick.step <= last.step):
            yield stretch
            stretch = [tick]
    yield stretch


def _intervals(ticks: Sequence[Tick]) -> Iterator[tuple[Tick, Tick]]:
    is_coarse = not any(tick.time_s % 1 for tick in ticks)
    for start, *later in _stretches(ticks):
        whole_s = later[-1].time_s - start.time_s if later else 0
        least_s = min(SHORTEST_S, max(FEWEST_S, whole_s)) if is_coarse else 1e-6
        for end in later:
            if end.time_s - start.time_s >= least_s:
                yield start, end
                start = end


def of(ticks: Sequence[Tick], noun: str = "step") -> Pace | None:
    intervals = list(_intervals(ticks)) if ticks else []
    intervals = intervals[len(intervals) > 2 :]  # the first holds the warm-up
    if not intervals:
        return None
    steps, seconds = np.transpose([(end.step - start.step, end.time_s - start.time_s) for start, end in intervals])
    each_s = seconds / steps
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(each_s, NEIGHBOURS // 2, "symmetric"), NEIGHBOURS)
    usual_s = np.median(windows, axis=1)
    jitter_s = np.median(abs(each_s - usual_s))
    stalled = each_s > np.maximum(STALL * usual_s, usual_s + STALL_SPREADS * jitter_s)
    lost_s = (seconds - steps * usual_s) * stalled
    counted_s = seconds if stalled.sum() > max(3, steps.sum() / PART_OF_A_STEP) else seconds - lost_s
    ends = np.cumsum(steps)
    fifths = ends - steps < ends[-1] / 5, ends > ends[-1] * 4 / 5
    early_s, late_s = (counted_s[fifth].sum() / steps[fifth].sum() for fifth in fifths)
    worst = intervals[lost_s.argmax()][1]
    plotted = (part[each_s[part].argmax()] for part in np.array_split(range(len(steps)), min(PLOTTED, len(steps))))
    return Pace(
        noun=noun,
        step_s=counted_s.sum() / steps.sum(),
        mean_step_s=seconds.sum() / steps.sum(),
        steps=int(steps.sum()),
        stalls=int(stalled.sum()),
        stall_share=lost_s.sum() / seconds.sum(),
        longest_stall_s=lost_s.max(),
        longest_stall_step=worst.step,
        drift_s=(early_s, late_s) if len(steps) >= FEWEST_FOR_DRIFT else None,
        plot=[(intervals[0][0].step + ends[at], each_s[at]) for at in plotted],
        lines=[quoted(*tick.line) for tick in (intervals[0][0], intervals[-1][1], worst)],
    )
