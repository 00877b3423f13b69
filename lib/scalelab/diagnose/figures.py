"""The figures of a diagnosis."""

from scalelab.answers.times import duration, time_unit
from scalelab.causes.breakdown import EXPERIMENT, Breakdown, mean_step, measured
from scalelab.diagnose.advice import MEANINGS
from scalelab.diagnose.limits import unmeasured
from scalelab.diagnose.plan import CHANGES
from scalelab.report import plot
from scalelab.report.plot import COLOURS, GREY, PHASE_COLOURS, Panel, panel
from scalelab.results.format import Result
from scalelab.results.stats import Estimate, exact
from scalelab.results.words import plural, workers_were

PHASE_WORDS = {
    "sync": "wait for all-reduce",
    "load": "data loading",
    "update": "update, own code",
    "evaluate": "evaluation",
}


def _workers(found: Breakdown, result: Result) -> str:
    return workers_were([found.top], result.experiments[EXPERIMENT], result.machine)


def waterfall(found: Breakdown, result: Result) -> list[Panel]:
    if not found.baseline or found.ideal_s is None:
        return []
    scale, _, unit = time_unit(found.step_s)
    seconds = {cause.id: cause.seconds for cause in found.causes}
    missing = unmeasured(found, result.experiments[EXPERIMENT])
    names = [name for name in MEANINGS if name in seconds or name in missing]
    if abs(rest := found.unexplained_s or 0) > 0.005 * found.step_s:
        names, seconds["unexplained"] = [*names, "unexplained"], exact(rest)
    title = f"From an ideal step of {duration(found.ideal_s)} to the measured {duration(found.step_s)}"
    note = f"Each bar starts where the one above ends. {plot.INTERVALS}"
    with panel(title, _workers(found, result), note, rows=len(names) + 2) as drawn:
        axes, at, reach = drawn.axes, found.ideal_s * scale, max(found.ideal_s, found.step_s) * scale
        plot.name_rows(axes, ["ideal", *names, "measured"], f"step time ({unit})")
        labels = [(0, at, duration(found.ideal_s)), (len(names) + 1, found.step_s * scale, duration(found.step_s))]
        for row, width, _ in labels:
            axes.barh(row, width, 0.62, color=COLOURS[5], linewidth=0)
        for row, name in enumerate(names, 1):
            axes.plot([at, at], [row - 0.69, row + 0.31], color=GREY, linewidth=0.7)
            if name not in seconds:
                labels.append((row, at, "not measured"))
                continue
            each = seconds[name].scaled(scale)
            side = each.side_of(0) if name != "unexplained" else 0
            colour, legend = {1: (COLOURS[1], "adds"), -1: (COLOURS[2], "saves"), 0: ("#aaaaaa", "unclear")}[side]
            axes.barh(row, each.value, 0.62, left=at, color=colour, linewidth=0, label=legend)
            axes.errorbar(at + each.value, row, xerr=each.high - each.value, color="k", capsize=2.5, linewidth=1)
            end = min(max(at, at + each.high), 1.3 * max(reach, at + each.value))
            text = duration(abs(each.value) / scale, found.step_s)
            sign = "+" if each.value > 0 else "−"
            labels.append((row, end, text if text == duration(0, found.step_s) else sign + text))
            at += each.value
        axes.plot([at, at], [len(names) + 0.31, len(names) + 0.69], color=GREY, linewidth=0.7)
        reach = max(end for _, end, _ in labels)
        for row, end, text in labels:
            axes.text(end + 0.025 * reach, row, text, va="center", fontsize=9.5, bbox=plot.LABEL_BOX)
        axes.set_xlim(0, 1.4 * reach)
    return [drawn]


def timeline(found: Breakdown, result: Result) -> list[Panel]:
    if not (spans := found.top.spans):
        return []
    ranks, end_s = max(rank for rank, *_ in spans) + 1, max(start + length for *_, start, length in spans)
    scale, _, unit = time_unit(end_s)
    note = "Time runs from the end of a backward pass. The script's own code counts with the phase that it falls in."
    if "no-loader" in result.experiments[EXPERIMENT].notes:
        note += " Loading and the update count as forward."
    title = f"What {plural(ranks, 'rank')} did for a few steps" if ranks > 1 else "A few steps, as the script is"
    with panel(title, _workers(found, result), note, rows=max(2, ranks)) as drawn:
        plot.name_rows(drawn.axes, [f"rank {rank}" for rank in range(ranks)], f"time ({unit})")
        for phase, colour in (PHASE_COLOURS | {"evaluate": GREY}).items():
            for rank in range(ranks):
                own = [(start * scale, length * scale) for r, p, start, length in spans if (r, p) == (rank, phase)]
                if own:
                    label = PHASE_WORDS.get(phase, phase)
                    drawn.axes.broken_barh(own, (rank - 0.35, 0.7), color=colour, linewidth=0, label=label)
        drawn.axes.set_xlim(0, end_s * scale)
    return [drawn]


def remedies(found: Breakdown, result: Result) -> list[Panel]:
    experiment, (scale, _, unit) = result.experiments[EXPERIMENT], time_unit(found.step_s)
    changes = CHANGES | ({"replayed": "with no data loading (the limit)"} if found.top.workers == 1 else {})
    rows: list[tuple[str, Estimate | str]] = [
        (label, mean_step(point).scaled(scale).clipped(0, 1e12))
        for name, label in changes.items()
        if (point := measured(experiment, name, found.top.workers))
    ]
    if len(rows) < 2:
        return []
    with panel("The step with each change that was tried", _workers(found, result), rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, f"step time ({unit})")
    return [drawn]
