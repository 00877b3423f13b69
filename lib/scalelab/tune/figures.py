"""The figures of a tuning."""

from typing import Any

import numpy as np
from matplotlib import ticker

from scalelab.answers.times import time_unit
from scalelab.causes.chain import mean_step
from scalelab.report import plot
from scalelab.report.labels import INTERVALS, Rows
from scalelab.report.plot import Panel, panel
from scalelab.results.format import Experiment
from scalelab.results.points import speedup
from scalelab.results.words import workers_were
from scalelab.tune.stored import PROOF, TOGETHER, Tuned, gain_in

COLOURS = {"advice": "#e69f00", "rejected": "#bbbbbb"}
STYLES: dict[str, dict[str, Any]] = {
    "original": {"color": plot.COLOURS[0]},
    "patched": {"color": plot.COLOURS[1], "linestyle": "--", "zorder": 3},
}


def _workers(result: Tuned, experiment: Experiment) -> str:
    return workers_were(experiment.points, experiment, result.machine)


def proof(result: Tuned) -> list[Panel]:
    measured = result.experiments.get(PROOF)
    if not measured:
        return []
    first = measured.points[0]
    scale, _, unit = time_unit(mean_step(first).value)
    with panel("The time of a step", _workers(result, measured), rows=len(measured.points)) as drawn:
        rows: Rows = [(each.name, mean_step(each).scaled(scale).clipped(0, 1e12)) for each in measured.points]
        plot.bars(drawn.axes, rows, f"step time ({unit})")
    if result.diagnosis:
        return [drawn]
    with panel("Samples per second, against the command as it is", _workers(result, measured), rows=len(rows)) as rates:
        plot.bars(rates.axes, [(each.name, speedup(each, first)) for each in measured.points[1:]], "speed-up", "×")
    return [rates, drawn]


def cures(result: Tuned) -> list[Panel]:
    timed = [each for each in result.outcomes if each.id in result.experiments]
    if not timed:
        return []
    gains = [(each.title, result.experiments[each.id]) for each in timed]
    rows: Rows = [(title + " (together)" * bool(each.facts.get(TOGETHER)), gain_in(each)) for title, each in gains]
    note = f"Each was timed beside the changes that had been kept before it. {INTERVALS}"
    workers = _workers(result, result.experiments[timed[0].id])
    with panel("What each cure gained", workers, note, rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, "speed-up", "×")
        for bar, each in zip(drawn.axes.patches, timed, strict=True):
            bar.set(label=each.status, color=COLOURS.get(each.status, bar.get_facecolor()))
    return [drawn]


def curves(result: Tuned) -> list[Panel]:
    if not result.curves:
        return []
    window = len(result.curves["original"]) // 25
    note = f"Means over {window} steps. The patched script has the original's seed, and the grey runs have others."
    with panel("The loss in a longer run", _workers(result, next(iter(result.experiments.values()))), note) as drawn:
        for name, values in reversed(result.curves.items()):
            means = np.convolve(values, np.ones(window) / window, "valid")
            style = STYLES.get(name, {"color": "#aaaaaa", "linewidth": 1})
            drawn.axes.plot(
                range(window, len(values) + 1), means, label=name if name in STYLES else "other seeds", **style
            )
        drawn.axes.set(xlabel="step", ylabel="loss")
    return [drawn]


def losses(result: Tuned) -> list[Panel]:
    firsts = {name: check.losses for name, check in result.checks.items() if check.losses}
    if not firsts:
        return []
    note = "From the same seeds and batches, on the first rank. Curves that agree hide each other."
    with panel("The loss in the first steps", _workers(result, result.experiments[PROOF]), note) as drawn:
        for look, (name, values) in enumerate(firsts.items()):
            marks = {"marker": plot.MARKERS[look], "markersize": 12 - 2.2 * look, "fillstyle": "none", "linewidth": 1}
            drawn.axes.plot(range(1, len(values) + 1), values, label=name, **marks)
        drawn.axes.set(xlabel="step", ylabel="loss")
        drawn.axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        drawn.axes.ticklabel_format(axis="y", useOffset=False)
    return [drawn]
