"""What a gpu-sharing result says."""

from functools import partial

from scalelab.report.labels import Quantity
from scalelab.report.views import Views
from scalelab.results import paths
from scalelab.results import points as read
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Point, Result, load_result
from scalelab.results.points import MATERIAL, experiment_of, maybe, ok, pick
from scalelab.results.stats import Estimate, NotMeasured, exact, ratio
from scalelab.results.words import Judged, held_if_above, interval, number, prose, size, times, versus

ASKERS_BOUND = 1.5  # "under 1.5× the time of one", which also serves as the bound of "barely"
MIG = {1: "MIG is on, so this ran on a slice of the card.", 0: "This GPU has MIG off.", -1: "This GPU reports no MIG."}


def _gain(result: Result, experiment: str, name: str, baseline: str, **where: int) -> Estimate:
    runs = experiment_of(result, experiment)
    return read.speedup(pick(runs, name, **where), pick(runs, baseline, **where))


def _time_of_many(result: Result) -> tuple[Estimate, str]:
    runs, count = experiment_of(result, "many"), result.parameters["models"]
    longer = ratio(*(read.step_times(pick(runs, "processes", models=each)) for each in (count, 1)))
    return longer, f"{count} processes trained {count} models in {interval(longer, '×')} the time of one"


def many(run: Views) -> list[str]:
    count, facts = run.result.parameters["models"], run.facts

    def mebibytes(point: Point) -> Estimate:
        return exact(point.workers * (read.fact(point, "peak_bytes") + facts.get("process_bytes", 0)) / 2**20)

    run.bars(Quantity("memory (MiB)", mebibytes), title=f"Memory for {count} models, read once", models=count)
    said = [f"{_time_of_many(run.result)[1]}."]
    if "process_bytes" in facts:
        said += [
            f"Each process holds {size(facts['process_bytes'])} of the GPU before it has a model.",
            MIG[int(facts["mig"])],
        ]
    return said


def timeline(run: Views) -> list[str]:
    said, note = [], "Each bar is a kernel, in one profiled stretch. The profiler slows launches."
    for point in (point for point in ok(run.runs.points) if point.kernels):
        with run.figure(f"What the GPU runs: {point.name}", [point], note, rows=3) as axes:
            for stream, start_us, duration_us in point.kernels:
                axes.broken_barh([(start_us, duration_us)], (stream - 0.4, 0.8), color="#0072B2", linewidth=0)
            rows = max(5, 1 + max(stream for stream, *_ in point.kernels))
            axes.set(xlim=(0, 500), ylim=(rows - 0.4, -0.6), yticks=[], xlabel="time (µs)", ylabel="a row per stream")
        busy, at_once = point.facts["busy_pct"], number(point.facts["kernels_at_once"], 2)
        said.append(f"Under “{point.name}”, kernels ran {busy:.0f}% of the time, on average {at_once} at once.")
    return [*said, *dict.fromkeys(point.note for point in ok(run.runs.points) if point.note)]


def answer(result: Result) -> str:
    if not result.machine.gpus:
        stored = load_result(paths.REFERENCE / "gpu-sharing.json")
        lead, _, evidence = answer(stored).partition(". ")
        source = (
            f"That takes a GPU to show, so this is from a stored run on one {stored.machine.gpus[0].name}: {evidence}"
        )
        return prose(lambda: f"{lead}. {source}", lambda: f"here, on CPU cores, {_time_of_many(result)[1]}")

    def why() -> str:
        longer, clause = _time_of_many(result)
        if longer.high >= result.parameters["models"] / 2:
            return f"On this GPU, more processes did not come that cheap. {clause}"
        busy = maybe(lambda: read.gpu_pct(pick(experiment_of(result, "timeline"), "in turn")))
        if not busy or busy.high >= 50:
            return f"Processes shared this GPU well, but its utilisation showed no gaps for them to fill. {clause}"
        lead = "One small model leaves the GPU idle most of the time, and the other processes fill the gaps"
        return f"{lead}. {clause}. Trained in turn, they kept the GPU busy {busy.value:.0f}% of the time"

    return prose(why, lambda: f"with a long, narrow kernel, {_mps(result, 'narrow')[1]}")


def _mps(result: Result, experiment: str, **where: int) -> tuple[Estimate, str]:
    gain = _gain(result, experiment, "processes under MPS", "processes", **where)
    return gain, versus("processes under MPS", "processes without it", gain)


def _on_gpu(result: Result) -> Result:
    if not result.machine.gpus:
        raise NotMeasured("This needs a GPU.")
    return result


def _under_bound(result: Result) -> Judged:
    (longer, clause), count = _time_of_many(_on_gpu(result)), result.parameters["models"]
    if longer.low > ASKERS_BOUND and longer.high < count / 2:
        return "partly held", f"{clause}. That is over the bound, but far from {count}×"
    return held_if_above(longer.inverse(), 1 / ASKERS_BOUND), clause


def _barely(result: Result) -> Judged:
    (small, first), (long, second) = _mps(result, "many", models=result.parameters["models"]), _mps(result, "narrow")
    outcome = held_if_above(small.inverse(), 1 / ASKERS_BOUND)
    said = f"with small models, {first}. With a long, narrow kernel, {second}"
    return "partly held" if outcome == "held" and long.low > ASKERS_BOUND else outcome, said


def _gains(experiment: str, name: str, baseline: str, result: Result) -> Judged:
    gain = _gain(_on_gpu(result), experiment, name, baseline)
    return held_if_above(
        gain, MATERIAL
    ), f"{versus(f'“{name}”', f'“{baseline}”', gain)}. A gain counts from {MATERIAL}×"


def _stackable(result: Result) -> Finding | None:
    if (gain := _gain(result, "function", "train_many", "in turn")).low < ASKERS_BOUND:
        return None
    message = f"Small models that train in turn leave the device idle. train_many ran them {times(gain.value)} faster."
    step_s = read.step_s(pick(result.experiments["function"], "train_many")).value / result.parameters["call_steps"]
    return cured("stackable-models", "info", message, "Train them with scalelab.train_many.", step_s)


EXPLAINED = {"many": many, "timeline": timeline}
CLAIMS = {
    f"Without MPS, many processes take under {ASKERS_BOUND}× the time of one.": _under_bound,
    "MPS barely helps.": _barely,
    "Under MPS, a stream for each process helps.": partial(
        _gains, "narrow", "under MPS, a stream each", "processes under MPS"
    ),
    "MobileNet and ResNet can train at once on one GPU.": partial(_gains, "pair", "processes", "in turn"),
}
FINDINGS = [_stackable]
