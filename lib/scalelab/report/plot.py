"""The one style, and the few kinds of mark that every figure is made of.

A panel is a picture of its own, narrow enough to read on a phone. A page puts panels side by side where they fit.
"""

import io
import itertools
import math
import textwrap
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib import style, ticker
from matplotlib.figure import Figure

from scalelab.results.stats import Estimate
from scalelab.results.words import rounded

# Okabe and Ito's colours, which stay apart under the common colour blindnesses. Markers repeat the distinction.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#000000"]
MARKERS, DASHES = "os^DvPX*", ["--", "-.", (0, (1, 1))]
GREY = "#555555"
WIDTH_IN, DPI = 5.0, 150
STYLE: Any = dict(style.library["seaborn-v0_8-whitegrid"]) | {
    **{"grid.color": "#e6e6e6", "axes.linewidth": 0.8, "patch.edgecolor": "w", "patch.force_edgecolor": True},
    **{"xtick.major.pad": 7, "ytick.major.pad": 7},
    "font.family": "DejaVu Sans",
    "font.size": 10.5,
    **{"legend.fontsize": 9.5, "legend.frameon": False, "legend.columnspacing": 1.1, "legend.handlelength": 1.6},
    **{"legend.borderaxespad": 0.1, "legend.borderpad": 0.2},
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
}
LABEL_BOX = {"facecolor": "white", "linewidth": 0, "pad": 1}
INTERVALS = "Whiskers: 95% intervals."
PHASES = ["load", "copy", "frozen", "forward", "backward", "sync", "update"]
PHASE_COLOURS = dict(zip(PHASES, [COLOURS[i] for i in (4, 6, 2, 5, 0, 1, 3)], strict=True))

Series = Mapping[str, Sequence[tuple[Any, Any]]]


@dataclass
class Panel:
    title: str
    base64: str = ""  # of a PNG
    axes: Any = None  # while it is being drawn


@contextmanager
def panel(title: str, workers: str, note: str = INTERVALS, rows: int = 0) -> Iterator[Panel]:
    """Draw on the panel's axes inside the block. Its foot says what the `workers` were. `rows` sizes a bar chart."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH_IN, 1.75 + 0.42 * rows if rows else 4.2), layout="constrained")
        drawn = Panel(title, axes=figure.subplots())
        yield drawn
        heading = textwrap.fill(title, 46, break_on_hyphens=False)
        figure.suptitle(heading, x=0.012, ha="left", fontweight="bold", fontsize=11.5)
        axes, drawn.axes = drawn.axes, None
        entries = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        columns = 4 if max(map(len, entries), default=0) < 10 else 2 if max(map(len, entries)) < 27 else 1
        foot, legend_rows = textwrap.fill(f"{workers}. {note}", 76), math.ceil(len(entries) / columns)
        figure.set_figheight(height := figure.get_figheight() + 0.2 * legend_rows)
        foot_share = (0.15 * (foot.count("\n") + 1) + 0.08) / height
        figure.text(0.012, 0.012, foot, fontsize=8.5, color=GREY, va="bottom")
        figure.legend(entries.values(), entries, ncols=columns, loc="lower left", bbox_to_anchor=(0, foot_share))
        below = foot_share + 0.215 * legend_rows / height
        figure.set_layout_engine("constrained", rect=(0, below, 1, 1 - below))
        figure.savefig(picture := io.BytesIO(), format="png", dpi=DPI, metadata={"Software": None})
        drawn.base64 = b64encode(picture.getvalue()).decode()


def _plain(value: float, _: Any = None) -> str:
    return f"{value / 1e6:,.3g}M" if 1e6 <= value < 1e9 else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def x_axis(axes: Any, label: str, values: Sequence[float]) -> None:
    """Ticks at the measured values."""
    ticks = sorted(set(values))
    if ticks[0] > 0:
        axes.set_xscale("log")
        axes.set_xlim(ticks[0] / 1.3, ticks[-1] * 1.3)
    else:
        axes.margins(x=0.08)
    shown = ticks[:: math.ceil(sum(len(_plain(tick)) + 2 for tick in ticks) / 38)]
    axes.set_xticks(shown, [_plain(tick) for tick in shown])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(label)


def y_axis(axes: Any, label: str, log: bool = False, top: float | None = None) -> None:
    """Call after drawing. The range follows the values, and cuts an interval that is far wider than they are."""
    axes.set_ylabel(label)
    drawn = [line for line in axes.lines if line.get_gid() == "values"]
    values = [y for line in drawn for y in line.get_ydata() if y > 0] or [1]
    low, high = axes.dataLim.intervaly if drawn else (1, 1)
    if not log:
        axes.set_ylim(0, top or 1.1 * max(max(values), min(high, 1.6 * max(values))))
        return
    low, high = min(min(values), max(low, min(values) / 3)) / 1.3, max(max(values), min(high, 3 * max(values))) * 1.3
    axes.set_ylim(low, high)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if high / low > 300 else (1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(_plain))
    axes.yaxis.set_minor_locator(ticker.NullLocator())


def lines(axes: Any, series: Series, x: str, y: str, unit: str, marks: dict[str, Any], curves: Series) -> None:
    """Lines with intervals. A string in place of an estimate is a cross at the top, and a series without x a level."""
    for look, (name, own) in enumerate(series.items()):
        colour, marker = COLOURS[look % len(COLOURS)], MARKERS[look % len(MARKERS)]
        known = sorted(((at, each) for at, each in own if isinstance(each, Estimate)), key=lambda mark: mark[0] or 0)
        xs, ys = [at for at, _ in known], [each.value for _, each in known]
        if xs == [None]:
            axes.axhline(ys[0], color=colour, linewidth=1.2, linestyle=":", label=name, gid="values")
        elif known:
            spans = [[max(0, e.value - e.low) for _, e in known], [max(0, e.high - e.value) for _, e in known]]
            axes.errorbar(xs, ys, spans, fmt="none", ecolor=colour, elinewidth=1, capsize=2.5)
            axes.plot(xs, ys, label=name, gid="values", color=colour, marker=marker, markersize=5.5, linewidth=1.7)
        for at, why in (mark for mark in own if isinstance(mark[1], str) and mark[0] is not None):
            axes.plot(at, 0.98 - 0.045 * look, "x", color=colour, ms=8, mew=2, transform=axes.get_xaxis_transform())
            axes.plot([], [], "x", color=GREY, ms=8, mew=2, label=why)
    for dashes, (name, curve) in zip(itertools.cycle(DASHES), curves.items()):
        axes.plot(*zip(*curve, strict=True), color="k", linestyle=dashes, linewidth=1.2, label=name, gid="values")
    for colour, (name, mark) in zip((GREY, COLOURS[1]), (each for each in marks.items() if each[1]), strict=False):
        axes.axvline(mark.value, color=colour, linestyle="-.", linewidth=1.2, label=f"{name}: {rounded(mark)[0]}")
        axes.axvspan(mark.low, mark.high, color=colour, alpha=0.12, linewidth=0)
    if unit == "×":
        axes.axhline(1, color=GREY, linewidth=1, linestyle=":", gid="values")
    values = [each.value for own in series.values() for _, each in own if isinstance(each, Estimate)] or [1]
    sparse = [curve for curve in curves.values() if len(curve) < 10]  # a smooth one's points are no ticks
    x_axis(axes, x, [at for own in (*series.values(), *sparse) for at, _ in own if at is not None])
    y_axis(axes, y, log=unit != "%" and max(values) > 6 * min(values) > 0, top=105 if unit == "%" else None)


def name_rows(axes: Any, labels: Sequence[str], label: str) -> None:
    wrapped = [textwrap.fill(text, 24, break_long_words=False) for text in labels]
    axes.set_yticks(range(len(labels)), wrapped, fontsize=9.5)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(label)


def bars(axes: Any, rows: Sequence[tuple[str, Estimate | str]], label: str, unit: str = "") -> None:
    """Horizontal bars with intervals. A string in place of an estimate says why there is none."""
    name_rows(axes, [name for name, _ in rows], label)
    known = [estimate for _, estimate in rows if isinstance(estimate, Estimate)]
    reach = max([min(each.high, 1.6 * each.value) for each in known] + [1 if unit == "×" else 0]) or 1
    for row, (_, each) in enumerate(rows):
        if isinstance(each, str):
            axes.text(0.02 * reach, row, each, va="center", color=GREY, style="italic", fontsize=9.5, bbox=LABEL_BOX)
            continue
        spans = [[each.value - each.low], [min(each.high, reach) - each.value]]
        axes.barh(row, each.value, 0.62, xerr=spans if each.low < each.high else None, color=COLOURS[5], capsize=2.5)
        if each.high > reach:  # the interval goes on
            axes.plot(reach, row, "k>", markersize=7)
        text = rounded(each, unit)[0] + (unit if unit in ("×", "%") else "")
        axes.text(min(each.high, reach) + 0.025 * reach, row, text, va="center", fontsize=9.5, bbox=LABEL_BOX)
    if unit == "×":
        axes.axvline(1, color=GREY, linewidth=1, linestyle=":")
    axes.set_xlim(0, 1.3 * reach)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_plain))


def phase_bars(axes: Any, rows: Sequence[tuple[str, Estimate | str]], shares: Sequence[dict[str, float]]) -> None:
    """A step's time as a stack of its phases' shares, with the interval of the whole."""
    bars(axes, rows, "step time (ms)")
    colours = dict(PHASE_COLOURS)
    for row, ((_, total), own) in enumerate(zip(rows, shares, strict=True)):
        left = 0.0
        for phase in sorted(own, key=lambda phase: [*PHASES, phase].index(phase)):
            width = total.value * own[phase] if isinstance(total, Estimate) else 0
            colour = colours.setdefault(phase, str(0.8 - 0.15 * ((len(colours) - len(PHASES)) % 5)))
            axes.barh(row, width, 0.62, left=left, color=colour, linewidth=0, label=phase)
            left += width
