"""What a gpu-sharing result says."""

from typing import Any

from scalelab.report.views import Views
from scalelab.results.format import Point, Result, load_study
from scalelab.results.paths import REFERENCE
from scalelab.results.points import experiment_of, gpu_pct, maybe, ok, pick, speedup, step_ratio
from scalelab.results.stats import Estimate
from scalelab.results.words import interval, number, prose, rounded, versus

LEAD = "One small model leaves the GPU idle most of the time, so run several side by side to fill the gaps"
ASKED = 1.5  # the question's ten models take under this many times the time of one


def _time_of_many(result: Result) -> tuple[Estimate, str]:
    runs = experiment_of(result, "many")
    count = result.parameters["models"]
    longer = step_ratio(pick(runs, "processes", models=count), pick(runs, "processes", models=1))
    _, low, high = rounded(longer, "×")
    is_level = longer.low < 1 < longer.high < ASKED
    time = f"about the time of one ({low} to {high}×)" if is_level else f"{interval(longer, '×')} the time of one"
    return longer, f"{count} processes trained {count} models in {time}"


def _over_in_turn(result: Result, name: str) -> Estimate:
    runs = experiment_of(result, "many")
    count = result.parameters["models"]
    return speedup(pick(runs, name, models=count), pick(runs, "in turn", models=count))


def _kernels(axes: Any, point: Point) -> None:
    rows = max(5, 1 + max(stream for stream, *_ in point.kernels))
    for row in range(rows):
        axes.broken_barh([span for stream, *span in point.kernels if stream == row], (row - 0.4, 0.8), linewidth=0)
    axes.set(xlim=(0, 500), ylim=(rows - 0.4, -0.6), yticks=[], xlabel="time (µs)", ylabel="a row per stream")


def timeline(run: Views) -> list[str]:
    note = "Each bar is a kernel. This is a short part of the profiled steps. The profiler slows launches."
    points = ok(run.runs.points)
    said = []
    for point in points:
        if point.kernels:
            run.draw(f"What the GPU runs: {point.name}", [point], _kernels, point, note=note, rows=3)
            said.append(
                f"With “{point.name}” under the profiler, kernels ran {point.facts['busy_pct']:.0f}% of the time, "
                f"on average {number(point.facts['kernels_at_once'], 2)} at once."
            )
    return [*said, *dict.fromkeys(point.note for point in points)]


def answer(result: Result) -> str:
    if not result.machine.gpus:
        stored = load_study(REFERENCE, "gpu-sharing")
        lead, _, evidence = answer(stored).partition(". ")
        source = (
            f"That takes a GPU to show. In a stored run of small MLPs on one {stored.machine.gpus[0].name}, {evidence}"
        )
        return prose(lambda: f"{lead}. {source}", lambda: f"here, on CPU cores, {_time_of_many(result)[1]}")

    def why() -> str:
        longer, clause = _time_of_many(result)
        if longer.high >= (1 + result.parameters["models"]) / 2:
            return f"{LEAD}. Here they did not come that cheap, so measure before you add any: {clause}"
        busy = maybe(lambda: gpu_pct(pick(experiment_of(result, "timeline"), "in turn")))
        if not busy or busy.high >= 50:
            return f"{LEAD}. {clause}, though this GPU's utilisation showed no gaps to fill"
        gain = rounded(_over_in_turn(result, "processes"), "×")[0]
        return (
            f"{LEAD}. {clause}. The processes had {gain}× the speed of one loop that trains them in turn. "
            f"That loop kept the GPU busy {busy.value:.0f}% of the time, as nvidia-smi counts it"
        )

    def stacked() -> str:
        gain = _over_in_turn(result, "vmap in a graph")
        return versus("stacking the models with vmap in a CUDA graph", "training them in turn", gain)

    def mps() -> str:
        runs = experiment_of(result, "narrow")
        gain = speedup(pick(runs, "processes under MPS"), pick(runs, "processes"))
        return (
            f"on another job, whose kernels use little of the GPU, {versus('processes under MPS', 'without it', gain)}"
        )

    return prose(why, stacked, mps)


EXPLAINED = {"timeline": timeline}
HEADLINE = "many"
