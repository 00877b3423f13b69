"""The figures of a rehearsal."""

import numpy as np

from scalelab.answers.times import duration, time_unit
from scalelab.rehearse.decision import hardware, name, on_best_links
from scalelab.rehearse.runs import Run
from scalelab.report import plot
from scalelab.report.plot import COLOURS, Panel, panel
from scalelab.results.format import Machine
from scalelab.results.stats import exact

BAND = "Whiskers: the 95% interval, and what one rank cannot see."
MOST_ROWS = 16


def _label(run: Run) -> str:
    return f"{name(run)}, {run.link_names}" if run.link_names else name(run)


def figures(machine: Machine, runs: list[Run]) -> list[Panel]:
    workers = f"Rehearsed on {hardware(machine)}, as rank 0"
    shown = runs if len(runs) <= MOST_ROWS else on_best_links(runs)
    panels = []
    rows = [(_label(run), run.speedup or "out of memory") for run in shown if run.speedup or not run.fits]
    if any(run.speedup for run in shown):
        with panel("The speed-up over one GPU", workers, BAND, rows=len(rows) + 1) as drawn:
            plot.bars(drawn.axes, rows, "times one GPU's samples per second", "×")
        panels.append(drawn)

    steps_s = [run.step_s.value for run in shown if run.step_s]
    if steps_s:
        timed = [run for run in shown if run.step_s]
        scale, _, unit = time_unit(max(steps_s))
        with panel("What the link adds to a step", workers, "", rows=len(timed) + 1) as drawn:
            places = range(len(timed))
            whole = scale * np.array(steps_s)
            own = whole * [run.keeps for run in timed]
            drawn.axes.barh(places, own, 0.62, color=COLOURS[5], label="with a free link")
            bars = drawn.axes.barh(places, whole - own, 0.62, own, color=COLOURS[1], label="waiting for the link")
            drawn.axes.bar_label(bars, list(map(duration, steps_s)), padding=4, fontsize=9.5)
            drawn.axes.set_xlim(0, 1.35 * max(whole))
            plot.name_rows(drawn.axes, list(map(_label, timed)), f"step time ({unit})")
        panels.append(drawn)

    peaks = {name(run): exact((run.peak_bytes or 0) / 2**30) if run.fits else "out of memory" for run in runs}
    if any(run.peak_bytes for run in runs):
        note = "It is what torch has allocated." if machine.gpus else "It is the process's resident size."
        with panel("Each GPU's peak memory", workers, note, rows=len(peaks)) as drawn:
            plot.bars(drawn.axes, list(peaks.items()), "GiB")
        panels.append(drawn)
    return panels
