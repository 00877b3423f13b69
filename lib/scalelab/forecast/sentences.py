"""A forecast in words: its answer, and what that rests on."""

import math
from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.forecast.model import DOUBT, WORTHWHILE, Scenario
from scalelab.results.words import number, plural

DDP_COPIES = 4  # of the gradients' size: they, the weights, and Adam's two moments
USUAL_GPU_BYTES = 80e9


def memory(grad_bytes: float) -> str:
    return (
        f"Under DDP with Adam, each GPU needs over {number(DDP_COPIES * grad_bytes / 1e9, 2)} GB before any "
        "activations. A forecast models only DDP: shard the model with FSDP, and let scalelab rehearse run it."
    )


def _change(speedup: float) -> str:
    return f"{number(speedup, 2)}× faster" if speedup >= 1 else f"{number(1 / speedup, 2)}× slower"


def answer(scenario: Scenario) -> str:
    last = scenario.row(max(scenario.workers))
    said = "Modelled, not measured: "
    if DDP_COPIES * scenario.grad_bytes > USUAL_GPU_BYTES:
        said += f"this model would not fit on a GPU of 80 GB. {memory(scenario.grad_bytes)} Where it does fit, "
    said += f"{plural(last.workers, 'worker')} would train {_change(last.efficiency * last.workers)} than one, "
    said += f"at {number(last.samples_per_s)} samples per second ({number(last.low)} to {number(last.high)})."
    if scenario.on_cpu:
        said += (
            " The step is a CPU's, so this holds for CPUs: a GPU's is far shorter, and would wait more for the link."
        )

    node = scenario.measured
    if last.at_most and node.lacks:
        said += f" But the diagnosed job needs {node.lacks}. Without that, expect as little as {number(last.low)}."
    elif last.at_most:
        unseen = "a full node" if min(last.workers, scenario.gpus_per_node) > node.workers else "more than one node"
        said += f" Data loading and stragglers may cost more, since {unseen} was not measured."

    gains = scenario.gains()
    would = "would reach the target accuracy" if scenario.critical_batch else "would train"
    point = scenario.diminishing_returns()
    if point:
        gain = gains[point]
        doubled = f"only {math.floor(100 * gain) / 100:.2f}× faster" if gain >= 1 else f"{1 / gain:.2f}× slower"
        said += f" Returns diminish at {plural(point, 'worker')}: twice as many {would} {doubled}."
        said += f" {_limit(scenario, point)}"
    elif gains and not node.lacks:
        said += f" Up to {2 * max(gains):,} workers, each doubling {would} at least {WORTHWHILE}× faster."
    return f"{said} scalelab rehearse runs your own script at these counts, on one GPU."


def _limit(scenario: Scenario, workers: int) -> str:
    """What takes most of the gain from doubling these workers, and what to change."""
    doubled = (workers, 2 * workers)
    free = scenario.model_copy(update={"grad_bytes": 0})
    before, after = map(scenario.row, doubled)
    free_before, free_after = map(free.row, doubled)
    own_gain = free_after.samples_per_s / free_before.samples_per_s
    gain = after.samples_per_s / before.samples_per_s
    link = "between the nodes" if after.workers > scenario.gpus_per_node else "within a node"
    own = (
        "the small per-GPU batch: raise the global batch"
        if scenario.global_batch
        else "what a node's workers share: give them more cores, or faster data loading"
    )
    losses = {
        f"the link {link}: get a faster one, accumulate gradients, or raise the per-GPU batch": own_gain / gain,
        own: 2 / own_gain,
        "the critical batch size: lower the per-GPU batch, or add no GPUs": gain / scenario.gains()[workers],
    }
    return f"The limit is {max(losses, key=losses.__getitem__)}."


def assumptions(scenario: Scenario) -> Iterator[str]:
    yield "In the table, * marks a per-GPU batch outside the measured ones."
    if scenario.global_batch:
        yield f"The workers split a global batch of {scenario.global_batch:g} (strong scaling)."
        yield "A batch below the measured ones is taken to be no faster, except in “high”, where it is in proportion."
    else:
        step = duration(scenario.computing_s(1))
        yield f"Every worker takes {step} for its batch of {scenario.worker_batch:g} (weak scaling)."
    yield (
        f"Each step has {plural(scenario.exchanges, 'all-reduce')} of {number(scenario.grad_bytes / 1e6)} MB, "
        "at the speed of the slowest link."
    )
    links = {f"Within a node of {scenario.gpus_per_node}": scenario.intra, "Between nodes": scenario.inter}
    for where, link in links.items():
        if link:
            latency = "NCCL's own latencies" if link.wire else f"{number(1e6 * link.latency_s, 2)} µs of latency"
            yield f"{where}: {number(link.gbytes_s)} GB/s of bus bandwidth and {latency} ({link.source})."
    yield f"The all-reduce can overlap {scenario.overlap:.0%} of a step (“low” assumes 0%, and “high” 100%)."
    if scenario.critical_batch:
        critical = number(scenario.critical_batch)
        yield f"The critical batch size is {critical}, and the learning rate is tuned for each batch."
    node = scenario.measured
    if node.workers > 1:
        yield (
            f"Each of {node.workers} workers on a node takes {node.slowdown - 1:.0%} longer than one alone, "
            "beside the all-reduce, as measured."
        )
    if node.exchange_s:
        yield f"The diagnosis measured {duration(node.exchange_s)} of communication. “low” counts at least that."
    if node.lacks:
        yield "“low” assumes that a node's further workers add nothing."
    elif node.workers < scenario.gpus_per_node:
        yield "A job that waits for data loading can fall far below “low”. Measure one full node, and give its rate."
    yield f"“low” also loses {DOUBT:.0%} for each doubling away from {plural(node.workers, 'worker')}."
    yield from scenario.notes
