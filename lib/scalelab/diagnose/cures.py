"""Findings on data loading, settings and waste, with the remedies that were tried."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace

from scalelab.answers.times import duration
from scalelab.causes import lines
from scalelab.causes.breakdown import (
    Breakdown,
    mean_step,
    measured,
)
from scalelab.causes.lines import place
from scalelab.results.findings import Finding, Severity
from scalelab.results.format import Experiment
from scalelab.results.nccl import transports
from scalelab.results.points import INPUT_BOUND_PCT, MATERIAL, select, step_times
from scalelab.results.stats import Estimate, ratio
from scalelab.results.words import number

NOTICEABLE, COSTLY, VERY_COSTLY = 0.05, 0.1, 0.2
CURES = {"no_sync": "no_sync()", "threads": "Fewer threads", "nccl": "NCCL", "transport": "NCCL's default settings"}
CHEAPER = "Make a sample cheaper to load: cache it, prepare it beforehand, or read a faster disk."
# What an experiment leaves out: its finding, what it is, and the remedy.
WASTE = {
    "gc": ("gc-in-loop", "gc.collect()", "Take it out of the loop, or call it once an epoch."),
    "empty_cache": (
        "empty-cache-in-loop",
        "torch.cuda.empty_cache()",
        "Take it out of the loop: torch reuses that memory.",
    ),
    "anomaly": ("anomaly-detection", "autograd's anomaly detection", "Switch it off until you are looking for a NaN."),
}
# The settings that a remedy points to, the best first.
PLACES = {f"no {name}": [name] for name in ("gc", "empty_cache", "anomaly")} | {
    "loader": ["loader"],
    "no_sync": ["backward"],
    "threads": ["threads"],
    "nccl": ["process-group"],
    "transport": ["NCCL_SHM_DISABLE", "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_NET"],
}


def factor(times: Estimate) -> str:
    return f"{number(times.value, 2 if times.value > MATERIAL else 3)}×"


def _tried(
    found: Breakdown, experiment: Experiment, trial: str, name: str, message: str, remedy: str, cure: str = ""
) -> Finding:
    """A fault is a problem once its remedy has been seen to help. A remedy that did not help is not given."""
    finding = _outcome(found, experiment, trial, name, message, remedy, cure)
    return replace(finding, where=place(experiment, *PLACES[trial]))


def _outcome(
    found: Breakdown, experiment: Experiment, trial: str, name: str, message: str, remedy: str, cure: str
) -> Finding:
    if not (point := measured(experiment, trial, found.top.workers)) or found.top.status != "ok":
        reasons = [each.note for each in select(experiment, trial) if each.note]
        return Finding(name, "warning", message, remedy + "".join(f" Not tried: {each}." for each in reasons))
    faster, step_s = ratio(step_times(found.top), step_times(point)), mean_step(point).value
    if faster.low > 1:
        outcome = f"That was tried, and made a step {factor(faster)} faster: {duration(step_s)}."
        return Finding(
            name, "problem" if faster.value > MATERIAL else "warning", message, f"{remedy} {outcome}", step_s
        )
    if faster.value > MATERIAL:
        outcome = "That was tried, but the timings vary too much to tell whether it helps."
        return Finding(name, "info", message, f"{remedy} {outcome}", step_s)
    return Finding(name, "info", f"{message} {cure or CURES[trial]} did not help.", "", step_s)


def data_loading(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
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
        else:
            remedy += " First check that a worker_init_fn or the data set's own generator gives each its own seed."
        remedy += " Persistent workers never see what the script changes in its data set."
    if experiment.notes.get("trainer") == "transformers":
        remedy = re.sub(r"(num_workers|persistent_workers)=", r"dataloader_\1=", remedy).replace(
            "DataLoader", "Trainer"
        )
    finding = _tried(found, experiment, "loader", name, message, remedy or CHEAPER, cure)
    if "no-loader" in experiment.notes:
        ahead = "Prepare the batches ahead of the loop, in a DataLoader's workers. " * (
            "loader" not in experiment.places
        )
        finding = replace(finding, remedy=ahead + CHEAPER, where=lines.loading(experiment, found.costs))
    if finding.step_s_after and finding.severity != "problem" and not at_start:
        finding = replace(finding, remedy=f"{finding.remedy} {CHEAPER}".strip())
    yield replace(finding, severity="problem" if name == "input-bound" else "warning")


def settings(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    facts, top = experiment.facts, found.top
    if facts["syncs_per_step"] > 1:
        message = (
            f"DDP all-reduces the gradients {facts['syncs_per_step']:.0f} times in each step, where once is enough."
        )
        remedy = "Run the forward and backward pass of every micro-batch but the last under model.no_sync()."
        remedy += " The last one of an epoch's short last group must be outside it too."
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
    switches = experiment.notes.get("socket-switches", "")
    if facts.get("transport_hung"):
        message = f"Keep {switches}: without that, the job hung."
        remedy = "Ask whoever runs it to check P2P. The usual causes are PCIe's ACS and the IOMMU."
        remedy = remedy if "NCCL_P2P_" in switches else ""
        yield Finding("transport-hangs", "warning", message, remedy, where=place(experiment, *PLACES["transport"]))
        return
    if not (said := [line for line in top.log if "NET/Socket" in transports([line])]):
        if "NCCL_P2P_" in switches and transports(top.log) == ["SHM"]:
            message = "The GPUs exchange gradients through host memory, without P2P."
            remedy = f"Unset {switches}, unless P2P hangs on this machine."
            yield _tried(found, experiment, "transport", "no-p2p", message, remedy)
        return
    if not facts["one_machine"]:
        message = f"NCCL joins the machines through TCP sockets: “{said[0]}”."
        network = experiment.notes.get("network-switches")
        cure = f"unset {network}" if network else "give the job its devices and libraries"
        remedy, where = (
            f"If they have InfiniBand, RoCE or EFA, {cure}.",
            place(experiment, "NCCL_IB_DISABLE", "NCCL_NET"),
        )
        yield Finding("socket-between-hosts", "warning", message, remedy, where=where if network else None)
    elif switches or not facts["forced_sockets"]:
        message = f"NCCL sends the gradients through TCP sockets within one machine: “{said[0]}”."
        remedy = f"Unset {switches}." if switches else "Run all of a machine's ranks in one container or pod."
        yield _tried(found, experiment, "transport", "socket-on-one-host", message, remedy)


def wasted(found: Breakdown, experiment: Experiment) -> Iterator[tuple[float, Finding]]:
    """What a step spends beside training, with its seconds: first what an experiment has left out, then other lines."""
    settled = set()
    for switch, (name, what, remedy) in WASTE.items():
        if point := measured(experiment, f"no {switch}", found.top.workers):
            saved_s = found.step_s - mean_step(point).value
            message = f"{saved_s / found.step_s:.0%} of each step goes to {what}."
            finding = _tried(found, experiment, f"no {switch}", name, message, remedy, "That")
            if finding.remedy and saved_s > NOTICEABLE * found.step_s:
                settled.add(finding.where)
                yield saved_s, finding
    late = lines.straggling(experiment, found.costs, 0) if found.verdict == "imbalance" else None
    for line in lines.beside_training(experiment, found.costs):
        share, who = line.seconds.value / found.step_s, lines.who_and_when(line, found.ranks)
        if share >= COSTLY and line.heart not in settled and not (late and late.where == line.where):
            message = f"{share:.0%} of each step goes to {line.where}{f' ({who})' if who else ''}. "
            message += "That line is no part of data loading, the forward or backward pass or the optimizer"
            message += f", and most of its time is spent at {line.heart}." if line.heart != line.where else "."
            remedy = "If training can do without it, run it less often or take it out of the loop."
            severity: Severity = "problem" if share >= VERY_COSTLY else "warning"
            yield line.seconds.value, Finding("costly-line", severity, message, remedy, where=line.where)


def debug_variables(experiment: Experiment) -> Iterator[Finding]:
    for setting in experiment.notes.get("debug-variables", "").split():
        message = f"{setting} is set. It is for debugging, and slows each step by an amount that was not measured."
        yield Finding("debug-variable", "warning", message, "Unset it.", where=place(experiment, setting.split("=")[0]))


def checkpoints(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    seconds, steps, waited_s = (
        experiment.facts.get(name, 0) for name in ("checkpoint_s", "checkpoint_steps", "unfinished_checkpoint_s")
    )
    remedy = "Save less often, to a faster disk, or in the background with torch.distributed.checkpoint.async_save."
    where = place(experiment, "checkpoint")
    if seconds:
        share = seconds / (seconds + steps * found.step_s)
        message = f"A checkpoint takes {duration(seconds)}, which is not counted in the step."
        message += f" With one every {steps:.0f} steps, that is {share:.0%} of the training time." if steps else ""
        yield Finding("checkpoint", "problem" if steps and share > 0.2 else "warning", message, remedy, where=where)
    elif waited_s > 3:
        message = f"A checkpoint had not ended after {duration(waited_s)}, when the budget ran out."
        yield Finding("checkpoint", "problem", f"{message} It is slow, or it hangs.", remedy, where=where)
