"""What a raft-split result says."""

import math

import pandas as pd

from scalelab.report import display
from scalelab.report.views import Views
from scalelab.results.curves import knee
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import (
    adds_compute,
    experiment_of,
    maybe,
    ok,
    pick,
    select,
    speedup,
    step_s,
    step_times,
    usable,
)
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import interval, plural, prose, times, versus, workers_noun

# Each adds to those before it.
SAVINGS = ["leaner lookup", "float16", "one upsampling", "encode frames once", "CUDA graph", "channels last"]
COMPILED = [
    *("cuDNN benchmark", "compiled update block", "compiled encoders", "compiled lookup"),
    *("merged gates", "aligned channels", "float16 correlations"),
    *("I3D channels last", "I3D folded stem", "I3D pools by axis", "compiled I3D stem"),
]
WORTHWHILE = 1.25  # the least speed-up that is worth a second worker
LEADS = {
    1: "A batch can fit in memory and still use up all the compute, so split it over a second worker",
    0: "This run cannot tell whether a second worker pays, so measure more rounds or a larger batch",
    -1: "This batch leaves compute to spare, so raise it before you add a second worker",
}


def predicted(curve: Experiment, split: Point) -> Estimate:
    """One worker's time for all the pairs over its time for half of them. The split's own samples play no part."""
    name = "other one busy" if select(curve, "other one busy") else "one worker"
    half = pick(curve, name, global_batch=split.global_batch // 2)
    return ratio(step_times(pick(curve, "one worker", global_batch=split.global_batch)), step_times(half))


def measured(curve: Experiment, split: Point) -> Estimate:
    return speedup(split, pick(curve, "one worker", global_batch=split.global_batch))


def _whole(curve: Experiment) -> str:
    """The name of one worker that has a device to itself."""
    return "whole GPU" if select(curve, "whole GPU") else "one worker"


def expected(curve: Experiment, batch: int) -> Estimate:
    """What a second whole worker can give: the time for a batch over the time for half of it."""
    return ratio(*(step_times(pick(curve, _whole(curve), global_batch=each)) for each in (batch, batch // 2)))


def _check(curve: Experiment, split: Point) -> str:
    clause, prediction = versus(workers_noun(split), "one", measured(curve, split)), predicted(curve, split).value
    return f"As a check, {clause}. The same method predicts {times(prediction)} for them."


def _largest_split(curve: Experiment) -> Point:
    if not (splits := [split for split in select(curve, "two workers") if maybe(expected, curve, split.global_batch)]):
        raise NotMeasured("One worker ran at no batch together with its half.")
    return max(splits, key=lambda split: split.global_batch)


def curve(run: Views) -> list[str]:
    runs, splits = run.runs, sorted(select(run.runs, "two workers"), key=lambda split: split.global_batch)
    whole = f"predicted for two {'whole GPUs' if run.result.machine.gpus else 'cores that share nothing'}"
    curves = {whole: [(s.global_batch, gain.value) for s in splits if (gain := maybe(expected, runs, s.global_batch))]}
    if select(runs, "other one busy"):
        own = [(s.global_batch, gain.value) for s in splits if (gain := maybe(predicted, runs, s))]
        curves["predicted for these two workers"] = own
    run.lines("global_batch", against="one worker", title="A batch split over two workers", workers=2, curves=curves)
    return [_check(runs, _largest_split(runs))]


def tuned(runs: Experiment) -> Point:
    """The last rung short of caching that no earlier one clearly beats. The fastest could be so by luck."""
    if not (ran := ok([point for name in (*SAVINGS, "tuned by hand", *COMPILED) for point in select(runs, name)])):
        raise NotMeasured("None of the savings ran.")
    while any(speedup(ran[-1], earlier).side_of(1) < 0 for earlier in ran[:-1]):
        ran.pop()
    return ran[-1]


def compiled(run: Views) -> list[str]:
    """A rung reuses what those before it compiled, so its compile time is the sum up to it."""
    failed = [point for point in run.runs.points if point.status != "ok"]
    notes = {point.note: [f"“{each.name}”" for each in failed if each.note == point.note] for point in failed}
    if not ok(select(run.runs, "recipe")):
        return list(notes)
    recipe, start, best = usable(pick(run.runs, "recipe")), usable(pick(run.runs, "tuned by hand")), tuned(run.runs)
    said, rows, spent_s, error = [], [], 0.0, ""
    for rung in ok([point for name in ("tuned by hand", *COMPILED) for point in select(run.runs, name)]):
        spent_s += max(0.0, rung.facts["startup_s"] - start.facts["startup_s"])
        saved_s, pays = step_s(start).value - step_s(rung).value, speedup(rung, start).side_of(1) > 0
        repaid, gain = f"{math.ceil(spent_s / saved_s):,}" if pays else "", speedup(rung, recipe)
        if rung.facts.get("flow_px"):  # I3D's rungs leave the flow as it was
            error = f"{rung.facts['flow_error_px'] / rung.facts['flow_px']:.2%}"
        row = {
            "rung": rung.name,
            "step, ms": round(step_s(rung).value * 1000),
            "against the recipe": interval(gain, "×"),
        }
        rows.append(row | {"flow error": error, "compiling, s": round(spent_s), "steps that repay it": repaid})
        if rung is best:
            said.append(f"Up to “{rung.name}”, {versus('the pipeline', 'the recipe', gain)}.")
            said += [f"Its mean endpoint error is {error} of the mean flow."] if error else []
            said += [f"Compiling took {spent_s:.0f} s, which {repaid} steps repay."] if pays else []
    display.show_table(pd.DataFrame(rows))
    return said + [f"Left out: {', '.join(names)}. {note}" for note, names in notes.items()]


def answer(result: Result) -> str:
    runs = experiment_of(result, "curve")

    def why() -> str:
        split = _largest_split(runs)
        gain, got = expected(runs, batch := split.global_batch), maybe(measured, runs, split)
        lead = LEADS[gain.side_of(WORTHWHILE)]
        if gain.low > WORTHWHILE and got and adds_compute(split) and got.side_of(1) <= 0:
            lead = "A second worker did not give the gain that one worker's times promise, so try before you buy"
        noun = "frame pair" if split.workload.startswith("raft_") else "sample"
        worker = "whole GPU" if result.machine.gpus else "CPU core"
        asker = ". The asker got 1.93×" if noun != "sample" else ""
        return (
            f"{lead}. One {worker} took {interval(gain, '×')} as long for {plural(batch, noun)} as for {batch // 2:,}. "
            f"That is about the speed-up from a second one{asker}. {knee(select(runs, _whole(runs))).words(noun)}"
        )

    def instead() -> str:
        ladder = result.experiments.get("compiled")
        rungs = ladder if ladder and ok(select(ladder, "recipe")) else experiment_of(result, "savings")
        gain = speedup(tuned(rungs), pick(rungs, "recipe"))
        return f"with no second worker, {versus('the tuned pipeline', 'the recipe', gain)}" if gain.low > 1 else ""

    return prose(why, lambda: _check(runs, _largest_split(runs)), instead)


EXPLAINED = {"curve": curve, "compiled": compiled}
HEADLINE = "curve"
