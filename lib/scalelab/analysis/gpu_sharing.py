"""What a gpu-sharing result says."""

from functools import partial

from scalelab.results import paths
from scalelab.results import points as read
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result, load_result
from scalelab.results.points import maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import (
    Claim,
    Outcome,
    claim,
    held_if_above,
    held_if_below,
    interval,
    number,
    prose,
    sentences,
    size,
    versus,
)

ASKERS_BOUND = 1.5  # "under 1.5× the time of one", which also serves as the bound of "barely"


def model_steps_per_s(point: Point) -> Estimate:
    return read.samples_per_s(point).scaled(1 / float(point.tags["batch"]))


def against_in_turn(runs: Experiment, point: Point) -> Estimate:
    return read.speedup(point, pick(runs, "in turn", models=point.tags["models"]))


def memory_bytes(runs: Experiment, point: Point) -> float:
    """Tensors in all of a setting's processes, and on a GPU what each process holds before it has any."""
    return point.workers * (read.fact(point, "peak_bytes") + runs.facts.get("process_bytes", 0))


def _ranking(runs: Experiment, points: list[Point]) -> str:
    gains = [(point.name, maybe(against_in_turn, runs, point)) for point in points if point.name != "in turn"]
    ranked = sorted(((name, gain) for name, gain in gains if gain), key=lambda each: -each[1].value)
    if not ranked:
        raise NotMeasured("No way ran beside training in turn.")
    return "; ".join(
        f"{name} {interval(gain, '×')}{'' if gain.side_of(1) else ', cannot tell'}" for name, gain in ranked
    )


def times_one_model(runs: Experiment, point: Point) -> Estimate:
    return ratio(read.step_times(point), read.step_times(pick(runs, point.name, models=1)))


def _time_of_many(result: Result) -> tuple[Estimate, str]:
    runs, count = result.experiments["many"], result.parameters["models"]
    longer = times_one_model(runs, pick(runs, "processes", models=count))
    return longer, f"{count} processes trained {count} small models in {interval(longer, '×')} the time of one"


def _skips(runs: Experiment) -> str:
    skipped = select(runs, status="skipped")
    return (
        f"{', '.join(dict.fromkeys(f'“{point.name}”' for point in skipped))} did not run. {skipped[0].note}"
        if skipped
        else ""
    )


def many(result: Result) -> list[str]:
    runs, count = result.experiments["many"], result.parameters["models"]

    def best_of_most() -> str:
        most = max(int(point.tags["models"]) for point in runs.points)
        if most == count or not (ran := ok(select(runs, models=most))):
            return ""
        best = max(ran, key=lambda point: model_steps_per_s(point).value)
        return (
            f"with {most} models, the highest rate was {interval(model_steps_per_s(best), ' model-steps a second')}, "
            f"by “{best.name}”"
        )

    def memory() -> str:
        if "process_bytes" not in runs.facts:
            return ""
        apart, stack = (memory_bytes(runs, pick(runs, name, models=count)) for name in ("processes", "vmap in a graph"))
        return (
            f"a process holds {size(runs.facts['process_bytes'])} of the GPU before "
            f"it has a model, so {count} processes needed "
            f"{size(apart)}, and one stack of {count} models {size(stack)}"
        )

    mig = {
        1: "MIG is on, so this ran on a slice of the card",
        0: "this GPU supports MIG, and has it off",
        -1: "this GPU reports no MIG",
    }
    return sentences(
        lambda: f"with {count} models, against training them in turn: {_ranking(runs, select(runs, models=count))}",
        lambda: _time_of_many(result)[1],
        best_of_most,
        memory,
        lambda: mig[int(runs.facts["mig"])] if "mig" in runs.facts else "",
        lambda: _skips(runs),
    )


def large(result: Result) -> list[str]:
    runs = result.experiments["large"]

    def pays() -> str:
        gains = [gain for point in runs.points[1:] if (gain := maybe(against_in_turn, runs, point))]
        if not gains:
            return ""
        if all(gain.high < ASKERS_BOUND for gain in gains):
            return f"no way gained as much as {ASKERS_BOUND}×: at this size, sharing pays little or nothing"
        if any(gain.low > ASKERS_BOUND for gain in gains):
            return "at this size, sharing still pays. Raise large_width or large_batch to find where it stops"
        return f"we cannot tell whether any way still gains {ASKERS_BOUND}×"

    return sentences(lambda: f"against training them in turn: {_ranking(runs, runs.points)}", pays)


def pair(result: Result) -> list[str]:
    runs = result.experiments["pair"]
    return sentences(lambda: f"against training the two in turn: {_ranking(runs, runs.points)}")


def times_one(runs: Experiment, point: Point) -> Estimate:
    return ratio(read.step_times(point), read.step_times(pick(runs, "one process")))


def _mps_gain(result: Result) -> Estimate:
    runs = result.experiments["narrow"]
    return read.speedup(pick(runs, "processes under MPS"), pick(runs, "processes"))


def _narrow_clause(result: Result) -> str:
    runs = result.experiments["narrow"]
    apart, served = (interval(times_one(runs, pick(runs, name)), "×") for name in ("processes", "processes under MPS"))
    return (
        f"with a long, narrow kernel, {result.parameters['models']} processes took "
        f"{apart} the time of one, and {served} under MPS"
    )


def _stream_gain(result: Result) -> tuple[Estimate, str]:
    runs = result.experiments["narrow"]
    gain = read.speedup(pick(runs, "under MPS, a stream each"), pick(runs, "processes under MPS"))
    return gain, f"under MPS, {versus('a stream for each process', 'the default stream', gain)}"


def narrow(result: Result) -> list[str]:
    runs = result.experiments["narrow"]

    def utilisation() -> str:
        alone, together = pick(runs, "one process"), pick(runs, "streams in one process")
        return (
            f"NVML reported {interval(read.gpu_pct(alone), '%')} utilisation for one process alone. With no MPS, "
            f"{together.global_batch} streams of one process then got "
            f"{interval(read.speedup(together, alone), '×')} as much work done"
        )

    return sentences(
        lambda: f"{_narrow_clause(result)}, so MPS ran at {interval(_mps_gain(result), '×')} the speed",
        lambda: _stream_gain(result)[1],
        utilisation,
    )


def function(result: Result) -> list[str]:
    runs, p = result.experiments["function"], result.parameters
    call = pick(runs, "train_many")

    def against(name: str, label: str) -> str:
        return versus("train_many", label, read.speedup(call, pick(runs, name)))

    return sentences(
        lambda: (
            f"a call trained {p['models']} models for {p['call_steps']:,} steps each in "
            f"{interval(read.step_s(call), ' s')}, set-up included"
        ),
        partial(against, "in turn", "training in turn"),
        partial(against, "processes", f"{p['models']} processes, whose start-up was not counted"),
    )


def timeline(result: Result) -> list[str]:
    runs = result.experiments["timeline"]

    def one(point: Point) -> str:
        text = f"“{point.name}” made {interval(model_steps_per_s(point), ' model-steps a second')}"
        if busy := maybe(read.gpu_pct, point):
            text += f" at an NVML utilisation of {interval(busy, '%')}"
        if "busy_pct" not in point.facts:
            return f"{text}. {point.note or 'The profiler saw no kernels.'}"
        return (
            f"{text}. Under the profiler, a kernel was running {point.facts['busy_pct']:.0f}% "
            "of the time, and on average "
            f"{number(point.facts['kernels_at_once'], 2)} at once"
        )

    return sentences(*(partial(one, point) for point in runs.points))


SECTIONS = {"many": many, "large": large, "pair": pair, "narrow": narrow, "function": function, "timeline": timeline}


def answer(result: Result) -> str:
    if not result.machine.gpus:
        stored = load_result(paths.REFERENCE / f"{result.study}.json")
        lead, _, evidence = answer(stored).partition(". ")
        own = prose(lambda: f"in this run, on CPU cores, {_time_of_many(result)[1]}")
        source = (
            f"That takes a GPU to show, so these figures are from a stored run on one {stored.machine.gpus[0].name}"
        )
        return f"{lead}. {source}. {evidence} {own}"

    def why() -> str:
        longer, clause = _time_of_many(result)
        busy = maybe(read.gpu_pct, pick(result.experiments["timeline"], "in turn"))
        if longer.high >= result.parameters["models"] / 2:
            return f"On this GPU, more processes did not come that cheap. {clause}"
        if not busy or busy.high >= 50:
            return f"Processes did share this GPU well, but NVML did not show the gaps that they filled. {clause}"
        return (
            "Because one small model leaves the GPU idle most of the time, and the other processes fill the gaps. "
            f"Small models in turn kept it busy {interval(busy, '%')} of the time, and {clause}"
        )

    return prose(why, lambda: _narrow_clause(result))


def claims(result: Result) -> list[Claim]:
    runs, count = result.experiments["many"], result.parameters["models"]

    def needs_gpu() -> None:
        if not result.machine.gpus:
            raise NotMeasured("This needs a GPU.")

    def under_bound() -> tuple[Outcome, str]:
        needs_gpu()
        longer, clause = _time_of_many(result)
        if longer.low > ASKERS_BOUND and longer.high < count / 2:
            return "partly held", f"{clause}: over that bound, but far from {count}×"
        return held_if_below(longer, ASKERS_BOUND), clause

    def barely() -> tuple[Outcome, str]:
        small = read.speedup(*(pick(runs, name, models=count) for name in ("processes under MPS", "processes")))
        long = _mps_gain(result)
        outcome = held_if_below(small, ASKERS_BOUND)
        if outcome == "held" and long.low > ASKERS_BOUND:
            outcome = "partly held"
        return (
            outcome,
            f"MPS ran small models at {interval(small, '×')} the speed, and a long, "
            f"narrow kernel at {interval(long, '×')}",
        )

    def stream() -> tuple[Outcome, str]:
        gain, clause = _stream_gain(result)
        return held_if_above(gain, read.MATERIAL), f"{clause}. A gain counts from {read.MATERIAL}×"

    def at_once() -> tuple[Outcome, str]:
        needs_gpu()
        both = result.experiments["pair"]
        gain = against_in_turn(both, pick(both, "processes"))
        return held_if_above(gain, read.MATERIAL), versus("a process for each", "training them in turn", gain)

    return [
        claim(f"Without MPS, many processes take under {ASKERS_BOUND}× the time of one.", under_bound),
        claim("MPS barely helps.", barely),
        claim("Under MPS, a stream for each process helps.", stream),
        claim("MobileNet and ResNet can train at once on one GPU.", at_once),
        Claim(
            "MIG is the hardware alternative.",
            "not tested",
            "MIG is a setting of the card, which scalelab never changes.",
        ),
    ]


def findings(result: Result) -> list[Finding]:
    runs = result.experiments["function"]
    call = pick(runs, "train_many")
    if not (gain := maybe(against_in_turn, runs, call)) or gain.low < ASKERS_BOUND:
        return []
    message = (
        f"Small models that train in turn leave the device idle. Stacked, they ran at {interval(gain, '×')} the speed."
    )
    step_s = read.step_s(call).value / result.parameters["call_steps"]
    return [cured("stackable-models", "info", message, "Train them with scalelab.train_many.", step_s)]
