"""What a rehearsal has found beside its answer."""

from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.rehearse.decision import KEEPS, Decision, name, on_best_links
from scalelab.rehearse.runs import Run, cores_needed, loading_share
from scalelab.rehearse.stored import Rehearsed
from scalelab.results.findings import Finding, Severity, Where
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.words import plural, size

FAULTS = ("no-gradient-exchange", "epoch-not-split", "gloo-on-gpus", "busy-machine")  # they come before the answer
NCCL_BYTES = 2 * 2**30  # a GPU's context and NCCL's buffers, which torch does not count
LESS_TO_SEND = {
    "": "Accumulate gradients under no_sync(), or raise the per-GPU batch. scalelab tune --gpus tries such cures.",
    "FSDP": "Shard within a node only (HSDP), set reshard_after_forward=False, or raise the per-GPU batch.",
    "DeepSpeed": "Use a lower ZeRO stage, accumulate gradients, or raise the per-GPU batch.",
    "tensor parallelism": "Keep tensor parallelism within a node, and use as little of it as memory allows.",
}


def findings(result: Rehearsed, decision: Decision) -> Iterator[Finding]:
    runs = decision.runs
    best = decision.best
    tops = sorted((run for run in best if run.gpus == best[-1].gpus), key=lambda run: not run.arguments)
    yield from {fault.id: fault for top in tops for fault in _faults(top, best[0])}.values()  # each kind once
    for top in decision.choices[:1] or best[-1:]:
        yield from _cores(top)
    yield from _links(runs)
    yield from _memory(result, runs)
    for run in best:
        for chore in run.chores:
            where = Where(*chore.place)
            message = f"Only rank 0 runs {where}, which takes {chore.share:.0%} of a step. The other ranks wait for it."
            yield Finding("rank-0-work", "warning", message, "Run it less often, or in the background.", where=where)
    yield from _limits(result, runs)


def _faults(top: Run, first: Run) -> Iterator[Finding]:
    sent_bytes = sum(each.bytes for each in top.collectives)
    if top.gpus > 1 and not top.sharding and sent_bytes < 0.001 * top.grad_bytes:
        message = f"On {name(top)}, no gradients pass between the ranks, so each trains a model of its own."
        advice = "Wrap the model in DistributedDataParallel or FSDP, and call the wrapper."
        yield Finding("no-gradient-exchange", "problem", message, advice)
    first_samples = first.epoch_steps * first.global_batch
    if first_samples and top.epoch_steps * top.global_batch > max(1.5 * first_samples, 2 * top.global_batch):
        message = f"On {name(top)}, each rank reads the whole data set, so more GPUs do not shorten an epoch."
        advice = "Give the DataLoader a DistributedSampler, unless each rank draws samples of its own."
        yield Finding("epoch-not-split", "problem", message, advice, where=top.loader and Where(*top.loader))


def _cores(top: Run) -> Iterator[Finding]:
    needed = cores_needed(top) or 1
    message = f"Each GPU needs about {plural(needed, 'CPU core')}, and had {top.cores} here."
    share = loading_share(top)
    if 100 * share <= INPUT_BOUND_PCT:
        yield Finding("cores", "info", message, "")
        return
    advice = "Give each GPU more cores" if needed > top.cores else "Add loader workers, or read from a faster disk"
    yield Finding(
        "input-bound",
        "problem",
        f"On {name(top)}, data loading takes {share:.0%} of a step. {message}",
        f"{advice}. A faster step would leave less time to hide the link in, so rehearse again afterwards.",
        where=top.loader and Where(*top.loader),
    )


def _links(runs: list[Run]) -> Iterator[Finding]:
    """One for each variant: at its largest count that loses, on the best link that does."""
    losing = sorted((run for run in runs if run.collectives and 0 < run.keeps < KEEPS), key=lambda r: (r.gpus, r.keeps))
    for run in {run.arguments: run for run in losing}.values():
        largest = max(run.collectives, key=lambda each: each.seconds)
        where = largest.place and Where(*largest.place)
        message = (
            f"On {name(run)} over {run.link_names}, {1 - run.keeps:.0%} of a step is spent waiting for the link. "
            f"Most of its time goes to {largest.kind}, with {size(largest.bytes)} in a step."
        )
        yield Finding("link-bound", "problem", message, LESS_TO_SEND[run.sharding], where=where)


def _memory(result: Rehearsed, runs: list[Run]) -> Iterator[Finding]:
    capacity = result.machine.gpus[0].memory_bytes if result.machine.gpus else result.machine.memory_bytes
    for run in {run.arguments: run for run in runs if not run.fits}.values():
        message = f"On {name(run)}, it runs out of the {size(capacity)} of memory that it has here."
        more = [each.gpus for each in runs if each.arguments == run.arguments and each.gpus > run.gpus]  # all fit
        advice = "Lower the per-GPU batch, checkpoint activations, or shard with FSDP. DDP does not pool memory."
        severity: Severity = "problem" if run.gpus in result.asked_gpus else "info"
        yield Finding("out-of-memory", severity, message, f"It fits from {more[0]:,} GPUs." if more else advice)
    tight = [run for run in runs if run.gpus > 1 and (run.peak_bytes or 0) + NCCL_BYTES > capacity]
    for run in tight[-1:]:
        message = f"On {name(run)}, less than {size(NCCL_BYTES)} is left for NCCL's buffers, which a rehearsal lacks."
        yield Finding("barely-fits", "warning", message, "Leave more room, or it may run out of memory.")


def _limits(result: Rehearsed, runs: list[Run]) -> Iterator[Finding]:
    if any(run.was_busy for run in runs):
        message = "Other programs used the machine during the rehearsal, so distrust its times."
        yield Finding("busy-machine", "problem", message, "Stop them, and rehearse again.")
    for said in result.left_out:
        yield Finding("not-rehearsed", "warning", said, "")
    for run in runs:
        if run.fits and not run.step_s:
            message = f"{name(run)}{run.link_names and f' over {run.link_names}'} could not be timed within the budget."
            message += f" The link alone needs {duration(run.link_s)} for a step." if run.link_s > 1 else ""
            yield Finding("budget-too-small", "warning", message, "Raise --budget.")
    if result.machine.gpus and any(run.backend == "gloo" for run in runs):
        message = "The script exchanges through Gloo, which is far slower between GPUs than the rehearsed links."
        yield Finding("gloo-on-gpus", "problem", message, 'These times hold with init_process_group("nccl").')
    if not result.machine.gpus:
        message = "A CPU stood in for each GPU. A GPU's step is far shorter, so a link would cost it much more."
        yield Finding("on-cpu", "warning", message, "Rehearse on the kind of GPU that you would rent.")
    batches = [run.global_batch for run in on_best_links(runs) if run.global_batch and not run.arguments]
    if batches and batches[-1] >= 4 * batches[0]:
        message = (
            f"The global batch grows from {batches[0]:,} to {batches[-1]:,}. "
            "Past the critical batch size, more samples a second do not reach an accuracy sooner."
        )
        yield Finding("global-batch", "info", message, "The batch-lr study measures that size.")
