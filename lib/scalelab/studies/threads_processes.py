"""What a threads-processes result says."""

from scalelab.report.views import Views
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import (
    experiment_of,
    named,
    pick,
    samples_per_s,
    speedup,
    step_times,
    usable,
)
from scalelab.results.stats import ByRound, Estimate, NotMeasured, ratio
from scalelab.results.words import prose, rehearsed_on, sentence, times, versus, workers_noun

LEAD = (
    "One Python loop splits one batch and can start only one GPU's work at a time, "
    "so give each GPU a process of its own and a whole batch"
)
RECIPES = {
    "loop": "one loop",
    "threads": "a thread for each worker",
    "dataparallel": "nn.DataParallel",
    "traced threads": "threads, a traced forward pass",
    "CUDA graphs": "one loop over CUDA graphs",
}


def _as_asked(runs: Experiment) -> tuple[Point, Point]:
    """Processes with a whole batch each, and one loop that splits a batch."""
    return pick(runs, "ddp", "workers", scaling="weak"), pick(runs, "loop", "workers", scaling="strong")


def causes_of_gap(runs: Experiment) -> dict[str, Estimate]:
    """Three factors whose product is the processes' speed over the loop's, in every round."""
    apart, split = _as_asked(runs)
    whole = pick(runs, "loop", workers=split.workers, scaling="weak")

    def computing(point: Point) -> ByRound:
        return {s.round: 1 - s.phases_s.get("sync", 0) / sum(s.phases_s.values()) for s in usable(point).samples}

    def computing_s(point: Point) -> ByRound:
        return {number: share * step_times(point)[number] for number, share in computing(point).items()}

    return {
        "a whole batch each": speedup(whole, split),
        "working at once": ratio(computing_s(whole), computing_s(apart)),
        "averaging the gradients": ratio(computing(apart), computing(whole)),
    }


def gap(run: Views) -> list[str]:
    apart, split = _as_asked(run.runs)
    rows = [*causes_of_gap(run.runs).items(), ("their product: the whole gap", speedup(apart, split))]
    axis = "the processes' speed relative to the loop's"
    run.draw(
        f"What {apart.workers} processes gain over one loop that splits a batch",
        [apart, split],
        "bars",
        rows,
        axis,
        "×",
        rows=4,
    )
    return []


def _fastest(result: Result) -> str:
    """A result without the experiment on recipes has the plain ones among its strategies."""
    runs = result.experiments.get("recipes") or experiment_of(result, "strategies")
    apart = pick(runs, "ddp", "workers", scaling="weak")
    ran = named(runs, list(RECIPES), workers=apart.workers, scaling="weak")
    if not ran:
        raise NotMeasured("No way in one process ran.")
    best = max(ran, key=lambda point: samples_per_s(point).value)
    processes = "processes without graphs" if best.name == "CUDA graphs" else "the processes"
    over_processes = f"On {workers_noun(apart)}, {versus('it', processes, speedup(best, apart))}"
    return f"If you must keep one process, the fastest used {RECIPES[best.name]} and whole batches. {over_processes}"


def answer(result: Result) -> str:
    runs = experiment_of(result, "strategies")

    def why() -> str:
        apart, split = _as_asked(runs)
        gain = speedup(apart, split)
        noun = "the CNN" if split.workload == "cnn" else split.workload
        subject = f"{apart.workers} processes with a whole batch each"
        clause = versus(subject, "one loop that splits a batch", gain, headline=True)
        factors = ", times ".join(f"{times(factor.value)} for {cause}" for cause, factor in causes_of_gap(runs).items())
        return f"{LEAD}. On {noun}, {clause}. That is {factors}"

    def separate() -> str:
        rehearsed = experiment_of(result, "separate")
        whole = pick(rehearsed, "rehearsed, a batch each")
        worker = "GPU" if result.machine.gpus else "core"
        subject = f"processes on {whole.workers} separate {worker}s over {whole.tags['link']}"
        clause = versus(subject, "one", speedup(whole, pick(rehearsed, "single")), headline=True)
        return f"{clause}. {sentence(rehearsed_on(result.machine))}"

    def stand_in() -> str:
        apart, _ = _as_asked(runs)
        return "" if apart.worker_kind == "gpus" else f"{workers_noun(apart)} stood in for the GPUs"

    return prose(why, stand_in, separate, lambda: _fastest(result))


EXPLAINED = {"strategies": gap}
HEADLINE = "strategies"
