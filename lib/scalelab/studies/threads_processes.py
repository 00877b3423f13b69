"""What a threads-processes result says."""

from functools import partial

from scalelab.report.views import Views
from scalelab.results import points as read
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Point, Result
from scalelab.results.points import MATERIAL, experiment_of, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import Judged, Outcome, held_if_above, prose, sentences, size, times, versus, workers_noun

GIL, EXCHANGE = ("lone threads", "lone processes"), ("threads", "lone threads")  # each with the cost, and without it
MEMORY_SAVED = 0.8


def _by_batch(result: Result, experiment: str, name: str) -> list[Point]:
    """On whole workers, from tiny operations to large ones."""
    found = [point for point in select(experiment_of(result, experiment), name) if point.worker_kind != "partitions"]
    if not found:
        raise NotMeasured(f"This run has no setting “{name}”.")
    return sorted(found, key=lambda point: point.global_batch)


def _speed_with(result: Result, cost: tuple[str, str]) -> tuple[Estimate, Estimate]:
    """The speed with a cost over that without it, for tiny operations and for large ones."""
    with_it, without = (_by_batch(result, "causes", name) for name in cost)
    tiny, large = (read.speedup(point, read.baseline_of(point, without)) for point in (with_it[0], with_it[-1]))
    return tiny, large


def _as_asked(result: Result) -> tuple[Point, Point, Point]:
    runs = experiment_of(result, "strategies")
    looped, processes = pick(runs, "loop", "workers", scaling="strong"), pick(runs, "ddp", "workers", scaling="weak")
    return pick(runs, "single"), looped, processes


def strategies(run: Views) -> list[str]:
    _, looped, processes = _as_asked(run.result)
    by_steps, by_samples = ratio(read.step_times(looped), read.step_times(processes)), read.speedup(processes, looped)
    return [
        f"Set up as in the question, processes made {times(by_steps.value)} the loop's iterations per second.",
        f"Their iterations hold {processes.workers}× the samples, so they made {times(by_samples.value)} its samples per second.",
    ]


def answer(result: Result) -> str:
    def gil() -> str:
        speed, count = _speed_with(result, GIL)[0], _by_batch(result, "causes", "lone threads")[0].workers
        lead = {
            -1: "One Python interpreter launches work for one worker at a time, and each process brings its own",
            0: "Sharing one Python interpreter made no clear difference here",
            1: "Sharing one Python interpreter is not the limit here",
        }[speed.side_of(1)]
        return f"{lead}. With tiny operations and no exchange, {versus(f'{count} threads', f'{count} processes', speed, True)}"

    def processes_lost() -> str:
        gain = read.speedup(_by_batch(result, "op-size", "ddp")[0], _by_batch(result, "op-size", "threads")[0])
        return f"once gradients are exchanged, though, {versus('processes', 'threads', gain)}" if gain.high < 1 else ""

    def as_asked() -> str:
        one, looped, processes = _as_asked(result)
        said = sentences(
            lambda: f"splitting it in one loop, {versus(workers_noun(looped), 'one', read.speedup(looped, one))}",
            lambda: (
                f"with a whole batch each, {versus(f'{processes.workers} processes', 'one', read.speedup(processes, one))}"
            ),
        )
        return " ".join(["The question's two set-ups also differ in their batch.", *said])

    return prose(gil, processes_lost, as_asked)


def _blamed(cost: tuple[str, str], subject: str, baseline: str, result: Result) -> Judged:
    tiny, large = speeds = _speed_with(result, cost)
    outcomes = {held_if_above(speed.inverse(), MATERIAL) for speed in speeds}
    outcome: Outcome = min(outcomes) if len(outcomes) == 1 else "partly held" if "held" in outcomes else "cannot tell"
    said = (
        f"with tiny operations, {versus(subject, baseline, tiny)}. With large ones, {versus(subject, baseline, large)}"
    )
    if cost == EXCHANGE and _by_batch(result, "causes", "threads")[0].worker_kind != "gpus":
        said += ". These workers share one memory, so a slow link between GPUs is not tested"
    return outcome, f"{said}. A cost counts from {MATERIAL}×"


def _memory(result: Result) -> Judged:
    part, whole = (points := _by_batch(result, "op-size", "single"))[max(0, len(points) - 2)], points[-1]
    part_bytes, whole_bytes = read.fact(part, "peak_bytes"), read.fact(whole, "peak_bytes")
    said = (
        f"a worker needed {size(whole_bytes)} for a batch of {whole.global_batch:,}, and {size(part_bytes)} for a shard "
        f"of {part.global_batch:,}. Processes divide a batch in the same way, so this is no reason to stay in one"
    )
    return "held" if part_bytes < MEMORY_SAVED * whole_bytes else "did not hold", said


def _oversubscribed(result: Result) -> Finding | None:
    runs = experiment_of(result, "oversubscription")
    healthy, late = pick(runs, "ddp", threads=1), select(runs, "ddp", status="timeout")
    worst = max(late or ok(select(runs, "ddp")) or [healthy], key=lambda p: p.threads if late else read.step_s(p).value)
    if not late and read.speedup(healthy, worst).low <= MATERIAL:
        return None
    subject = f"{worst.workers} processes with {worst.threads} threads each"
    harm = f"{subject} overran the time limit" if late else versus(subject, "with one", read.speedup(worst, healthy))
    remedy = "Keep processes × threads within the cores: set OMP_NUM_THREADS or call torch.set_num_threads."
    return cured("thread-oversubscription", "problem", f"On this CPU, {harm}.", remedy, read.step_s(healthy).value)


EXPLAINED = {"strategies": strategies}
CLAIMS = {
    "Communication is to blame.": partial(_blamed, EXCHANGE, "threads that exchange gradients", "threads that do not"),
    "The GIL is to blame.": partial(_blamed, GIL, "threads", "processes"),
    "Splitting a batch in one process lets a larger batch fit.": _memory,
}
FINDINGS = [_oversubscribed]
