"""The figure of a comparison of two results."""

import textwrap

from scalelab.compare.rows import DRIFT, Row
from scalelab.report import plot
from scalelab.report.plot import COLOURS, Panel
from scalelab.results.format import Result
from scalelab.results.words import workers_were

LOOKS = {
    "faster": COLOURS[2],
    "slower": COLOURS[1],
    "may be drift": COLOURS[5],
    "different work": COLOURS[4],
    "cannot tell": "0.75",
}


def ratios(name: str, rows: list[Row], results: tuple[Result, Result]) -> Panel:
    """The settings of one experiment that were measured in both."""
    a, b = (workers_were(each.experiments[name].points, each.experiments[name], each.machine) for each in results)
    note = "Shaded: the allowance for drift between runs. Whiskers: 95% intervals."
    bars = [(textwrap.shorten(row.setting, 64, placeholder="…"), row.ratio or "") for row in rows]
    title = f"B's speed over A's: {results[0].study}, {name}"
    with plot.panel(title, a if a == b else f"A: {a}. B: {b}", note, len(rows) * 3 // 2) as drawn:
        plot.bars(drawn.axes, bars, "B's speed over A's (×)", "×")
        for bar, row in zip(drawn.axes.patches, rows, strict=False):
            bar.set(color=LOOKS[row.outcome], label=row.outcome)
        drawn.axes.axvspan(1 / DRIFT, DRIFT, color="k", alpha=0.08, linewidth=0)
    return drawn
