"""What a threads-processes result says."""

from scalelab.results.format import Point, Result
from scalelab.results.points import experiment_of, pick, select, speedup
from scalelab.results.words import prose, versus, workers_noun

LEADS = {
    -1: "One Python interpreter launches work for one worker at a time, and each process brings its own",
    0: "Sharing one Python interpreter made no clear difference here",
    1: "Sharing one Python interpreter is not the limit here",
}


def answer(result: Result) -> str:
    def tiny(experiment: str, name: str) -> Point:
        runs = experiment_of(result, experiment)
        whole = [point for point in select(runs, name) if point.worker_kind != "partitions"]
        return min(whole or [pick(runs, name)], key=lambda point: point.global_batch)

    def gil() -> str:
        speed = speedup(threads := tiny("causes", "lone threads"), tiny("causes", "lone processes"))
        clause = versus(f"{threads.workers} threads", f"{threads.workers} processes", speed, headline=True)
        return f"{LEADS[speed.side_of(1)]}. With tiny operations and no exchange, {clause}"

    def processes_lost() -> str:
        gain = speedup(tiny("op-size", "ddp"), tiny("op-size", "threads"))
        return f"once gradients are exchanged, though, {versus('processes', 'threads', gain)}" if gain.high < 1 else ""

    def as_asked() -> str:
        one = pick(runs := experiment_of(result, "strategies"), "single")
        looped, apart = pick(runs, "loop", "workers", scaling="strong"), pick(runs, "ddp", "workers", scaling="weak")
        return (
            "The question's two set-ups also differ in their batch. With one loop and the batch split, "
            f"{versus(workers_noun(looped), 'one', speedup(looped, one))}. With a whole batch each, "
            f"{versus(f'{apart.workers} processes', 'one', speedup(apart, one))}"
        )

    return prose(gil, processes_lost, as_asked)


HEADLINE = "causes"
