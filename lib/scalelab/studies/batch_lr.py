"""What a batch-lr result says."""

from functools import partial

import numpy as np

from scalelab.report.views import Views
from scalelab.results import points as read
from scalelab.results.curves import fit_critical_batch, knee
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import INPUT_BOUND_PCT, experiment_of, maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, geometric
from scalelab.results.words import Judged, held_if_above, number, plural, prose, sentences, versus, workers_noun

SPLIT, SCALED = "fixed global batch", "scaled batch and rate"
CURED_PCT = 10  # handing a batch over is never quite free


def _target(result: Result) -> str:
    return f"{100 * experiment_of(result, 'tuning').facts['target_accuracy']:.3g}% accuracy"


def critical_batch(rules: Experiment) -> tuple[Estimate, Estimate]:
    """The critical batch size and the fewest steps, fitted seed by seed to the tuned runs."""
    curves = {
        each.global_batch: steps for each in select(rules, "tuned") if (steps := maybe(read.to_target, each, "steps"))
    }
    if len(curves) < 3:
        raise NotMeasured("The critical batch size needs three batch sizes at which every seed reached the target.")
    seeds = set.intersection(*map(set, curves.values()))
    fits = [fit_critical_batch({batch: steps[seed] for batch, steps in curves.items()}) for seed in seeds]
    return geometric(fit[0] for fit in fits), geometric(fit[1] for fit in fits)


def _critical(result: Result) -> str:
    rules = experiment_of(result, "rules")
    critical, batches = critical_batch(rules)[0], [point.global_batch for point in select(rules, "tuned")]
    if critical.high > 10 * critical.low or not min(batches) <= critical.value <= max(batches):
        return f"batches of {min(batches)} to {max(batches)} did not pin down the critical batch size"
    return f"past a batch of about {number(critical.value, 2)}, a larger one can at best halve the steps"


def throughput(run: Views) -> list[str]:
    found = knee(select(run.runs, "one worker"))
    run.lines(
        "batch",
        title="Samples per second by batch size",
        marks={"knee": found.batch if found.where == "within" else None},
    )
    said = {
        "below": "The smallest batch already keeps a worker mostly busy.",
        "within": f"A batch of about {number(found.batch.value, 2)} keeps a worker fully busy. Smaller steps take almost as long.",
        "above": "Even the largest batch may not keep a worker fully busy.",
    }
    return [said[found.where]]


def tuning(run: Views) -> list[str]:
    best = sorted(ok(select(run.runs, "best")), key=lambda point: point.global_batch)
    rates = {point.global_batch: float(point.tags["lr"]) for point in best}
    rules = {
        name: [(batch, rates[min(rates)] * (batch / min(rates)) ** power) for batch in rates]
        for name, power in {"linear rule": 1, "square-root rule": 0.5}.items()
        if rates
    }
    run.lines("batch", "lr", title="The best learning rate, to a factor of two", curves=rules, name="best")
    missed = [
        f"At batch {each.global_batch:,}, no rate reached it in every seed." for each in best if read.missed_seeds(each)
    ]
    listed = ", ".join(f"{rate:g} at batch {batch:,}" for batch, rate in rates.items())
    return [
        f"The target is {_target(run.result)} on held-out data.",
        *missed,
        f"The best rates were {listed or 'not found'}.",
    ]


def rules(run: Views) -> list[str]:
    tuned, (critical, fewest) = select(run.runs, "tuned"), critical_batch(run.runs)
    noise = maybe(geometric, [each.noise_scale for point in tuned for each in point.samples if each.noise_scale])
    smooth = np.geomspace(min(each.global_batch for each in tuned), max(each.global_batch for each in tuned))
    curves = {"fitted model": [(batch, fewest.value * (1 + critical.value / batch)) for batch in smooth]}
    marks = {"critical batch": critical, "noise scale": noise}
    run.lines("batch", "steps_to_target", title="The critical batch size", marks=marks, curves=curves, name="tuned")
    quickest = min(
        (each for each in tuned if maybe(read.to_target, each)), key=lambda each: sum(read.to_target(each).values())
    )
    return sentences(
        partial(_critical, run.result),
        lambda: f"the gradient noise scale puts that batch at {number(noise.value, 2)}" if noise else "",
        lambda: f"with tuned rates, batch {quickest.global_batch:,} had the shortest mean time to the target",
    )


def _loading(result: Result) -> tuple[Point, Point | None, str]:
    """The run that loads in the loop, the one with the fewest loader workers that cure that, and what to say of them."""
    runs = experiment_of(result, "loader")
    name = "cropped" if select(runs, "cropped") else "loading"
    inline, tried = (
        pick(runs, name, loader_workers=0),
        sorted(ok(select(runs, name)), key=lambda p: p.loader_workers or 0),
    )
    text = f"data loading took {read.phase_pct(inline, 'load').value:.0f}% of a step without loader workers"
    cure = next((point for point in tried if read.phase_pct(point, "load").high < CURED_PCT), None)
    count, left = (
        plural((cure or tried[-1]).loader_workers or 0, "loader worker"),
        read.phase_pct(tried[-1], "load").value,
    )
    return (
        inline,
        cure,
        text
        if cure is inline
        else f"{text}. With {count}, " + ("the wait was gone" if cure else f"it still took {left:.0f}%"),
    )


def loader(run: Views) -> list[str]:
    inline, cure, said = _loading(run.result)
    note = f"{'NVML' if read.on_gpu(inline) else 'The time outside loading,'} in the first round, without intervals."
    with run.figure("Utilisation over time", [inline], note) as axes:
        for point in [inline] if cure in (None, inline) else [inline, cure]:
            if point and (trace := point.samples[0].trace):
                axes.step(*zip(*trace, strict=True), label=plural(point.loader_workers or 0, "loader worker"))
        axes.set(xlabel="time (s)", ylabel="utilisation (%)", ylim=(-3, 105))
    return sentences(lambda: said)


def _against_one(result: Result, way: str) -> Estimate:
    runs = experiment_of(result, "workers")
    return read.speedup(pick(runs, way, most="workers"), pick(runs, "one worker"))


def answer(result: Result) -> str:
    def split() -> str:
        before, after = _against_one(result, SPLIT), maybe(_against_one, result, SCALED)
        if before.side_of(1) > 0:
            lead = "More workers pay here, even with the batch split among them"
        elif after and after.side_of(1) > 0:
            lead = "Scale the batch and the learning rate with the workers"
        else:
            lead = (
                "Do not split a batch this small among more workers"
                if before.side_of(1)
                else "More workers made no clear difference here"
            )
        workers = workers_noun(pick(experiment_of(result, "workers"), SPLIT, most="workers"))
        return f"{lead}. On the way to {_target(result)} with the batch split, {versus(workers, 'one', before, True)}"

    def shared() -> str:
        adds = read.adds_compute(pick(experiment_of(result, "workers"), SPLIT, most="workers"))
        return "" if adds else "workers that share a device add no compute, so separate ones would do better"

    return prose(
        split,
        lambda: (
            f"with the batch and the rate scaled up, {versus('those workers', 'one', _against_one(result, SCALED))}"
        ),
        shared,
        partial(_critical, result),
        lambda: f"check the loader too: {_loading(result)[2]}" if _input_bound(result) else "",
    )


def _exchange(result: Result) -> Judged:
    share = read.phase_pct(pick(experiment_of(result, "workers"), SPLIT, most="workers"), "sync")
    return held_if_above(
        share, read.SLOW_SYNC_PCT
    ), f"with the batch split, the exchange took {share.value:.0f}% of a step"


def _fill(result: Result) -> Judged:
    if len(ran := ok(select(experiment_of(result, "throughput"), "one worker"))) < 2:
        raise NotMeasured("Fewer than two batch sizes fitted in memory.")
    smallest, *larger = sorted(ran, key=lambda point: point.global_batch)
    gain = read.speedup(best := max(larger, key=lambda point: read.samples_per_s(point).value), smallest)
    return held_if_above(gain, 1), versus(f"batch {best.global_batch:,}", f"batch {smallest.global_batch:,}", gain)


def _scale(result: Result) -> Judged:
    runs = experiment_of(result, "workers")
    read.to_target(pick(runs, "one worker"))  # otherwise the target is to blame, not the advice
    if read.missed_seeds(scaled := pick(runs, SCALED, most="workers")):
        return "did not hold", "with both scaled, at least one seed missed the target"
    gain, against_one = read.speedup(scaled, pick(runs, SPLIT, most="workers")), _against_one(result, SCALED)
    outcome = "partly held" if gain.side_of(1) > 0 >= against_one.side_of(1) else held_if_above(gain, 1)
    said = versus("the scaled run", "a split batch", gain), versus("the scaled run", "one worker", against_one)
    return outcome, f"on the way to the target, {said[0]}. {said[1].capitalize()}"


def _cropping(result: Result) -> Judged:
    inline, _, said = _loading(result)
    return held_if_above(read.phase_pct(inline, "load"), INPUT_BOUND_PCT), said


def _input_bound(result: Result) -> Finding | None:
    (outcome, _), (inline, cure, _) = _cropping(result), _loading(result)
    if outcome != "held":
        return None
    message = f"Data loading takes {read.phase_pct(inline, 'load').value:.0f}% of a step."
    if not cure:
        return Finding("input-bound", "problem", message, "Loader workers did not cure it. Prepare samples beforehand.")
    return cured("input-bound", "problem", message, f"Set num_workers={cure.loader_workers}.", read.step_s(cure).value)


EXPLAINED = {"throughput": throughput, "tuning": tuning, "rules": rules, "loader": loader}
CLAIMS = {
    "Exchanging gradients between workers is what costs the time.": _exchange,
    "Fill each worker with a larger batch.": _fill,
    "Scale the batch and the learning rate by the number of workers.": _scale,
    "Cropping regions on the CPU leaves the worker idle.": _cropping,
}
FINDINGS = [_input_bound]
