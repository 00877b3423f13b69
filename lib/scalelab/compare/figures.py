"""The figure of a comparison of two results."""

import textwrap

from matplotlib import ticker

from scalelab.compare.pairing import DRIFT, Row, pair_points
from scalelab.report import plot
from scalelab.report.plot import COLOURS, GREY, Panel, panel
from scalelab.results.format import Result
from scalelab.results.words import rounded, workers_were

LOOKS = {
    "faster": (COLOURS[2], ">"),
    "slower": (COLOURS[1], "<"),
    "may be drift": (GREY, "s"),
    "different work": (COLOURS[4], "x"),
    "cannot tell": (GREY, "o"),
}


def ratios(rows: list[Row], results: tuple[Result, Result]) -> Panel:
    """The settings of one experiment that were measured in both."""
    name, found = rows[0].experiment, [(row, row.ratio) for row in rows if row.ratio]
    pairs = pair_points(results, name)
    a, b = (
        workers_were([pair[side] for pair in pairs], each.experiments[name], each.machine).partition(": ")[2]
        for side, each in enumerate(results)
    )
    workers = f"Workers: {a}" if a == b else f"Workers in A: {a}. In B: {b}"
    note = f"Shaded: the allowance for drift between runs. {plot.INTERVALS}"
    labels = [textwrap.fill(textwrap.shorten(row.setting, 90, placeholder="…"), 32) for row in rows]
    with panel(f"B's speed over A's: {results[0].study}, {name}", workers, note, len(rows) + 1) as drawn:
        axes = drawn.axes
        plot.name_rows(axes, [""] * len(rows), "B's speed over A's (×)")
        axes.set_yticklabels(labels, fontsize=8)
        axes.axvspan(1 / DRIFT, DRIFT, color=GREY, alpha=0.12, linewidth=0)
        axes.axvline(1, color=GREY, linewidth=1, linestyle=":")
        for at, (row, ratio) in enumerate(found):
            colour, marker = LOOKS[row.outcome]
            axes.plot([ratio.low, ratio.high], [at, at], "|-", color=colour, linewidth=1)
            axes.plot(ratio.value, at, marker, color=colour, label=row.outcome)
            axes.text(
                1.03, at, f"{rounded(ratio, '×')[0]}×", va="center", fontsize=9, transform=axes.get_yaxis_transform()
            )
        values = [2 / 3, 3 / 2, *(ratio.value for _, ratio in found)]  # so that the ticks at 0.5 and 2 show
        low, high = min(values) / 1.4, max(values) * 1.4
        axes.set(xscale="log", xlim=(low, high))
        axes.xaxis.set_major_locator(ticker.LogLocator(2 if high / low < 40 else 10, numticks=6))
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    return drawn
