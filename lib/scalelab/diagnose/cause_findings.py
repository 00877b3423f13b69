"""Findings on the causes of poor scaling, and on good scaling."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from scalelab.answers.times import duration
from scalelab.causes.breakdown import NOTICEABLE, Breakdown
from scalelab.causes.chain import late_ranks, worker_batch
from scalelab.results.findings import Finding, Severity, Where
from scalelab.results.words import size

LINEAR = 0.97
USE_DDP = (
    "Use DistributedDataParallel, with one process for each GPU. The Hugging Face Trainer does so when torchrun or "
    "accelerate launch starts it."
)
SAVINGS = {
    "fixed-cost": "each worker computes a sample faster, as when a smaller batch fits the caches better",
    "input": "data loading costs less for each sample",
}
CAUSES = {
    "input": "the workers wait for data loading",  # its finding is cures/loading.py's
    "communication": "the workers wait for the all-reduce",
    "imbalance": "the workers wait for a straggler",
    "contention": "the workers slow each other down",
    "fixed-cost": "each worker's batch is too small to keep it busy",
    "dataparallel": "nn.DataParallel spends the time on copies and threads",
}
Details = tuple[str, str, Where | None]  # what more there is to say of a cause, the advice, and its place


def findings(breakdown: Breakdown) -> Iterator[Finding]:
    for name, seconds in breakdown.causes.items():
        is_large = seconds.low > 0 and seconds.value > NOTICEABLE * breakdown.step_s
        if not is_large or name == "input" or (name == "fixed-cost" and breakdown.scaling == "weak"):
            continue
        message = f"Each step loses {breakdown.duration(seconds.value)} because {CAUSES[name]}."
        if name in breakdown.artefacts:
            yield Finding(name, "info", f"{message} That comes from sharing one GPU, and not from the script.", "")
        else:
            severities: dict[str, Severity] = {name: "problem", "scales-well": "info"}
            why, advice, where = _details(name, breakdown)
            yield Finding(name, severities.get(breakdown.verdict, "warning"), message + why, advice, where=where)
    yield from _good_news(breakdown)


def _details(cause: str, breakdown: Breakdown) -> Details:
    match cause:
        case "communication":
            return *_communication(breakdown), breakdown.place("ddp", "backward")
        case "imbalance":
            return _imbalance(breakdown)
        case "fixed-cost":
            return (
                f" A sample takes longer in a batch of {worker_batch(breakdown.top):.0f} than in a batch of "
                f"{worker_batch(breakdown.counts[0]):.0f}.",
                "Keep the per-GPU batch as you add workers, and scale the learning rate with the global batch. Or use "
                "fewer workers, or cut the cost of each step with torch.compile or a fused optimizer.",
                breakdown.place("loader"),
            )
        case "dataparallel":
            return "", USE_DDP, breakdown.place("dataparallel")
        case _:  # contention
            return (
                "",
                "Give each worker a GPU and cores of its own, counting its threads and loader workers. If it has them, "
                "the workers compete for memory bandwidth, a disk or a lock.",
                None,
            )


def _communication(breakdown: Breakdown) -> tuple[str, str]:
    if breakdown.facts.sharding:
        return (
            " Under FSDP that is gathering the weights and scattering the gradients.",
            "Raise the per-GPU batch, or keep the weights gathered with reshard_after_forward=False (in FSDP1, "
            "SHARD_GRAD_OP). If the model fits on one GPU, use DDP.",
        )
    why = f" The gradients are {size(breakdown.facts.grad_bytes)}." if breakdown.facts.grad_bytes else ""
    shrunk = breakdown.measured("shrunk")
    beside_s = fmean(sample.phases_s.get("collectives", 0) for sample in shrunk.samples) if shrunk else 0
    if beside_s > breakdown.cause_s("communication") / 4:
        why += (
            f" Collectives other than DDP's all-reduce take {breakdown.duration(beside_s)}: look first at "
            "SyncBatchNorm, metrics and broadcast_buffers."
        )
    return (
        why,
        "Raise the per-GPU batch, or accumulate gradients under no_sync(). Or send less, with DDP's "
        "bf16_compress_hook, or use a faster link.",
    )


def _imbalance(breakdown: Breakdown) -> Details:
    facts = breakdown.facts
    line = breakdown.source.straggling(breakdown.cause_s("imbalance"))
    larger_is_late = facts.uneven_steps >= 4 and facts.larger_was_late >= 0.8 * facts.uneven_steps
    if larger_is_late and not (line and line.parts[0].kind == "other"):
        return (
            f" The straggler is the rank with the larger batch: it was in {facts.larger_was_late} of the "
            f"{facts.uneven_steps} steps in which sizes differed, typically by {facts.size_ratio:.1f}×.",
            "Let the sampler give all ranks batches of about the same size in each step, as from one length bucket.",
            breakdown.place("sampler") or breakdown.source.loading(),
        )
    if line:
        who = line.who_and_when(facts.ranks) or "on one rank after another"
        why = f" It spends {breakdown.duration(line.late_s)} a step at {line.where} ({who})."
        why += f" Most of that is spent at {line.heart}." * (line.heart != line.where)
        if line.ranks == [0] and breakdown.counts[0].strategy != "alone":
            why += " The baseline runs that line too, so part of its cost does not show in the speed-up."
        return why, "Make that line cheaper, run it less often, or share its work among the ranks.", line.where
    unsynced = breakdown.measured("unsynced")
    late = Counter(late_ranks(unsynced)).most_common(4) if unsynced else []
    why = "".join(f" Rank {rank} is a straggler, by {breakdown.duration(seconds)}." for rank, seconds in late)
    why = why or " No rank is always the slow one."
    if breakdown.source.costs:
        why += (
            " No one line makes it late, so look at its GPU or its cores first."
            if late
            else " No line or batch size explains it."
        )
    return (
        why,
        "Give all ranks equal work in each step: batch samples of similar size together, and cut down on what only "
        "one rank does, such as logging.",
        None,
    )


def _good_news(breakdown: Breakdown) -> Iterator[Finding]:
    if breakdown.verdict != "scales-well" or not breakdown.efficiency or breakdown.efficiency.value < LINEAR:
        return
    if breakdown.efficiency.low > 1:
        reasons = " and ".join(
            f"{SAVINGS[name]} ({duration(-seconds.value)} a step)"
            for name, seconds in breakdown.causes.items()
            if name in SAVINGS and seconds.high < 0
        )
        why = f", because {reasons}." if reasons else ". No one cause clearly accounts for it."
        yield Finding("superlinear", "info", f"The speed-up is above linear{why}", "")
    elif all(seconds.low <= NOTICEABLE * breakdown.step_s for seconds in breakdown.causes.values()):
        why = "added workers do not slow the others down"
        if breakdown.scaling == "strong":
            why = "one worker was already fully busy, whatever memory it had to spare"
        yield Finding("linear", "info", f"The speed-up is about linear: {why}, and the all-reduce costs little.", "")
