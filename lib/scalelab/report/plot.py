"""The one style, and the general figures, which seaborn draws from a tidy table of our own estimates.

A panel is a picture of its own, narrow enough to read on a phone. A page puts panels side by side where they fit.
Importing seaborn takes a second, so import this module only to draw.
"""

import io
import math
import textwrap
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import style, ticker
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from scalelab.report.labels import INTERVALS, Curves, Marks, Rows
from scalelab.results.stats import Estimate
from scalelab.results.words import rounded

# Okabe and Ito's colours, which stay apart under the common colour blindnesses. Markers repeat the distinction.
GREY = "#555555"
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", GREY, "#000000"]
MARKERS = "os^DvPX*"
PHASE_COLOURS = {
    "load": "#E69F00",
    "copy": GREY,
    "frozen": "#009E73",
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "sync": "#D55E00",
    "update": "#CC79A7",
}
STYLE = [sns.axes_style("whitegrid"), Path(__file__).parent / "templates/figure.mplstyle"]
LABEL_BOX = {"facecolor": "white", "linewidth": 0, "pad": 1}
# The tidy table has a row for an estimate and for each end of its interval. So their median is the estimate, their
# range is our interval, and seaborn's bootstrap plays no part.
OWN_INTERVALS = {"estimator": "median", "errorbar": ("pi", 100)}


@dataclass
class Panel:
    title: str
    axes: Any  # while it is being drawn
    base64: str = ""  # of a PNG


@contextmanager
def panel(title: str, workers: str, note: str = INTERVALS, rows: int = 0) -> Iterator[Panel]:
    """Draw on the panel's axes inside the block. Its foot says what the `workers` were. `rows` sizes a bar chart."""
    with style.context(STYLE), sns.color_palette(COLOURS):
        figure = Figure()
        body: Any = figure.subfigures()  # so that the legend lies above the foot
        drawn = Panel(title, body.subplots())
        yield drawn
        figure.suptitle(textwrap.fill(title, 46, break_on_hyphens=False), x=0.012, ha="left")
        figure.supxlabel(textwrap.fill(f"{workers}. {note}", 73), x=0.012, ha="left", color=GREY)
        drawn.axes.legend_ = None  # seaborn's would cover the data
        entries = {label: handle for handle, label in zip(*drawn.axes.get_legend_handles_labels(), strict=True)}
        longest = max(map(len, entries), default=0)
        columns = 4 if longest < 10 else 2 if longest < 27 else 1
        if entries:
            body.legend(entries.values(), entries, ncols=columns, loc="outside lower left")
        figure.set_size_inches(5, (1.75 + 0.42 * rows if rows else 4.2) + 0.2 * math.ceil(len(entries) / columns))
        picture = io.BytesIO()
        FigureCanvasAgg(figure).print_png(picture, metadata={"Software": None})  # savefig would draw it twice
        drawn.base64 = b64encode(picture.getvalue()).decode()


def _tidy(rows: Rows, places: Sequence[Any]) -> pd.DataFrame:
    """Each estimate at its place on the other axis. One that has no interval takes a single row."""
    records = [
        (setting, place, value)
        for (setting, estimate), place in zip(rows, places, strict=True)
        if isinstance(estimate, Estimate)
        for value in (astuple(estimate) if estimate.low < estimate.high else [estimate.value])
    ]
    return pd.DataFrame(records, columns=["setting", "place", "value"])


def _plain(value: float, _: object = None) -> str:
    return f"{value / 1e6:,.3g}M" if 1e6 <= value < 1e9 else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def x_axis(axes: Any, label: str, values: Sequence[float]) -> None:
    """Ticks at the measured values."""
    ticks = sorted(set(values))
    if ticks[0] > 0:
        axes.set(xscale="log", xlim=(ticks[0] / 1.3, ticks[-1] * 1.3))
    shown = ticks[:: math.ceil(sum(len(_plain(tick)) + 2 for tick in ticks) / 38)]
    axes.set(xlabel=label, xticks=shown, xticklabels=map(_plain, shown))
    axes.minorticks_off()


def y_axis(axes: Any, label: str, log: bool = False, top: float | None = None) -> None:
    """Call after drawing. The range follows the values, and cuts an interval that is far wider than they are."""
    values = [y for line in axes.lines if line.get_gid() == "values" for y in line.get_ydata() if y > 0] or [1]
    low, high = axes.dataLim.intervaly
    high = max(*values, min(high, (3 if log else 1.6) * max(values)))
    axes.set(ylabel=label, ylim=(0, top or 1.1 * high))
    if log:
        low = min(*values, max(low, min(values) / 3))
        axes.set(ylim=(low / 1.3, high * 1.3), yscale="log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=[1] if high / low > 180 else [1, 2, 5]))
        axes.yaxis.set_major_formatter(_plain)
        axes.minorticks_off()


def lines(
    axes: Any,
    rows: Rows,
    places: list[Any],
    x: str,
    y: str,
    unit: str,
    marks: Marks,
    curves: Curves,
    every: Sequence[str] = (),
) -> None:
    """A line for each setting's name. A reason is a cross above the axes, and a setting without a place is a level.

    A name takes its colour from its place among `every` name of the experiment, so it keeps it in the next figure.
    """
    table = _tidy(rows, places)
    names = dict(rows)
    order = dict.fromkeys(every) if names.keys() <= set(every) and len(set(every)) <= len(COLOURS) else names
    colours = dict(zip(order, cycle(COLOURS)))
    if table.place.count():
        sns.lineplot(
            table.dropna(),
            x="place",
            y="value",
            hue="setting",
            palette=colours,
            style="setting",
            markers=dict(zip(order, cycle(MARKERS))),
            dashes=False,
            err_style="bars",
            err_kws={"elinewidth": 1, "capsize": 2.5},
            markeredgecolor="auto",
            markersize=5.5,
            gid="values",
            ax=axes,
            **OWN_INTERVALS,
        )
    crosses: Counter[float] = Counter()
    for (name, estimate), place in zip(rows, places, strict=True):
        if isinstance(estimate, Estimate):
            if place is None:
                axes.axhline(estimate.value, color=colours[name], linestyle=":", label=name, gid="values")
        elif place is not None:
            height = 1.02 + 0.045 * crosses[place]
            crosses[place] += 1
            above = axes.get_xaxis_transform()
            axes.plot(place, height, "x", color=colours[name], ms=8, mew=2, transform=above, clip_on=False)
            axes.plot([], "x", color=GREY, ms=8, mew=2, label=estimate)
    for dashes, (name, curve) in zip(cycle(["k--", "k-.", "k:"]), curves.items()):
        axes.plot(curve.keys(), curve.values(), dashes, linewidth=1.2, label=name, gid="values")
    for colour, (name, mark) in zip(cycle([GREY, COLOURS[1]]), marks.items()):
        if mark:
            axes.axvline(mark.value, color=colour, linestyle="-.", linewidth=1.2, label=f"{name}: {rounded(mark)[0]}")
            axes.axvspan(mark.low, mark.high, color=colour, alpha=0.12, linewidth=0)
    if unit == "×":
        axes.axhline(1, color=GREY, linewidth=1, linestyle=":", gid="values")
    modelled = [place for curve in curves.values() if len(curve) < 10 for place in curve]  # a smooth one has no ticks
    x_axis(axes, x, [*{*places} - {None}, *modelled])
    values = table.groupby(["setting", "place"], dropna=False).value.median()
    y_axis(axes, y, log=unit != "%" and values.max() > 6 * values.min() > 0, top=105 if unit == "%" else None)


def name_rows(axes: Any, labels: Sequence[str], label: str) -> None:
    wrapped = [textwrap.fill(text, 24, break_long_words=False) for text in labels]
    axes.set_yticks(range(len(labels)), wrapped, fontsize=9.5)
    axes.set(xlabel=label, ylabel="", ylim=(len(labels) - 0.4, -0.6))
    axes.grid(axis="y", visible=False)


def bars(axes: Any, rows: Rows, label: str, unit: str = "") -> None:
    """Horizontal bars with intervals. An arrow ends an interval that is far longer than any bar."""
    ends = [min(each.high, 1.6 * each.value) for _, each in rows if isinstance(each, Estimate)]
    reach = max([*ends, unit == "×"]) or 1
    places = range(len(rows))
    table = _tidy(rows, places)
    sns.barplot(
        x=table.value.clip(upper=reach),
        y=table.place,
        order=places,
        orient="y",
        color=COLOURS[5],
        saturation=1,
        width=0.62,
        capsize=0.15,
        err_kws={"color": "k", "linewidth": 1.2},
        ax=axes,
        **OWN_INTERVALS,
    )
    name_rows(axes, [name for name, _ in rows], label)
    for row, (_, each) in enumerate(rows):
        if isinstance(each, str):
            axes.text(0.02 * reach, row, each, va="center", color=GREY, style="italic", fontsize=9.5, bbox=LABEL_BOX)
            continue
        if each.high > reach:
            axes.plot(reach, row, "k>")
        text = rounded(each, unit)[0] + (unit if unit in ("×", "%") else "")
        axes.text(min(each.high, reach) + 0.025 * reach, row, text, va="center", fontsize=9.5, bbox=LABEL_BOX)
    if unit == "×":
        axes.axvline(1, color=GREY, linewidth=1, linestyle=":")
    axes.set_xlim(0, 1.3 * reach)
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(_plain)


def phase_bars(axes: Any, rows: Rows, shares: list[dict[str, float]]) -> None:
    """A step's time as a stack of its phases' shares, with the interval of the whole."""
    bars(axes, rows, "step time (ms)")
    step_ms = _tidy(rows, range(len(rows))).groupby("place").value.median()
    table = pd.DataFrame(shares).mul(step_ms, axis="index").fillna(0)
    others = [phase for phase in table if phase not in PHASE_COLOURS]
    left = 0
    for phase, colour in (PHASE_COLOURS | dict(zip(others, cycle(["0.8", "0.65", "0.5", "0.2"])))).items():
        if phase in table:
            axes.barh(table.index, table[phase], 0.62, left, color=colour, linewidth=0, label=phase)
            left = left + table[phase]
