"""What a batch-lr result says."""

from functools import partial

from scalelab.results import points as read
from scalelab.results.curves import fit_critical_batch, knee
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import INPUT_BOUND_PCT, maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, geometric, ratio
from scalelab.results.words import (
    Claim,
    Outcome,
    claim,
    held_if_above,
    interval,
    number,
    plural,
    prose,
    sentence,
    sentences,
    size,
    versus,
    workers_noun,
)

RULES = ["tuned", "fixed", "square root", "linear", "linear with warm-up"]
WAYS = ["fixed global batch", "scaled batch", "scaled batch and rate"]
CURED_PCT = 10  # handing a batch over is never quite free


def target(result: Result) -> str:
    return f"{100 * result.experiments['tuning'].facts['target_accuracy']:.3g}% accuracy"


def _finished(point: Point) -> Point:
    """Only if every seed reached the target: an average over the lucky ones would flatter the setting."""
    if missed := read.missed_seeds(point):
        raise NotMeasured(
            f"“{point.name}” at batch {point.global_batch} missed the target in {missed} of {len(point.samples)} seeds."
        )
    return point


def steps_by_seed(point: Point) -> dict[int, float]:
    return {run.round: run.steps for run in _finished(point).samples}


def seconds_by_seed(point: Point) -> dict[int, float]:
    return {run.round: run.elapsed_s for run in _finished(point).samples}


def sooner(point: Point, baseline: Point) -> Estimate:
    """How many times sooner than the baseline a setting reached the target."""
    return ratio(seconds_by_seed(baseline), seconds_by_seed(point))


def critical_batch(rules: Experiment) -> tuple[Estimate, Estimate]:
    """The critical batch size and the fewest steps, fitted seed by seed to the tuned runs."""
    curves = {point.global_batch: steps for point in select(rules, "tuned") if (steps := maybe(steps_by_seed, point))}
    if len(curves) < 3:
        raise NotMeasured("The critical batch size needs three batch sizes at which every seed reached the target.")
    seeds = set.intersection(*map(set, curves.values()))
    fits = [fit_critical_batch({batch: steps[seed] for batch, steps in curves.items()}) for seed in seeds]
    return geometric(fit[0] for fit in fits), geometric(fit[1] for fit in fits)


def noise_scale(rules: Experiment) -> Estimate:
    return geometric(run.noise_scale for run in _finished(pick(rules, "tuned")).samples if run.noise_scale)


def _critical_clause(result: Result) -> str:
    rules = result.experiments["rules"]
    critical, batches = critical_batch(rules)[0], [point.global_batch for point in rules.points]
    if critical.high > 10 * critical.low or not min(batches) <= critical.value <= max(batches):
        return (
            f"batches of {min(batches)} to {max(batches)} did not pin down the critical "
            f"batch size, fitted at {interval(critical)}"
        )
    return f"past the critical batch size of {interval(critical)}, a larger batch can at best halve the steps"


def _throughput_gain(sweep: Experiment) -> tuple[str, Estimate]:
    smallest = read.usable(sweep.points[0])
    if not (larger := ok(sweep.points[1:])):
        raise NotMeasured("Only the smallest batch fitted in memory.")
    best = max(larger, key=lambda point: read.samples_per_s(point).value)
    gain = read.speedup(best, smallest)
    return versus(f"batch {best.global_batch:,}", f"batch {smallest.global_batch:,}", gain), gain


def throughput(result: Result) -> list[str]:
    sweep = result.experiments["throughput"]

    def bend() -> str:
        found = knee(sweep.points)
        return {
            "below": "there is no knee in this range: the smallest batch already mostly fills the worker",
            "within": f"the knee is at batch {interval(found.batch)}: well below it a larger batch is nearly free, "
            "and well above it a step's time grows in proportion",
            "above": "the knee is at the top of this range or beyond it, so the worker may not be full yet",
        }[found.where]

    def usage() -> str:
        if not (ran := ok(sweep.points)):
            return ""
        first, last = ran[0], ran[-1]
        text = f"from batch {first.global_batch:,} to {last.global_batch:,}, peak memory went from "
        text += f"{size(read.fact(first, 'peak_bytes'))} to {size(read.fact(last, 'peak_bytes'))}"
        if (low := maybe(read.gpu_pct, first)) and (high := maybe(read.gpu_pct, last)):
            text += f" and GPU utilisation from {low.value:.0f}% to {high.value:.0f}%"
        return text

    lost = [f"{point.global_batch:,}" for point in select(sweep, status="out-of-memory")]
    return sentences(
        lambda: _throughput_gain(sweep)[0],
        bend,
        usage,
        lambda: f"batch {', '.join(lost)} ran out of memory" * bool(lost),
    )


def tuning(result: Result) -> list[str]:
    trials = result.experiments["tuning"]
    origin = "as you asked" if result.parameters["target_accuracy"] else "just under the best of a short pilot run"
    best = ok(select(trials, "best"))
    rates = ", ".join(f"{point.tags['lr']:g} at batch {point.global_batch:,}" for point in best)
    missed = [f"{point.global_batch:,}" for point in best if read.missed_seeds(point)]
    return sentences(
        lambda: f"the target is {target(result)} on the test images, {origin}",
        lambda: f"the best learning rates were {rates}" * bool(best),
        lambda: (
            f"at batch {', '.join(missed)} no rate reached the target, so the most accurate one stands in"
            * bool(missed)
        ),
    )


def rules(result: Result) -> list[str]:
    runs = result.experiments["rules"]

    def rule(name: str) -> str:
        points = select(runs, name)
        reached = [point for point in points if maybe(steps_by_seed, point)]
        missed = [f"{point.global_batch:,}" for point in ok(points) if point not in reached]
        parts = []
        best = reached and pick(runs, "tuned", global_batch=reached[-1].global_batch)
        if best and best.tags["lr"] == reached[-1].tags["lr"] and "warm-up" not in name:
            parts.append(f"gave the tuned rate itself at batch {best.global_batch:,}")
        elif best and (tuned := maybe(steps_by_seed, best)):
            cost = ratio(steps_by_seed(reached[-1]), tuned)
            doubt = "" if cost.side_of(1) else ", so we cannot tell them apart"
            parts.append(
                f"took {interval(cost, '×')} the tuned rate's steps at batch {reached[-1].global_batch:,}{doubt}"
            )
        if missed:
            parts.append(f"missed the target in at least one seed at batch {' and '.join(missed)}")
        return f"the rule “{name}” {'; it '.join(parts)}" * bool(parts)

    def quickest() -> str:
        tuned = [point for point in select(runs, "tuned") if maybe(seconds_by_seed, point)]
        if not tuned:
            raise NotMeasured(
                "No batch size reached the target in every seed. Lower target_accuracy or raise max_steps."
            )
        best = min(tuned, key=lambda point: geometric(seconds_by_seed(point).values()).value)
        rivals = [f"{p.global_batch:,}" for p in tuned if p is not best and not sooner(best, p).side_of(1)]
        time = interval(geometric(seconds_by_seed(best).values()), " s")
        doubt = f", though we cannot tell it from batch {' or '.join(rivals)}" * bool(rivals)
        return f"with tuned rates, batch {best.global_batch:,} reached {target(result)} soonest, in {time}{doubt}"

    def noise() -> str:
        return (
            "the gradient noise scale, which should predict the critical batch size roughly, "
            f"was {interval(noise_scale(runs))}"
        )

    return sentences(quickest, lambda: _critical_clause(result), noise, *(partial(rule, name) for name in RULES[1:]))


def _way_clause(result: Result, way: str) -> str:
    runs = result.experiments["workers"]
    point = select(runs, way)[-1]
    if not maybe(seconds_by_seed, read.usable(point)):
        return f"{workers_noun(point)} at a {way} missed {target(result)} in at least one seed"
    gain = sooner(point, pick(runs, "one worker"))
    lead = f"{workers_noun(point)} at a {way} reached {target(result)}"
    if not gain.side_of(1):
        return f"{lead} at {interval(gain, '×')} the speed of one worker, so we cannot tell which is sooner"
    return f"{lead} {'sooner' if gain.value > 1 else 'later'} than one worker, at {interval(gain, '×')} the speed"


def _sync_share(result: Result) -> tuple[Outcome, str]:
    point = select(result.experiments["workers"], WAYS[0])[-1]
    share = read.phase_pct(point, "sync")
    text = (
        f"with {workers_noun(point)} at a fixed global batch, waiting for the gradient "
        f"exchange took {interval(share, '%')} of a step"
    )
    return held_if_above(share, read.SLOW_SYNC_PCT), text


def workers(result: Result) -> list[str]:
    shared = not read.adds_compute(result.experiments["workers"].points[-1])
    return sentences(
        *(partial(_way_clause, result, way) for way in WAYS),
        lambda: _sync_share(result)[1],
        lambda: "these workers share one device, so they show the cost of more workers and little of the gain" * shared,
    )


def cure(loading: Experiment) -> Point | None:
    """The fewest loader workers with which the loop clearly stops waiting."""
    candidates = ok(select(loading, "cropped"))
    return next((point for point in candidates if read.phase_pct(point, "load").high < CURED_PCT), None)


def _loader_clause(result: Result) -> str:
    loading = result.experiments["loader"]
    inline, enough = pick(loading, "cropped", loader_workers=0), cure(loading)
    text = f"cropping in the training loop took {interval(read.phase_pct(inline, 'load'), '%')} of a step"
    if enough is inline:
        return f"{text}, which needs no cure"
    if enough is None:
        most = ok(select(loading, "cropped"))[-1]
        left = interval(read.phase_pct(most, "load"), "%")
        return f"{text}, and with {plural(most.loader_workers or 0, 'loader worker')} the wait was still {left}"
    return f"{text}, and {plural(enough.loader_workers or 0, 'loader worker')} cured that"


def loader(result: Result) -> list[str]:
    loading = result.experiments["loader"]
    inline, ceiling = pick(loading, "cropped", loader_workers=0), pick(loading, "already loaded")
    best = cure(loading) or select(loading, "cropped")[-1]
    subject = plural(best.loader_workers or 0, "loader worker")

    def usage() -> str:
        before, after, most = (interval(read.gpu_pct(point), "%") for point in (inline, best, ceiling))
        return f"GPU utilisation went from {before} to {after}. With no loading at all it was {most}"

    return sentences(
        lambda: _loader_clause(result),
        lambda: versus(subject, "none", read.speedup(best, inline)) if best is not inline else "",
        lambda: versus(subject, "batches that were already loaded", read.speedup(best, ceiling)),
        lambda: usage() if read.on_gpu(inline) and best is not inline else "",
    )


SECTIONS = {"throughput": throughput, "tuning": tuning, "rules": rules, "workers": workers, "loader": loader}


def answer(result: Result) -> str:
    runs = result.experiments["workers"]

    def more_workers() -> str:
        split, scaled = select(runs, WAYS[0])[-1], select(runs, WAYS[2])[-1]
        before, after = (maybe(sooner, point, pick(runs, "one worker")) for point in (split, scaled))
        if not before or not after:
            missed = sentence(_way_clause(result, WAYS[2] if before else WAYS[0]))
            return f"We cannot tell whether more workers pay here. {missed}"
        if before.side_of(1) > 0:
            lead = "More workers pay here, even with the batch split among them"
        elif after.side_of(1) > 0:
            lead = "Scale the batch and the learning rate with the workers"
        elif before.side_of(1) < 0:
            lead = "Do not split a batch this small among more workers"
        else:
            lead = "We cannot tell whether more workers pay here"
        return (
            f"{lead}. With the batch split, {workers_noun(split)} reached {target(result)} at "
            f"{interval(before, '×')} the speed of one, and with batch and learning rate scaled, "
            f"at {interval(after, '×')}"
            + ". Workers that share a device add no compute, so separate ones would fare better"
            * (not read.adds_compute(split))
        )

    def loading() -> str:
        return f"check the loader too: {_loader_clause(result)}" if findings(result) else ""

    return prose(more_workers, lambda: _critical_clause(result), loading)


def claims(result: Result) -> list[Claim]:
    def fill() -> tuple[Outcome, str]:
        clause, gain = _throughput_gain(result.experiments["throughput"])
        return held_if_above(gain, 1), f"in samples per second, {clause}"

    def scale() -> tuple[Outcome, str]:
        runs, against_one = result.experiments["workers"], _way_clause(result, WAYS[2])
        scaled = read.usable(select(runs, WAYS[2])[-1])
        if not maybe(seconds_by_seed, scaled):
            _finished(pick(runs, "one worker"))  # otherwise the target is to blame, not the advice
            return "did not hold", against_one
        gain = sooner(scaled, select(runs, WAYS[0])[-1])
        outcome = held_if_above(gain, 1)
        if outcome == "held" and sooner(scaled, pick(runs, "one worker")).side_of(1) <= 0:
            outcome = "partly held"
        return outcome, f"in time to the target, {versus('scaling both', 'a fixed global batch', gain)}; {against_one}"

    def cropping() -> tuple[Outcome, str]:
        inline = pick(result.experiments["loader"], "cropped", loader_workers=0)
        return held_if_above(read.phase_pct(inline, "load"), INPUT_BOUND_PCT), _loader_clause(result)

    return [
        claim("Exchanging gradients between workers is what costs the time.", lambda: _sync_share(result)),
        claim("Fill each worker with a larger batch.", fill),
        claim("Scale the batch and the learning rate by the number of workers.", scale),
        claim("Cropping regions on the CPU leaves the worker idle.", cropping),
        Claim("Move from Windows to Linux.", "not tested", "A run sees one operating system."),
    ]


def findings(result: Result) -> list[Finding]:
    loading = result.experiments["loader"]
    share = maybe(read.phase_pct, pick(loading, "cropped", loader_workers=0), "load")
    if not share or share.low <= INPUT_BOUND_PCT:
        return []
    message = f"Without loader workers, the cropping run waits for input for {number(share.value, 2)}% of each step."
    if point := cure(loading):
        remedy = f"Give its DataLoader num_workers={point.loader_workers}."
        return [cured("input-bound", "problem", message, remedy, read.step_s(point).value)]
    remedy = "No count of loader workers that was tried clearly cured it. Crop ahead of time, or add cores."
    return [Finding("input-bound", "problem", message, remedy)]
