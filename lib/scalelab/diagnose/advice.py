"""A diagnosis in words: its answer, the causes of poor scaling, and the order of all findings."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from scalelab.answers.answer import by_severity
from scalelab.answers.times import duration
from scalelab.causes import lines
from scalelab.causes.breakdown import (
    EXPERIMENT,
    GOOD_EFFICIENCY,
    Breakdown,
    Cause,
    has_uneven_batches,
    late_ranks,
    measured,
)
from scalelab.causes.lines import place
from scalelab.diagnose import cures, faults, limits
from scalelab.diagnose.cures import NOTICEABLE, WASTE
from scalelab.results.findings import Finding, Severity
from scalelab.results.format import Experiment, Result
from scalelab.results.stats import Estimate
from scalelab.results.words import rounded, size, workers_noun

LINEAR, BORDER = 0.97, 0.03
PLACES = {"communication": ["ddp", "backward"], "fixed-cost": ["loader"], "dataparallel": ["dataparallel"]}
MEANINGS = {
    "input": "the workers wait for data loading",
    "communication": "the workers wait for the all-reduce",
    "imbalance": "the workers wait for a straggler",
    "contention": "the workers slow each other down",
    "fixed-cost": "each worker's batch is too small to keep it busy",
    "dataparallel": "nn.DataParallel spends the time on copies and threads",
}
SCALING = {"weak": ", at the same batch per worker", "strong": ", at the same global batch"}
REMEDIES = {
    "communication": "Raise the per-GPU batch, or accumulate gradients under no_sync(). "
    "Or send less, with DDP's bf16_compress_hook, or use a faster link.",
    "imbalance": "Give all ranks equal work in each step: batch samples of similar size together, and cut down "
    "on what only one rank does, such as logging.",
    "contention": "Give each worker a GPU and cores of its own, counting its threads and loader workers. If it has "
    "them, the workers compete for memory bandwidth, a disk or a lock.",
    "fixed-cost": "Keep the per-GPU batch as you add workers, and scale the learning rate with the global batch. Or "
    "use fewer workers, or cut the cost of each step with torch.compile or a fused optimizer.",
    "dataparallel": limits.USE_DDP,
}
FSDP_REMEDY = (
    "Raise the per-GPU batch, or keep the weights gathered with reshard_after_forward=False (in FSDP1, SHARD_GRAD_OP). "
    "If the model fits on one GPU, use DDP."
)
LEADING = ("costly-line", *(name for name, *_ in WASTE.values()))  # as problems, these come before the verdict
FAULTS_SAID = {
    "no-gradient-exchange": "The workers never exchange gradients, so each trains a model of its own.",
    "duplicate-data": "The workers repeat each other's samples, so more workers do not shorten an epoch.",
    "epoch-not-split": "Each worker reads the whole stream, so more workers do not shorten an epoch.",
}
DOUBTS = {
    "baseline": "the baseline was slower than one of the ranks on its own",
    "slow-rank": "one of the ranks on its own was slower than the baseline",
    "drift": "its speed changed while it was measured",
    "shared-gpu": "its ranks share one GPU, and most of the loss comes from that",
}


def _speed(found: Breakdown) -> str:
    """The headline's comparison: the only one that carries its interval."""
    if not (speedup := found.speedup) or not found.efficiency or not found.baseline:
        return ""
    workers, side = workers_noun(found.top), speedup.side_of(1)
    base = "one worker" if found.baseline.workers == 1 else f"{found.baseline.workers} workers"
    times = Estimate(1 / speedup.value, 1 / speedup.high, 1 / speedup.low) if side < 0 else speedup
    _, low, high = rounded(times, "×")
    said = f"{workers} are {cures.factor(times)} {'faster' if side > 0 else 'slower'} than {base} ({low} to {high})"
    said = said if side else f"{workers} are not clearly faster or slower than {base} (a speed-up of {low} to {high})"
    return f" {said}. That is {found.efficiency.value:.0%} of linear scaling{SCALING.get(found.scaling or '', '')}."


def answer(found: Breakdown, findings: list[Finding]) -> str:
    """What most of a step is wasted on comes first, however well that scales."""
    first = next(iter(findings), None)
    if not first or first.id not in LEADING or first.severity != "problem":
        return _scaling(found)
    at = f",{first.at}" if first.at else ""
    return f"{first.message.partition('. ')[0].removesuffix('.')}{at}. {_scaling(found)}"


def _scaling(found: Breakdown) -> str:
    speed, step = _speed(found), f"A step takes {duration(found.step_s)}"
    if found.verdict in FAULTS_SAID:
        as_if = (
            "Counting them as one job" if found.verdict == "no-gradient-exchange" else "Counting the repeats as samples"
        )
        return FAULTS_SAID[found.verdict] + (f" {as_if},{speed}" if speed else "")
    if found.busy:
        return f"We cannot tell how it scales, because other programs used {found.busy}. {step} beside them."
    if found.verdict == "single-device":
        is_known = (share := found.input_share) and (share.low > 0 or share.high <= NOTICEABLE)
        loading = f", and data loading is {share.value:.0%} of that" if share and is_known else ""
        return f"The script trains on one device, so there is no scaling to judge. {step}{loading}."
    if found.cards > 1:
        spread = f"one process spreads the model over {found.cards} GPUs, and their number cannot be varied"
        return f"We cannot tell how it scales, because {spread}. {step}."
    if found.efficiency and not found.doubt and abs(found.efficiency.value - GOOD_EFFICIENCY) < BORDER:
        speed += f" Good scaling starts at {GOOD_EFFICIENCY:.0%}, so another run may judge it differently."
    if found.verdict == "scales-well":
        return f"It scales well.{speed}"
    if found.doubt:
        return f"We cannot tell how well it scales, because {DOUBTS[found.doubt]}.{speed}"
    if found.verdict in found.artefacts:
        return f"The ranks share one GPU, and so slow each other down. That is not the script's fault.{speed}"
    if found.verdict in MEANINGS:
        also = f" It loses about as much because {MEANINGS[found.runner_up]}." if found.runner_up else ""
        return f"It scales poorly, mostly because {MEANINGS[found.verdict]}.{also}{speed}"
    if not found.efficiency:
        return f"We cannot tell how it scales, because there is no baseline to compare it with. {step}."
    if found.efficiency.high < GOOD_EFFICIENCY:
        return f"It scales poorly, but we cannot tell why: no cause that was measured stands out.{speed}"
    return f"We cannot tell whether it scales well, because the timings vary too much.{speed}"


def findings(found: Breakdown, result: Result) -> list[Finding]:
    experiment = result.experiments[EXPERIMENT]
    circumstances = limits.findings(found, experiment)
    busy = [finding for finding in circumstances if finding.id == "busy-machine"]
    first = [*faults.findings(found, experiment), *busy]
    tried = sorted(
        [*cures.data_loading(found, experiment), *cures.settings(found, experiment)],
        key=lambda f: f.step_s_after or math.inf,
    )
    if found.busy:  # these are facts about the script, but what they cost is not known
        tried = [f if f.id == "input-bound" else replace(f, severity="info") for f in tried]
    verdict_s = sum(cause.seconds.value for cause in found.causes if cause.id == found.verdict)
    verdict_s = max(verdict_s, found.input_share.value * found.step_s if found.input_share else 0)
    wasted = sorted([] if found.busy else cures.wasted(found, experiment), key=lambda each: -each[0])
    first += [finding for seconds, finding in wasted if seconds > verdict_s]
    first += cures.checkpoints(found, experiment)
    later = [*(finding for seconds, finding in wasted if seconds <= verdict_s), *cures.debug_variables(experiment)]
    causes = [] if found.busy else [*_causes(found, experiment), *_good_news(found, experiment)]
    return by_severity([*first, *tried, *causes, *later, *(f for f in circumstances if f not in busy)])


def _causes(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    for cause in found.causes:
        if cause.id == "fixed-cost" and found.scaling == "weak":
            continue
        if cause.id != "input" and cause.seconds.low > 0 and cause.seconds.value > NOTICEABLE * found.step_s:
            severity: Severity = "info" if found.verdict == "scales-well" else "warning"
            message = f"Each step loses {duration(cause.seconds.value, found.step_s)} because {MEANINGS[cause.id]}."
            if cause.id in found.artefacts:
                yield Finding(
                    cause.id, "info", f"{message} That comes from sharing one GPU, and not from the script.", ""
                )
                continue
            severity = "problem" if cause.id == found.verdict else severity
            finding = Finding(cause.id, severity, message + _detail(cause, found, experiment), REMEDIES[cause.id])
            if cause.id == "communication" and "sharding" in experiment.notes:
                finding = replace(finding, remedy=FSDP_REMEDY)
            if cause.id == "imbalance":
                yield _straggler(finding, cause, found, experiment)
            else:
                yield replace(finding, where=place(experiment, *PLACES.get(cause.id, [])))


def _straggler(finding: Finding, cause: Cause, found: Breakdown, experiment: Experiment) -> Finding:
    facts, point = experiment.facts, measured(experiment, "unsynced", found.top.workers)
    line = lines.straggling(experiment, found.costs, cause.seconds.value)
    if has_uneven_batches(experiment) and not (line and line.parts[0].kind == "other"):
        why = (
            f" The straggler is the rank with the larger batch: it was in {facts['larger_was_late']:.0f} of the "
            f"{facts['uneven_steps']:.0f} steps in which sizes differed, typically by {facts['size_ratio']:.1f}×."
        )
        remedy = (
            "Let the sampler give all ranks batches of about the same size in each step, as from one length bucket."
        )
        where = place(experiment, "sampler") or lines.loading(experiment, found.costs)
        return replace(finding, message=finding.message + why, remedy=remedy, where=where)
    if line:
        who = lines.who_and_when(line, found.ranks) or "on one rank after another"
        why = f" It spends {duration(line.late_s, found.step_s)} a step at {line.where} ({who})."
        why += f" Most of that is spent at {line.heart}." if line.heart != line.where else ""
        if line.ranks == (0,) and found.baseline and found.baseline.strategy != "alone":
            why += " The baseline runs that line too, so part of its cost does not show in the speed-up."
        remedy = "Make that line cheaper, run it less often, or share its work among the ranks."
        return replace(finding, message=finding.message + why, remedy=remedy, where=line.where)
    late = sorted(late_ranks(point).items(), key=lambda each: -each[1].value)[:4] if point else []
    said = [f" Rank {rank} is a straggler, by {duration(each.value, found.step_s)}." for rank, each in late]
    if said and found.costs:
        said.append(" No one line makes it late, so look at its GPU or its cores before the script.")
    unknown = " No rank is always the slow one" + (", and no line or batch size explains it." if found.costs else ".")
    return replace(finding, message=finding.message + ("".join(said) or unknown))


def _detail(cause: Cause, found: Breakdown, experiment: Experiment) -> str:
    top = found.top
    if cause.id == "communication" and "sharding" in experiment.notes:
        return " Under FSDP that is gathering the weights and scattering the gradients."
    if cause.id == "communication" and (point := measured(experiment, "shrunk", top.workers)):
        beside_s = statistics.fmean(sample.phases_s.get("collectives", 0) for sample in point.samples)
        beside = (
            f" Collectives other than DDP's all-reduce take {duration(beside_s, found.step_s)}: look first at "
            "SyncBatchNorm, metrics and broadcast_buffers."
        )
        grad_bytes = experiment.facts["grad_bytes"]
        gradients = f" The gradients are {size(grad_bytes)}." if grad_bytes else ""
        return gradients + beside if beside_s > cause.seconds.value / 4 else gradients
    if cause.id == "fixed-cost" and found.baseline:
        batches = [each.global_batch / each.workers for each in (top, found.baseline)]
        return f" A sample takes longer in a batch of {batches[0]:.0f} than in a batch of {batches[1]:.0f}."
    if cause.id == "dataparallel" and (point := measured(experiment, "parts", top.workers)):
        names = [name for name in point.samples[0].phases_s if name not in ("load", "epoch-start")]
        parts = {part: statistics.fmean(s.phases_s.get(part, 0) for s in point.samples) for part in names}
        timed = ", ".join(f"{part} {duration(seconds, found.step_s)}" for part, seconds in parts.items())
        return f" In the forward pass: {timed}. The rest is the replicas' threads and the backward pass."
    return ""


def _good_news(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    if found.verdict != "scales-well" or not found.efficiency or found.efficiency.value < LINEAR:
        return
    above = found.efficiency.low > 1
    saving = {
        "fixed-cost": "each worker computes a sample faster, as when a smaller batch fits the caches better",
        "input": "data loading costs less for each sample",
    }
    reasons = [
        f"{saving[cause.id]} ({duration(-cause.seconds.value)} a step)"
        for cause in found.causes
        if above and cause.id in saving and cause.seconds.high < 0
    ]
    if reasons:
        yield Finding("superlinear", "info", f"The speed-up is above linear, because {' and '.join(reasons)}.", "")
    elif above:
        yield Finding("superlinear", "info", "The speed-up is above linear. No one cause clearly accounts for it.", "")
    elif all(cause.seconds.low <= NOTICEABLE * found.step_s for cause in found.causes):
        why = (
            "one worker was already fully busy, whatever memory it had to spare"
            if found.scaling == "strong"
            else "added workers do not slow the others down"
        )
        yield Finding("linear", "info", f"The speed-up is about linear: {why}, and the all-reduce costs little.", "")
