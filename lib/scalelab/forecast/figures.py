"""The figures of a forecast. Nothing in them is measured, so lines are dashed and marks hollow."""

from typing import Any

import pandas as pd

from scalelab.forecast.model import Scenario
from scalelab.report import plot
from scalelab.report.plot import COLOURS, GREY, Panel, panel

MODELLED: Any = {"marker": "o", "linestyle": "--", "markerfacecolor": "white", "gid": "values"}


def figures(scenario: Scenario) -> list[Panel]:
    counts = sorted({1, *scenario.workers})
    rows = pd.DataFrame(map(scenario.row, counts))
    linear = rows.samples_per_s[0] * rows.workers
    about = f"Modelled, not measured. Workers: GPUs, {scenario.gpus_per_node} to a node"
    note = f"The line assumes that {scenario.overlap:.0%} of a step can hide the all-reduce."
    point = scenario.diminishing_returns()

    def draw(axes: Any, scale: Any, label: str) -> None:
        axes.fill_between(
            counts, scale * rows.low, scale * rows.high, color=COLOURS[0], alpha=0.18, label="low to high"
        )
        axes.plot(counts, scale * rows.samples_per_s, label=label, **MODELLED)
        if point and point < counts[-1]:
            axes.axvline(point, color=GREY, linestyle="-.", linewidth=1, label=f"returns diminish: {point}")
        plot.x_axis(axes, "workers", counts)

    with panel("Modelled throughput", about, note) as speed:
        draw(speed.axes, 1, "forecast")
        speed.axes.plot(counts, linear, ":", color=GREY, label="linear", gid="values")
        plot.y_axis(speed.axes, "samples per second", log=True)
    with panel("Modelled efficiency", about, note) as share:
        draw(share.axes, 100 / linear, "in samples per second")
        if scenario.critical_batch:
            to_accuracy = 100 * rows.sooner_to_accuracy / rows.workers
            share.axes.plot(counts, to_accuracy, label="in time to accuracy", **MODELLED)
        plot.y_axis(share.axes, "efficiency (%)")
    return [speed, share]
