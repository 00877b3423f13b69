"""The one style, and the few kinds of mark that every figure is made of.

A panel is a picture of its own, narrow enough to read on a phone. A page puts panels side by side where they fit.
"""

import io
import math
import textwrap
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import seaborn
from matplotlib import ticker
from matplotlib.figure import Figure

from scalelab.results.format import Point, Result
from scalelab.results.stats import Estimate
from scalelab.results.words import rounded, workers_were

# Okabe and Ito's colours, which stay apart under the common colour blindnesses. Markers repeat the distinction.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#000000"]
MARKERS = "os^DvPX*"
GREY = "#555555"
WIDTH_IN, DPI = 5.0, 150
STYLE: Any = seaborn.axes_style("whitegrid", {"grid.color": "#e6e6e6"}) | {
    "font.family": "DejaVu Sans",
    "font.size": 10.5,
    "legend.fontsize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
}
LABEL_BOX = {"facecolor": "white", "linewidth": 0, "pad": 1}
INTERVALS = "Whiskers: 95% intervals over rounds."
PHASES = ["load", "copy", "frozen", "forward", "backward", "sync", "update"]
PHASE_COLOURS = dict(zip(PHASES, [COLOURS[i] for i in (4, 6, 2, 5, 0, 1, 3)], strict=True))


@dataclass
class Panel:
    title: str
    png: bytes = b""
    axes: Any = None  # while it is being drawn

    @property
    def base64(self) -> str:
        return b64encode(self.png).decode()


@contextmanager
def panel(
    title: str,
    result: Result | None,
    experiment: str,
    points: Sequence[Point] | str,
    note: str = INTERVALS,
    rows: int = 0,
) -> Iterator[Panel]:
    """Draw on the panel's axes inside the block. `points` say what the workers were; `rows` sizes a bar chart."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH_IN, 1.75 + 0.42 * rows if rows else 4.2), layout="constrained")
        drawn = Panel(title, axes=figure.subplots())
        yield drawn
        figure.suptitle(
            textwrap.fill(title, 46, break_on_hyphens=False), x=0.012, ha="left", fontweight="bold", fontsize=11.5
        )
        axes, drawn.axes = drawn.axes, None
        entries = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        workers = (
            str(points)
            if isinstance(points, str) or result is None
            else workers_were(list(points), result.experiments[experiment], result.machine)
        )
        columns = 4 if max(map(len, entries), default=0) < 10 else 2 if max(map(len, entries)) < 27 else 1
        lines = textwrap.fill(f"{workers}. {note}", 76)
        if entries:
            figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(entries) / columns))
        foot_share = (0.15 * (lines.count("\n") + 1) + 0.08) / figure.get_figheight()
        legend_share = 0.215 * math.ceil(len(entries) / columns) / figure.get_figheight()
        figure.text(0.012, 0.012, lines, fontsize=8.5, color=GREY, va="bottom")
        if entries:
            place: Any = {
                "loc": "lower left",
                "bbox_to_anchor": (0, foot_share),
                "borderaxespad": 0.1,
                "borderpad": 0.2,
            }
            figure.legend(
                entries.values(), entries, ncols=columns, frameon=False, columnspacing=1.1, handlelength=1.6, **place
            )
        figure.set_layout_engine("constrained", rect=(0, foot_share + legend_share, 1, 1 - foot_share - legend_share))
        figure.savefig(picture := io.BytesIO(), format="png", dpi=DPI, metadata={"Software": None})
        drawn.png = picture.getvalue()


def _plain(value: float, _: Any = None) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.3g}"


def x_axis(axes: Any, label: str, values: Sequence[float], log: bool = True) -> None:
    """Ticks at the measured values."""
    ticks = sorted(set(values))
    if log and ticks[0] > 0:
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


def line(axes: Any, marks: Sequence[tuple[float, Estimate | str]], label: str, look: int = 0, **style: Any) -> None:
    """A line with intervals. A string in place of an estimate says why there is none, and is a cross at the top."""
    colour, marker = COLOURS[look % len(COLOURS)], MARKERS[look % len(MARKERS)]
    if known := [(at, each) for at, each in marks if isinstance(each, Estimate)]:
        xs, ys = [at for at, _ in known], [each.value for _, each in known]
        spans = [[max(0, e.value - e.low) for _, e in known], [max(0, e.high - e.value) for _, e in known]]
        axes.errorbar(xs, ys, spans, fmt="none", ecolor=colour, elinewidth=1, capsize=2.5)
        axes.plot(xs, ys, label=label, gid="values", color=colour, marker=marker, markersize=5.5, lw=1.7, **style)
    for at, why in marks:
        if isinstance(why, str):
            edge = axes.get_xaxis_transform()
            axes.plot(at, 0.98 - 0.045 * look, "x", color=colour, markersize=8, mew=2, transform=edge)
            axes.plot([], [], "x", color=GREY, markersize=8, mew=2, label=why)


def level(axes: Any, value: float, label: str, colour: str = GREY) -> None:
    axes.axhline(value, color=colour, linewidth=1.2, linestyle=":", label=label, gid="values")


def upright(axes: Any, estimate: Estimate, label: str, colour: str = GREY) -> None:
    """A vertical line with its interval as a band."""
    axes.axvline(estimate.value, color=colour, linestyle="--", linewidth=1.2, label=f"{label}: {rounded(estimate)[0]}")
    axes.axvspan(estimate.low, estimate.high, color=colour, alpha=0.12, linewidth=0)


def name_rows(axes: Any, labels: Sequence[str], label: str) -> None:
    axes.set_yticks(
        range(len(labels)), [textwrap.fill(text, 24, break_long_words=False) for text in labels], fontsize=9.5
    )
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    axes.set_xlabel(label)


def bars(
    axes: Any, rows: Sequence[tuple[str, Estimate | str]], label: str, unit: str = "", mark: float | None = None
) -> None:
    """Horizontal bars with intervals. A string in place of an estimate says why there is none."""
    name_rows(axes, [name for name, _ in rows], label)
    known = [estimate for _, estimate in rows if isinstance(estimate, Estimate)]
    reach = max([min(each.high, 1.6 * each.value) for each in known] + [mark or 0]) or 1
    for row, (_, each) in enumerate(rows):
        if isinstance(each, str):
            axes.text(0.02 * reach, row, each, va="center", color=GREY, style="italic", fontsize=9.5, bbox=LABEL_BOX)
            continue
        spans = [[each.value - each.low], [min(each.high, reach) - each.value]]
        axes.barh(row, each.value, 0.62, xerr=spans if each.low < each.high else None, color=COLOURS[5], capsize=2.5)
        text = rounded(each, unit)[0] + unit
        axes.text(min(each.high, reach) + 0.025 * reach, row, text, va="center", fontsize=9.5, bbox=LABEL_BOX)
    if mark is not None:
        axes.axvline(mark, color=GREY, linewidth=1, linestyle=":")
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
