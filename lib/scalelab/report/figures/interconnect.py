"""The figures of interconnect."""

import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

from scalelab.analysis import interconnect as says
from scalelab.report import plot
from scalelab.report.plot import Panel, panel, why_missing
from scalelab.results import link
from scalelab.results import points as read
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import maybe, pick, select


def _kib(point: Point) -> float:
    return says.message_bytes(point) / 1024


def all_reduce(result: Result) -> Iterator[Panel]:
    runs = result.experiments["all-reduce"]
    draw, names = partial(panel, result=result, experiment="all-reduce", points=runs.points), says.transport_names(runs)
    sizes = result.parameters["message_kib"]
    smooth = np.geomspace(sizes[0], sizes[-1])
    for title, quantity, label in [
        ("time", read.step_ms, "time (ms)"),
        ("bus bandwidth", says.bus_gb_s, "bus bandwidth (GB/s)"),
    ]:
        with draw(
            f"All-reduce {title} against message size, two workers", note=f"Lines: the fitted model. {plot.INTERVALS}"
        ) as drawn:
            for look, name in enumerate(names):
                plot.line(drawn.axes, select(runs, name), _kib, quantity, name, look, linestyle="")
                if fit := maybe(says.fitted, runs, name):
                    sent = np.array([link.bus_bytes(1024 * kib) for kib in smooth])
                    seconds = fit[0].value + sent / fit[1].value
                    values = 1000 * seconds if title == "time" else sent / seconds / 1e9
                    drawn.axes.plot(smooth, values, color=plot.COLOURS[look], linewidth=1, linestyle="--")
            plot.x_axis(drawn.axes, "message size (KiB)", sizes)
            plot.y_axis(drawn.axes, label, log=title == "time")
        yield drawn

    shown = names + [says.FLOOR] * (not read.on_gpu(runs.points[0]))
    rows = [(name, maybe(says.cpu_s_per_gb, runs, name) or why_missing(select(runs, name)[-1])) for name in shown]
    with draw("What a transport costs the CPU", rows=len(rows) + 1) as drawn:
        plot.bars(drawn.axes, rows, "CPU seconds per GB all-reduced")
    yield drawn


def _link_note(runs: Experiment) -> str:
    kind = "EMULATED, by delaying each bucket" if says.emulated(runs) else "real, between two network namespaces"
    return f"The limited link is {kind}. {plot.INTERVALS}"


def break_even(result: Result) -> Iterator[Panel]:
    runs = result.experiments["break-even"]
    draw = partial(panel, result=result, experiment="break-even", points=runs.points, note=_link_note(runs))
    one, limited = pick(runs, "one worker"), select(runs, "limited link")
    rates = [says.mbit_s(point) for point in limited]
    word = "emulated" if says.emulated(runs) else "measured"

    with draw(
        f"Two workers' step against the link's rate: above the dotted line, one worker wins ({one.workload})"
    ) as drawn:
        if maybe(says.computing_s, runs):
            smooth = np.geomspace(rates[0] / 1.2, rates[-1] * 1.2)
            exposed, hidden = (
                [1000 * statistics.geometric_mean(says.predicted_s(runs, rate, overlap).values()) for rate in smooth]
                for overlap in (False, True)
            )
            drawn.axes.plot(smooth, exposed, "--", color=plot.COLOURS[1], label="predicted, no overlap")
            drawn.axes.fill_between(
                smooth, hidden, exposed, color=plot.COLOURS[1], alpha=0.13, lw=0, label="…down to full overlap"
            )
        plot.line(drawn.axes, limited, says.mbit_s, read.step_ms, f"two workers, {word}", linestyle="")
        if alone := maybe(read.step_ms, one):
            plot.level(drawn.axes, alone.value, "one worker")
        for look, (name, find) in enumerate(
            {word: says.measured_break_even, "predicted": says.predicted_break_even}.items()
        ):
            if rate := maybe(find, runs):
                plot.upright(drawn.axes, rate, f"break-even, {name}", plot.COLOURS[look], band=look == 0)
        plot.x_axis(drawn.axes, "link rate (Mbit/s)", rates)
        plot.y_axis(drawn.axes, "step time (ms)")
    yield drawn

    rows = [("one worker", one), *((f"two, {name}", pick(runs, name)) for name in ("no exchange", "fast link"))]
    rows += [(f"two, {says.mbit_s(point):,g} Mbit/s", point) for point in reversed(limited)]
    with draw("Where a step of the recipe goes", rows=len(rows)) as drawn:
        plot.phase_bars(drawn.axes, rows)
    yield drawn


def remedies(result: Result) -> Iterator[Panel]:
    runs = result.experiments["remedies"]
    draw = partial(panel, result=result, experiment="remedies", points=runs.points, note=_link_note(runs))

    def rows(labels: dict[str, str]) -> list:
        points = {label: pick(runs, name) for name, label in labels.items()}
        return [
            (label, maybe(read.speedup, point, runs.points[0]) or why_missing(point)) for label, point in points.items()
        ]

    names = ["as posted", *says.REMEDIES, "fast link", "one worker, one pass"]
    with draw(f"Remedies for two workers on {says.link_words(pick(runs, 'as posted'))}", rows=len(names)) as drawn:
        plot.bars(drawn.axes, rows({name: name for name in names}), "speed-up over one worker", "×", mark=1)
    yield drawn

    labels = {
        "threads not set": "slow link, not set",
        "as posted": "slow link, set to 1",
        "fast link, threads not set": "fast link, not set",
        "fast link": "fast link, set to 1",
    }
    with draw("The forum's advice: OMP_NUM_THREADS", rows=len(labels)) as drawn:
        plot.bars(drawn.axes, rows(labels), "speed-up over one worker", "×", mark=1)
    yield drawn


def wants_reference(result: Result, experiment: str) -> bool:
    """Only a GPU has NCCL."""
    return experiment == "all-reduce" and not result.machine.gpus


FIGURES = {"all-reduce": all_reduce, "break-even": break_even, "remedies": remedies}
KEY = "break-even", 0
