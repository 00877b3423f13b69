"""What a threads-processes result says."""

from functools import partial

from scalelab.results import points as read
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import MATERIAL, maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import (
    Claim,
    Outcome,
    claim,
    duration,
    held_if_above,
    interval,
    plural,
    prose,
    sentences,
    size,
    versus,
    workers_noun,
)

LABELS = {"loop": "one Python loop", "threads": "threads", "dataparallel": "nn.DataParallel", "ddp": "DDP processes"}
# Each cost is the step time of one setting over that of the setting before it.
COSTS = {
    "sharing one interpreter and its GIL": ("lone threads", "lone processes"),
    "exchanging gradients and weights": ("threads", "lone threads"),
    "rebuilding the replicas, emulated": ("rebuilt replicas", "threads"),
    "the rest of nn.DataParallel": ("dataparallel", "rebuilt replicas"),
}
GIL, EXCHANGE = list(COSTS)[:2]
MEMORY_SAVED = 0.8


def widest(experiment: Experiment, strategy: str, **wanted: object) -> Point:
    return max(select(experiment, strategy, **wanted), key=lambda point: point.workers)


def against_single(experiment: Experiment, point: Point) -> Estimate:
    """The speed-up over one worker of the same kind and worker batch."""
    same = {key: value for key, value in point.tags.items() if key == "worker_batch"}
    partitioned = point.worker_kind == "partitions"
    baselines = [
        one for one in select(experiment, "single", **same) if (one.worker_kind == "partitions") == partitioned
    ]
    return read.speedup(point, baselines[0])


def steps_ratio(experiment: Experiment, point: Point) -> Estimate:
    """Iterations per second, against one worker's."""
    return ratio(read.step_times(pick(experiment, "single")), read.step_times(point))


def _lineup(experiment: Experiment, points: list[Point]) -> str:
    gains = [(point, maybe(against_single, experiment, point)) for point in points]
    parts = [
        f"{interval(gain, '×')} with {LABELS[point.name]}{'' if gain.side_of(1) else ' (cannot tell from one worker)'}"
        for point, gain in gains
        if gain
    ]
    if not parts:
        raise NotMeasured("No strategy ran beside its one-worker baseline.")
    listed = parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"
    return f"the speed-up of {workers_noun(points[0])} was {listed}"


def _shared_note(point: Point) -> str:
    if read.adds_compute(point):
        return ""
    route = ", and DDP's gradients travel through the host" if read.on_gpu(point) else ""
    return f"these workers share one device, so they can gain only what one worker leaves idle{route}"


def lineup_sentences(runs: Experiment, *scalings: str) -> list[str]:
    leads = {"strong": "with the batch split", "weak": "with a whole batch for each worker"}
    most = max(point.workers for point in runs.points)

    def lineup(scaling: str) -> str:
        return f"{leads[scaling]}, {_lineup(runs, select(runs, scaling=scaling, workers=most))}"

    return sentences(*(partial(lineup, scaling) for scaling in scalings), lambda: _shared_note(runs.points[-1]))


def strategies(result: Result) -> list[str]:
    runs = result.experiments["strategies"]
    split, whole = widest(runs, "loop", scaling="strong"), widest(runs, "ddp", scaling="weak")

    def iterations() -> str:
        by_steps = ratio(read.step_times(split), read.step_times(whole))
        return (
            f"set up as in the question, processes made {interval(by_steps, '×')} "
            "the loop's iterations per second, but "
            f"{interval(read.speedup(whole, split), '×')} its samples per second, "
            "because each of their iterations holds "
            f"{whole.workers} times the samples"
        )

    skipped = [point.note for point in select(runs, status="skipped")[:1]]
    return lineup_sentences(runs, "weak", "strong") + sentences(iterations) + skipped


def ends(result: Result) -> dict[str, int]:
    return {"tiny": result.parameters["op_batches"][0], "large": result.parameters["op_batches"][-1]}


def op_size(result: Result) -> list[str]:
    runs = result.experiments["op-size"]

    def at(word: str, batch: int, kind: str) -> str:
        points = [point for point in select(runs, worker_batch=batch, worker_kind=kind) if point.workers > 1]
        return f"with {word} operations (worker batch {batch:,}), {_lineup(runs, points)}"

    kinds = dict.fromkeys(point.worker_kind for point in select(runs, "threads"))
    return sentences(*(partial(at, word, batch, kind) for kind in kinds for word, batch in ends(result).items()))


def cost(result: Result, name: str, word: str) -> Estimate:
    runs, batch = result.experiments["causes"], ends(result)[word]
    with_it, without = (read.step_times(pick(runs, setting, worker_batch=batch)) for setting in COSTS[name])
    return ratio(with_it, without)


def _cost_clause(result: Result, name: str) -> str:
    def effect(word: str) -> str:
        factor = cost(result, name, word)
        return (
            f"{interval(factor, '×')} with {word} "
            f"operations{'' if factor.side_of(1) else ' (cannot tell from no cost)'}"
        )

    return (
        f"{name.replace(', emulated', ' (emulated)')} multiplied the step time "
        f"by {effect('tiny')}, and by {effect('large')}"
    )


def causes(result: Result) -> list[str]:
    return sentences(*(partial(_cost_clause, result, name) for name in COSTS))


def one_process(result: Result) -> list[str]:
    runs = result.experiments["one-process"]
    fast = pick(runs, "one process without Python")
    subject = "one loop over CUDA graphs" if read.on_gpu(fast) else "one process with traced replicas"

    def against(name: str, label: str) -> str:
        return versus(subject, label, read.speedup(fast, pick(runs, name)))

    return sentences(
        partial(against, "threads", "plain threads"),
        partial(against, "ddp", "DDP processes"),
        partial(against, "single without Python", "one worker with the same help"),
    )


def _worst(runs: Experiment) -> Point:
    """The slowest of the settings that have more threads than the first."""
    late = select(runs, status="timeout")
    return late[0] if late else max(ok(runs.points[1:]) or runs.points[1:], key=lambda point: read.step_s(point).value)


def oversubscription(result: Result) -> list[str]:
    runs, cores = result.experiments["oversubscription"], result.machine.cores
    healthy = runs.points[0]

    def at(point: Point) -> str:
        lead = (
            f"with {plural(point.threads, 'thread')} each ({point.threads * point.workers} on {plural(cores, 'core')})"
        )
        if point.status == "timeout":
            once = "".join(f", and one step took {duration(s.elapsed_s / s.steps)}" for s in point.samples)
            return f"{lead}, the limit of {result.parameters['time_limit_s']:g} s passed before a second round{once}"
        text = f"{lead}, a step of {point.workers} processes took {interval(read.step_ms(point), ' ms')}"
        if point is healthy:
            return text
        slowdown = read.speedup(healthy, point)
        return (
            f"{text}, {interval(slowdown, '×')} as "
            f"long{'' if slowdown.side_of(1) else ' (cannot tell from one thread each)'}"
        )

    return sentences(*(partial(at, point) for point in runs.points))


SECTIONS = {
    "strategies": strategies,
    "op-size": op_size,
    "causes": causes,
    "one-process": one_process,
    "oversubscription": oversubscription,
}


def answer(result: Result) -> str:
    runs = result.experiments["strategies"]

    def gil() -> str:
        factor, count = cost(result, GIL, "tiny"), runs.points[-1].workers
        lead = {
            1: "because one interpreter launches work for one worker at a time, and each process brings its own",
            0: "we cannot tell whether sharing one interpreter matters here",
            -1: "sharing one interpreter is not the limit here",
        }[factor.side_of(1)]
        return (
            f"{lead}. With tiny operations and no exchange, {count} threads took "
            f"{interval(factor, '×')} as long as {count} processes"
        )

    def as_asked() -> str:
        split, whole = widest(runs, "loop", scaling="strong"), widest(runs, "ddp", scaling="weak")
        looped, processes = (interval(against_single(runs, point), "×") for point in (split, whole))
        return (
            f"the question's two set-ups also differ in their batch: against one worker, {workers_noun(whole)} ran at "
            f"{looped} the speed under one loop that splits it, and at {processes} as processes with a batch each"
        )

    def processes_lost() -> str:
        sized, tiny = result.experiments["op-size"], ends(result)["tiny"]
        gain = read.speedup(widest(sized, "ddp", worker_batch=tiny), widest(sized, "threads", worker_batch=tiny))
        return f"once gradients are exchanged, though, {versus('processes', 'threads', gain)}" * (gain.high < 1)

    return prose(gil, processes_lost, as_asked)


def claims(result: Result) -> list[Claim]:
    one = result.experiments["op-size"].points[0]
    no_link = ". These workers share one memory, so a slow link between GPUs is not tested"
    linked = result.experiments["causes"].points[0].worker_kind == "gpus"

    def blamed(name: str, aside: str = "") -> tuple[Outcome, str]:
        tiny, large = (held_if_above(cost(result, name, word), MATERIAL) for word in ends(result))
        outcome: Outcome = tiny if tiny == large else "partly held" if "held" in (tiny, large) else "cannot tell"
        return outcome, f"{_cost_clause(result, name)}. A cost counts from {MATERIAL}×{aside}"

    def memory() -> tuple[Outcome, str]:
        part, whole = select(result.experiments["op-size"], "single", worker_kind=one.worker_kind)[-2:]
        part_bytes, whole_bytes = read.fact(part, "peak_bytes"), read.fact(whole, "peak_bytes")
        text = (
            f"a worker needed {size(whole_bytes)} for a batch of {whole.global_batch:,}, and {size(part_bytes)} for a "
            f"shard of {part.global_batch:,}. Processes divide a batch in the same way, "
            "so this is no reason to stay in one"
        )
        return "held" if part_bytes < MEMORY_SAVED * whole_bytes else "did not hold", text

    return [
        claim("Communication is to blame.", partial(blamed, EXCHANGE, "" if linked else no_link)),
        claim(
            "The GIL is to blame.", partial(blamed, GIL, ". This concerns threads: the question's loop has only one")
        ),
        claim("Splitting a batch in one process lets a larger batch fit.", memory),
    ]


def findings(result: Result) -> list[Finding]:
    runs = result.experiments["oversubscription"]
    healthy, worst = runs.points[0], maybe(_worst, runs)
    if worst is None or healthy.status != "ok":
        return []
    if worst.status == "timeout":
        harm = "do not finish within the time limit"
    elif (slowdown := read.speedup(healthy, worst)).low > MATERIAL:
        harm = f"take {interval(slowdown, '×')} as long for a step as with one thread each"
    else:
        return []
    message = f"On this CPU, {worst.workers} processes with {worst.threads} threads each {harm}."
    remedy = "Keep processes × threads within the cores: set OMP_NUM_THREADS or call torch.set_num_threads."
    return [cured("thread-oversubscription", "problem", message, remedy, read.step_s(healthy).value)]
