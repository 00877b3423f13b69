"""The figures of a diagnosis."""

from scalelab.answers.times import duration, time_unit
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.chain import mean_step
from scalelab.cures import REMEDIES
from scalelab.diagnose.cause_findings import CAUSES
from scalelab.diagnose.limits import unmeasured
from scalelab.diagnose.memory import parts
from scalelab.report import plot
from scalelab.report.labels import INTERVALS, Rows
from scalelab.report.plot import COLOURS, GREY, PHASE_COLOURS, Panel, panel
from scalelab.results.stats import exact
from scalelab.results.words import size

PHASE_WORDS = {
    "sync": "wait for all-reduce",
    "load": "data loading",
    "update": "update, own code",
    "evaluate": "evaluation",
}
SIDES = {1: (COLOURS[1], "adds"), -1: (COLOURS[2], "saves"), 0: ("#aaaaaa", "unclear")}


def waterfall(breakdown: Breakdown, workers: str) -> list[Panel]:
    if not breakdown.baseline:
        return []
    scale, places, unit = time_unit(breakdown.step_s)
    seconds = dict(breakdown.causes)
    names = [name for name in CAUSES if name in seconds or name in unmeasured(breakdown)]
    if abs(breakdown.unexplained_s) > 0.005 * breakdown.step_s:
        names.append("unexplained")
        seconds["unexplained"] = exact(breakdown.unexplained_s)
    how = "rehearsed" if breakdown.top.worker_kind == "rehearsed" else "measured"
    title = f"From an ideal step of {duration(breakdown.ideal_s)} to the {how} {duration(breakdown.step_s)}"
    with panel(title, workers, f"Each bar starts where the one above ends. {INTERVALS}", rows=len(names) + 2) as drawn:
        axes = drawn.axes
        plot.name_rows(axes, ["ideal", *names, how], f"step time ({unit})")
        at = breakdown.ideal_s * scale
        axes.barh([0, len(names) + 1], [at, breakdown.step_s * scale], 0.62, color=COLOURS[5], linewidth=0)
        labels = [duration(breakdown.ideal_s)]
        ends = [at]
        for row, name in enumerate(names, 1):
            if name in seconds:
                each = seconds[name].scaled(scale)
                colour, legend = SIDES[0 if name == "unexplained" else each.side_of(0)]
                margin = each.high - each.value
                axes.barh(row, each.value, 0.62, at, xerr=margin, capsize=2.5, color=colour, linewidth=0, label=legend)
                at += each.value
            labels.append(f"{each.value:+z,.{places}f} {unit}" if name in seconds else "not measured")
            ends.append(at)
        axes.step([*ends, at], range(len(ends) + 1), color=GREY, linewidth=0.7, zorder=0.9)
        labels.append(duration(breakdown.step_s))
        axes.secondary_yaxis("right").set_yticks(range(len(labels)), labels)
        axes.set_xlim(0, 1.2 * max(ends))
    return [drawn]


def timeline(breakdown: Breakdown, workers: str) -> list[Panel]:
    spans = breakdown.top.spans
    if not spans:
        return []
    ranks = spans[-1][0] + 1
    end_s = max(start + length for *_, start, length in spans)
    scale, _, unit = time_unit(end_s)
    note = "Time runs from the end of a backward pass. The script's own code counts with the phase that it falls in."
    note += " Loading and the update count as forward." * bool(breakdown.facts.no_loader)
    title = f"What {ranks} ranks did for a few steps" if ranks > 1 else "A few steps, as the script is"
    with panel(title, workers, note, rows=max(2, ranks)) as drawn:
        for phase, colour in (PHASE_COLOURS | {"evaluate": GREY}).items():
            own = [(rank, length * scale, 0.7, start * scale) for rank, each, start, length in spans if each == phase]
            if own:
                drawn.axes.barh(*zip(*own, strict=True), color=colour, linewidth=0, label=PHASE_WORDS.get(phase, phase))
        plot.name_rows(drawn.axes, [f"rank {rank}" for rank in range(ranks)], f"time ({unit})")
        drawn.axes.set_xlim(0, end_s * scale)
    return [drawn]


def memory(breakdown: Breakdown, workers: str) -> list[Panel]:
    usage = breakdown.usage
    if not usage.weights_bytes:
        return []
    scale, unit = (2**-30, "GiB") if usage.peak_bytes > 2**31 else (2**-20, "MiB")
    rows: Rows = [(name, exact(amount * scale)) for name, amount in parts(usage).items()]
    other = "data, workspaces and DDP's buckets" if usage.on_gpu else "Python, its libraries and data"
    title = f"The {size(usage.peak_bytes)} {'when it ran out' if usage.out_of_memory else 'at the peak'}"
    with panel(title, workers, f"Of one worker. “Other” is {other}.", rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, f"memory ({unit})")
    return [drawn]


def remedies(breakdown: Breakdown, workers: str) -> list[Panel]:
    scale, _, unit = time_unit(breakdown.step_s)
    labels = {"as is": "as it is"} | {remedy.name: remedy.label for remedy in REMEDIES}
    if breakdown.top.workers == 1:
        labels["replayed"] = (
            "with batches seen before" if breakdown.new_shapes_s else "with no data loading (the limit)"
        )
    points = filter(None, map(breakdown.measured, labels))
    rows: Rows = [(labels[point.name], mean_step(point).scaled(scale).clipped(0, 1e12)) for point in points]
    if len(rows) < 2:
        return []
    with panel("The step with each change that was tried", workers, rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, f"step time ({unit})")
    return [drawn]
