"""What a raft-split result says."""

from functools import partial
from itertools import pairwise

from scalelab.report.views import Views
from scalelab.results import points as read
from scalelab.results.curves import knee
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import experiment_of, maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import Judged, miss, number, plural, prose, sentences, size, times, versus, workers_noun

# Each adds to those before it.
SAVINGS = ["leaner lookup", "float16", "one upsampling", "encode frames once", "CUDA graph", "channels last"]
WORTHWHILE = 1.02  # a smaller gain is not worth its code
TOLERANCE = 0.15  # a prediction this close explains a speed-up


def _whole(curve: Experiment, split: Point) -> Point:
    return pick(curve, "one worker", global_batch=split.global_batch)


def _half_s(curve: Experiment, split: Point) -> dict[int, float]:
    name = "other one busy" if select(curve, "other one busy") else "one worker"
    return read.step_times(pick(curve, name, global_batch=split.global_batch // 2))


def predicted(curve: Experiment, split: Point) -> Estimate:
    """One worker's time for all the pairs over its time for half of them. The split's own samples play no part."""
    return ratio(read.step_times(_whole(curve, split)), _half_s(curve, split))


def measured(curve: Experiment, split: Point) -> Estimate:
    return read.speedup(split, _whole(curve, split))


def _largest_split(result: Result) -> tuple[Experiment, Point]:
    curve = experiment_of(result, "curve")
    if not (splits := [split for split in select(curve, "two workers") if maybe(measured, curve, split)]):
        raise NotMeasured("No batch ran both on one worker and on two.")
    return curve, max(splits, key=lambda split: split.global_batch)


def _sample(point: Point) -> str:
    return "frame pair" if point.workload.startswith("raft_") else "sample"


def _full(curve: Experiment, split: Point) -> str:
    found, noun = knee(select(curve, "one worker")), _sample(split)
    return {
        "below": "Even the smallest batch keeps a worker mostly busy",
        "within": f"About {number(found.batch.value, 2)} {noun}s are enough to keep a worker fully busy",
        "above": "Even the largest batch may not keep a worker fully busy",
    }[found.where]


def _split(curve: Experiment, split: Point, headline: bool = False) -> str:
    gain = versus(workers_noun(split), "one", measured(curve, split), headline)
    return f"with a batch of {plural(split.global_batch, _sample(split))}, {gain}"


def stages(run: Views) -> list[str]:
    point = pick(run.runs, "recipe")
    share = read.phase_pct(point, "frozen").value
    said = [f"The frozen network took {share:.0f}% of a step."] if share else []
    if read.on_gpu(point):
        said += [
            f"A step used {size(read.fact(point, 'peak_bytes'))} of the card's {size(run.result.machine.gpus[0].memory_bytes)}."
        ]
    busy = maybe(read.gpu_pct, point)
    return [*said, f"The GPU was running a kernel {busy.value:.0f}% of the time."] if busy else said


def curve(run: Views) -> list[str]:
    (runs, largest), found = _largest_split(run.result), knee(select(run.runs, "one worker"))
    full, noun = found.batch if found.where == "within" else None, _sample(largest)
    run.lines("global_batch", "step_ms", title=f"One worker's time by {noun}s", marks={"knee": full}, workers=1)
    forecasts = {p.global_batch: gain.value for p in select(runs, "two workers") if (gain := maybe(predicted, runs, p))}
    drawn = {
        "marks": {"twice the knee": full and full.scaled(2)},
        "curves": {"predicted from one worker": sorted(forecasts.items())},
    }
    run.lines(
        "global_batch",
        against="one worker",
        title=f"Splitting the {noun}s over two workers",
        key=True,
        workers=2,
        **drawn,
    )  # type: ignore[arg-type]
    return sentences(
        partial(_full, runs, largest),
        partial(_split, runs, largest),
        lambda: f"the prediction was {miss(ratio(read.step_times(largest), _half_s(runs, largest)))} that",
    )


def _ladder(runs: Experiment) -> list[Point]:
    return [read.usable(pick(runs, "recipe")), *ok([point for name in SAVINGS for point in select(runs, name)])]


def tuned(runs: Experiment) -> Point:
    """Every saving short of caching, less any at the end that clearly lose. The fastest row could be a lucky one."""
    if not (ran := _ladder(runs)[1:]):
        raise NotMeasured("None of the savings ran.")
    while len(ran) > 1 and read.speedup(ran[-1], ran[-2]).side_of(1) < 0:
        ran.pop()
    return ran[-1]


def _tuning(runs: Experiment, headline: bool = False) -> str:
    return versus(
        "the tuned pipeline", "the question's recipe", read.speedup(tuned(runs), pick(runs, "recipe")), headline
    )


def savings(run: Views) -> list[str]:
    error, flow = (number(read.fact(tuned(run.runs), name), 2) for name in ("flow_error_px", "flow_px"))
    random = run.result.parameters.get("weights") == "random"
    return sentences(
        lambda: f"with every saving down to “{tuned(run.runs).name}”, {_tuning(run.runs, True)}",
        lambda: f"its flow was off by {error} px on average, where the mean flow is {flow} px",
        lambda: "RAFT's weights were random. That changes the error and not the times" if random else "",
    )


def answer(result: Result) -> str:
    def why() -> str:
        runs, split = _largest_split(result)
        if measured(runs, split).side_of(1) <= 0:
            lead = "At this size, a second worker was not clearly faster"
        elif knee(select(runs, "one worker")).where == "above":
            lead = "A second worker was faster, but we cannot tell why"
        else:
            lead = "A batch can fit in memory and still use up all the compute"
        return " ".join(sentences(lambda: lead, partial(_split, runs, split, True), partial(_full, runs, split)))

    return prose(
        why,
        lambda: f"one worker's own times predict a speed-up of {times(predicted(*_largest_split(result)).value)}",
        lambda: f"with no second worker, {_tuning(experiment_of(result, 'savings'))}" if _avoidable(result) else "",
    )


def _should_not_happen(result: Result) -> Judged:
    runs, split = _largest_split(result)
    if not read.adds_compute(split):
        raise NotMeasured("This machine has no second worker that adds compute.")
    side = measured(runs, split).side_of(1)  # slower is true below the knee, which is not the question's case
    return "partly held" if side < 0 else "did not hold" if side else "cannot tell", _split(runs, split)


def _broken_gpu(result: Result) -> Judged:
    runs, split = _largest_split(result)
    if not read.on_gpu(split) or measured(runs, split).side_of(1) <= 0:
        raise NotMeasured("This run found no speed-up on a GPU to explain.")
    error = ratio(read.step_times(split), _half_s(runs, split))
    said = f"the amount of work alone predicts a speed-up that is {miss(error)} the measured one"
    if error.low > 1 - TOLERANCE and error.high < 1 + TOLERANCE:
        return "did not hold", f"{said}. That leaves nothing for a fault to explain"
    return "cannot tell", said


def _avoidable(result: Result) -> Finding | None:
    runs = experiment_of(result, "savings")
    if read.speedup(best := tuned(runs), pick(runs, "recipe")).side_of(1) <= 0:
        return None
    helped = [point.name for before, point in pairwise(_ladder(runs)) if read.speedup(point, before).low > WORTHWHILE]
    remedy = f"These savings clearly gained: {', '.join(helped)}." if helped else "The savings gained only together."
    return cured("avoidable-work", "info", f"With no second worker, {_tuning(runs)}.", remedy, read.step_s(best).value)


EXPLAINED = {"stages": stages, "curve": curve, "savings": savings}
CLAIMS = {
    "If the batch fits on one GPU, two should not be faster.": _should_not_happen,
    "Multithreading inside the GPU must be broken.": _broken_gpu,
}
FINDINGS = [_avoidable]
