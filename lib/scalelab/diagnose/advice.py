"""A diagnosis in words: its answer, and its findings, the most pressing first."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from scalelab.answers.answer import by_severity
from scalelab.answers.times import duration
from scalelab.diagnose.causes import (
    EXPERIMENT,
    GOOD_EFFICIENCY,
    STAGES,
    Breakdown,
    Cause,
    late_ranks,
    mean_step,
    measured,
)
from scalelab.results.findings import Finding, Severity
from scalelab.results.format import Experiment, Result
from scalelab.results.nccl import transports
from scalelab.results.points import INPUT_BOUND_PCT, MATERIAL, select, step_times
from scalelab.results.stats import Estimate, ratio
from scalelab.results.words import number, plural, rounded, size, workers_noun

NOTICEABLE, LINEAR = 0.05, 0.97
MEANINGS = {
    "input": "the workers wait for data loading",
    "communication": "the workers wait for the all-reduce",
    "imbalance": "the workers wait for a straggler",
    "contention": "the workers slow each other down",
    "fixed-cost": "each worker's batch is too small to keep it busy",
    "dataparallel": "nn.DataParallel spends the time on copies and threads",
}
SCALING = {"weak": ", at the same batch per worker", "strong": ", at the same global batch"}
CURES = {"no_sync": "no_sync()", "threads": "Fewer threads", "nccl": "NCCL", "transport": "NCCL's default settings"}
REMEDIES = {
    "communication": "Raise the per-GPU batch, or accumulate gradients under no_sync(). "
    "Or send less, with DDP's bf16_compress_hook, or use a faster link.",
    "imbalance": "Give all ranks equal work in each step: batch samples of similar size together, and cut down "
    "on what only one rank does, such as logging.",
    "contention": "Give each worker a GPU and cores of its own, counting its threads and loader workers. If it has "
    "them, the workers compete for memory bandwidth, a disk or a lock.",
    "fixed-cost": "Keep the per-GPU batch as you add workers, and scale the learning rate with the global batch. Or "
    "use fewer workers, or cut the cost of each step with torch.compile or a fused optimizer.",
    "dataparallel": "Use DistributedDataParallel, with one process for each GPU. The Hugging Face Trainer does so when "
    "torchrun or accelerate launch starts it.",
}


def _times(factor: Estimate) -> str:
    return f"{number(factor.value, 2 if factor.value > MATERIAL else 3)}×"


def _speed(found: Breakdown) -> str:
    """The headline's comparison: the only one that carries its interval."""
    if not (speedup := found.speedup) or not found.efficiency or not found.baseline:
        return ""
    workers, side = workers_noun(found.top), speedup.side_of(1)
    base = "one worker" if found.baseline.workers == 1 else f"{found.baseline.workers} workers"
    times = Estimate(1 / speedup.value, 1 / speedup.high, 1 / speedup.low) if side < 0 else speedup
    _, low, high = rounded(times, "×")
    said = f"{workers} are {_times(times)} {'faster' if side > 0 else 'slower'} than {base} ({low} to {high})"
    said = said if side else f"{workers} are not clearly faster or slower than {base} (a speed-up of {low} to {high})"
    return f" {said}. That is {found.efficiency.value:.0%} of linear scaling{SCALING.get(found.scaling or '', '')}."


def answer(found: Breakdown) -> str:
    speed, step = _speed(found), f"A step takes {duration(found.step_s)}"
    if found.verdict == "duplicate-data":
        as_if = f" Counting the repeats as samples,{speed}" if speed else ""
        return f"The workers repeat each other's samples, so more workers do not shorten an epoch.{as_if}"
    if found.busy:
        return f"We cannot tell how it scales, because other programs used {found.busy}. {step} beside them."
    if found.verdict == "single-device":
        loading = f", and data loading is {found.input_share.value:.0%} of that" if found.input_share else ""
        return f"The script trains on one device, so there is no scaling to judge. {step}{loading}."
    if found.cards > 1:
        spread = f"one process spreads the model over {found.cards} GPUs, and their number cannot be varied"
        return f"We cannot tell how it scales, because {spread}. {step}."
    if found.verdict == "scales-well":
        return f"It scales well.{speed}"
    if found.verdict in MEANINGS:
        return f"It scales poorly, mostly because {MEANINGS[found.verdict]}.{speed}"
    if not found.efficiency:
        return f"We cannot tell how it scales, because there is no baseline to compare it with. {step}."
    if found.efficiency.high < GOOD_EFFICIENCY:
        return f"It scales poorly, but we cannot tell why: no cause that was measured stands out.{speed}"
    return f"We cannot tell whether it scales well, because the timings vary too much.{speed}"


def findings(found: Breakdown, result: Result) -> list[Finding]:
    experiment = result.experiments[EXPERIMENT]
    first = [*_repeats(found, experiment), *_busy(found)]
    cures = sorted(
        [*_input(found, experiment), *_settings(found, experiment)], key=lambda f: f.step_s_after or math.inf
    )
    if found.busy:  # these are facts about the script, but what they cost is not known
        cures = [f if f.id == "input-bound" else replace(f, severity="info") for f in cures]
    first += _checkpoints(found, experiment)
    causes = [] if found.busy else [*_causes(found, experiment), *_good_news(found, experiment)]
    return by_severity([*first, *cures, *causes, *_limits(found, experiment), *_circumstances(found, experiment)])


def _tried(
    found: Breakdown, experiment: Experiment, trial: str, name: str, message: str, remedy: str, cure: str = ""
) -> Finding:
    """A fault is a problem once its remedy has been seen to help. A remedy that did not help is not given."""
    if not (point := measured(experiment, trial, found.top.workers)) or found.top.status != "ok":
        reasons = [each.note for each in select(experiment, trial) if each.note]
        return Finding(name, "warning", message, remedy + "".join(f" Not tried: {each}." for each in reasons))
    faster, step_s = ratio(step_times(found.top), step_times(point)), mean_step(point).value
    if faster.low > 1:
        outcome = f"That was tried, and made a step {_times(faster)} faster: {duration(step_s)}."
        return Finding(
            name, "problem" if faster.value > MATERIAL else "warning", message, f"{remedy} {outcome}", step_s
        )
    if faster.value > MATERIAL:
        outcome = "That was tried, but the timings vary too much to tell whether it helps."
        return Finding(name, "info", message, f"{remedy} {outcome}", step_s)
    return Finding(name, "info", f"{message} {cure or CURES[trial]} did not help.", "", step_s)


def _repeats(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    kind, workers = experiment.notes.get("repetition"), found.top.workers
    if kind == "synthetic":
        message = "Every rank trains on the same fixed batch at every step, as a benchmark does."
        yield Finding("fixed-batch", "info", message, "Diagnose it on its real data to see what data loading costs.")
    elif kind:
        message = (
            f"The {workers} workers train on the same samples, so all but one add nothing."
            if kind == "samples"
            else f"Each of the {workers} workers goes through the whole data set, in an order of its own. An epoch "
            f"therefore takes as many steps as on one worker, and holds every sample {workers} times."
        )
        remedy = "Give the DataLoader sampler=DistributedSampler(dataset), and call its set_epoch() in each epoch."
        if experiment.facts["streams"] or "no-loader" in experiment.notes:
            remedy = "Let each rank read its own part of the data, or seed its sampling with its rank."
        after = mean_step(point).value if (point := measured(experiment, "sampler", workers)) else None
        tried = f" With it, a step took {duration(after)}, and an epoch has 1/{workers} of the steps." if after else ""
        yield Finding("duplicate-data", "problem", message, remedy + tried, after)


def _busy(found: Breakdown) -> Iterator[Finding]:
    if found.busy:
        message = f"Other programs used {found.busy}. That slows many workers more than one, whatever the script does."
        yield Finding("busy-machine", "problem", message, "Stop the other programs and diagnose again.")


def _checkpoints(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    seconds, steps, waited_s = (
        experiment.facts.get(name, 0) for name in ("checkpoint_s", "checkpoint_steps", "unfinished_checkpoint_s")
    )
    remedy = "Save less often, to a faster disk, or in the background with torch.distributed.checkpoint.async_save."
    if seconds:
        share = seconds / (seconds + steps * found.step_s)
        message = f"A checkpoint takes {duration(seconds)}, which is not counted in the step."
        message += f" With one every {steps:.0f} steps, that is {share:.0%} of the training time." if steps else ""
        yield Finding("checkpoint", "problem" if steps and share > 0.2 else "warning", message, remedy)
    elif waited_s > 3:
        message = f"A checkpoint had not ended after {duration(waited_s)}, when the budget ran out."
        yield Finding("checkpoint", "problem", f"{message} It is slow, or it hangs.", remedy)


def _input(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    top, share = found.top, found.input_share
    waits = {
        phase: statistics.fmean([sample.phases_s.get(phase, 0) for sample in top.samples] or [0]) / found.step_s
        for phase in ("load", "epoch-start")
    }
    portion = share.value if share and share.low > 0 else sum(waits.values())
    if portion <= NOTICEABLE or (share and share.value <= NOTICEABLE):
        return
    at_start = waits["epoch-start"] > waits["load"]
    message = f"Data loading costs {portion:.0%} of a step{', mostly at the start of each epoch' if at_start else ''}."
    name = "input-bound" if 100 * portion > INPUT_BOUND_PCT else "input-wait"
    remedy, cure = "", "More loader workers"
    for point in select(experiment, "loader"):
        remedy = f"Give the DataLoader num_workers={point.loader_workers} and persistent_workers=True."
        if point.loader_workers == top.loader_workers:
            remedy, cure = "Give the DataLoader persistent_workers=True.", "Persistent loader workers"
        elif experiment.facts["streams"]:
            remedy += " The iterable data set must then split its samples by get_worker_info()."
    cheaper = "Make a sample cheaper to load: cache it, prepare it beforehand, or read a faster disk."
    finding = _tried(found, experiment, "loader", name, message, remedy or cheaper, cure)
    if finding.step_s_after and finding.severity != "problem" and not at_start:
        finding = replace(finding, remedy=f"{finding.remedy} {cheaper}".strip())
    yield replace(finding, severity="problem" if name == "input-bound" else "warning")


def _settings(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    facts, top = experiment.facts, found.top
    if facts["syncs_per_step"] > 1:
        message = (
            f"DDP all-reduces the gradients {facts['syncs_per_step']:.0f} times in each step, where once is enough."
        )
        remedy = "Run the forward and backward pass of every micro-batch but the last under model.no_sync()."
        yield _tried(found, experiment, "no_sync", "sync-every-microbatch", message, remedy)
    for point in select(experiment, "threads"):
        message = f"Each process runs {top.threads} threads on only {facts['cores_per_rank']:.3g} of the CPU cores."
        remedy = (
            f"Call torch.set_num_threads({point.threads}), or set OMP_NUM_THREADS={point.threads} if nothing calls it."
        )
        yield _tried(found, experiment, "threads", "thread-oversubscription", message, remedy)
    if experiment.notes.get("backend") == "gloo" and facts["replicas_per_card"] and facts["ranks"] > 1:
        message = "The ranks train on GPUs, but exchange gradients through Gloo, which copies them to the CPU."
        yield _tried(found, experiment, "nccl", "gloo-on-gpus", message, 'Use init_process_group("nccl").')
    if not (lines := [line for line in top.log if "NET/Socket" in transports([line])]):
        return
    switches = experiment.notes.get("socket-switches")
    if not facts["one_machine"]:
        message = f"NCCL joins the machines through TCP sockets: “{lines[0]}”."
        remedy = "If they have InfiniBand, RoCE or EFA, give the job its devices and libraries."
        yield Finding("socket-between-hosts", "warning", message, remedy)
    elif switches or not facts["forced_sockets"]:
        message = f"NCCL sends the gradients through TCP sockets within one machine: “{lines[0]}”."
        remedy = f"Unset {switches}." if switches else "Run all of a machine's ranks in one container or pod."
        yield _tried(found, experiment, "transport", "socket-on-one-host", message, remedy)


def _causes(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    for cause in found.causes:
        if cause.id != "input" and cause.seconds.low > 0 and cause.seconds.value > NOTICEABLE * found.step_s:
            severity: Severity = "info" if found.verdict == "scales-well" else "warning"
            message = f"Each step loses {duration(cause.seconds.value, found.step_s)} because {MEANINGS[cause.id]}."
            message += _detail(cause, found, experiment)
            yield Finding(cause.id, "problem" if cause.id == found.verdict else severity, message, REMEDIES[cause.id])


def _detail(cause: Cause, found: Breakdown, experiment: Experiment) -> str:
    top = found.top
    if cause.id == "imbalance" and (point := measured(experiment, "unsynced", top.workers)):
        late = sorted(late_ranks(point).items(), key=lambda each: -each[1].value)[:4]
        said = [f" Rank {rank} is a straggler, by {duration(each.value, found.step_s)}." for rank, each in late]
        return "".join(said) or " No rank is always the slow one: they take turns, or the wait is the link's latency."
    if cause.id == "communication" and (point := measured(experiment, "shrunk", top.workers)):
        beside_s = statistics.fmean(sample.phases_s.get("collectives", 0) for sample in point.samples)
        beside = (
            f" Collectives other than DDP's all-reduce take {duration(beside_s, found.step_s)}: look first at "
            "SyncBatchNorm, metrics and broadcast_buffers."
        )
        grad_bytes = experiment.facts["grad_bytes"]
        gradients = f" The gradients are {size(grad_bytes)}." if grad_bytes else ""
        return gradients + beside if beside_s > cause.seconds.value / 4 else gradients
    if cause.id == "fixed-cost" and found.baseline and found.scaling != "weak":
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
    else:
        why = (
            "one worker was already fully busy, whatever memory it had to spare"
            if found.scaling == "strong"
            else "added workers do not slow the others down"
        )
        yield Finding("linear", "info", f"The speed-up is about linear: {why}, and the all-reduce costs little.", "")


def unmeasured(found: Breakdown, experiment: Experiment) -> dict[str, str]:
    """Causes that apply to this kind of script and have no figure, with the reason."""
    notes, reasons = experiment.notes, {}
    if "no-loader" in notes:
        reasons["input"] = f"{notes['no-loader']}, so loading counts as computing"
    if "sharding" in notes and found.top.workers > 1:
        why = f"under {notes['sharding']} no rank can take a step without the others"
        reasons |= dict.fromkeys(("communication", "imbalance", "contention"), why)
    reasons |= {STAGES[p.name]: p.note for p in experiment.points if p.name in STAGES and p.status != "ok"}
    if found.baseline and "fixed-cost" not in {cause.id for cause in found.causes}:
        before = [why for name, why in reasons.items() if name != "input"]
        reasons["fixed-cost"] = [*before, "the baseline has the same per-GPU batch"][0]
    return reasons


def _limits(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    facts, notes, reasons = experiment.facts, experiment.notes, unmeasured(found, experiment)
    if facts["needed_s"] and "ended" not in notes.get("unfinished", ""):
        remedy = f"Diagnose again with a budget of {10 * math.ceil((facts['needed_s'] + 8) / 10)} seconds."
        yield Finding("budget-too-small", "warning", "The budget did not cover every experiment.", remedy)
    if reasons:
        grouped = {why: [name for name in reasons if reasons[name] == why] for why in reasons.values()}
        message = " ".join(f"We could not measure {', '.join(names)}, because {why}." for why, names in grouped.items())
        yield Finding("not-measured", "info", message, "")
    if not facts["batch_known"] and found.top.workers > 1:
        message = "Neither a DataLoader nor the model's input shows how many samples a step has."
        yield Finding("batch-unknown", "warning", message, "Feed the script from a DataLoader.")
    failed = " ".join(f"With {topic}: {notes[topic]}" for topic in notes if topic[0].isdigit())
    if found.baseline and found.baseline.strategy == "alone":
        message = f"The worker count could not be varied, so the baseline is one rank running alone. {failed}"
        remedy = "To see what a smaller per-GPU batch costs, let the script take its worker count from torchrun."
        yield Finding("baseline-alone", "info", message.strip(), remedy)
    elif failed or "workers" in notes:
        yield Finding("counts-left-out", "info", f"{notes.get('workers', '')} {failed}".strip(), "")
    if "apart" in notes and found.baseline and found.baseline.strategy != "alone":
        message = f"The worker counts ran one after the other, because {notes['apart']}."
        yield Finding("not-interleaved", "info", f"{message} The machine's speed may have changed meanwhile.", "")
    if "skipped-commands" in notes:
        message = f"Some of the script's shell commands were skipped, because {notes['skipped-commands']}."
        remedy = "Their time is not in the step. If one prepares the data, run it beforehand."
        yield Finding("skipped-commands", "info", message, remedy)
    if "blocked-write" in notes:
        message = f"A write to {notes['blocked-write']} was blocked, and the script went on without it."
        remedy = "Its time is not in the step. If the script needs it, give that folder as --writable."
        yield Finding("blocked-write", "warning", message, remedy)
    if "as-torchrun" in notes:
        message = "The command has no launcher, so its workers were started as torchrun would."
        yield Finding("started-as-torchrun", "info", message, "")
    if facts["restarts"]:
        message = f"The script had to be started {plural(int(facts['restarts']), 'more time')} to get enough steps."
        yield Finding("restarted", "info", message, "With more epochs, a diagnosis is quicker.")


def _circumstances(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    facts, top = experiment.facts, found.top
    if facts["replicas_per_card"] > 1:
        message = f"{facts['replicas_per_card']:.0f} workers share one GPU, so they add no compute."
        if facts["forced_sockets"] and experiment.notes.get("backend") != "gloo":
            message += " NCCL allows that only over sockets, which separate GPUs would not use."
        yield Finding("shared-gpu", "warning", message, "Separate GPUs will scale differently: diagnose there.")
    if top.worker_kind == "shared-cores":
        message = "There are more workers than cores, so they add no compute."
        yield Finding("shared-cores", "warning", message, "Use at most one worker for each core.")
    if found.cards > 1:
        message = f"The model's layers lie on {found.cards} GPUs. Unless the script pipelines them, they work in turn."
        remedy = "For speed, use DistributedDataParallel if the model fits on one GPU, and FSDP if it does not."
        yield Finding("model-spread", "warning", message, remedy)
    if facts["data_parallel"] and top.workers == 1:
        message = "The model is wrapped in nn.DataParallel, which does nothing without two or more GPUs."
        yield Finding("dataparallel-unused", "info", message, REMEDIES["dataparallel"])
    if facts["evaluation_s"] > max(found.step_s, 0.01):
        message = f"An evaluation takes {duration(facts['evaluation_s'])}, which is not counted in the step."
        if epoch_s := facts["epoch_steps"] * found.step_s:
            message += f" An epoch's steps take {duration(epoch_s)}."
        remedy = "If that matters, evaluate less often, or split it among the ranks."
        yield Finding("evaluation", "info", message, remedy)
