"""Findings on the diagnosis itself: what it could not measure, and the circumstances that it ran under."""

import math
from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.causes.breakdown import STAGES, Breakdown, flattery_s, halves, lacks_chain, stream_steps
from scalelab.causes.lines import place
from scalelab.results.findings import Finding
from scalelab.results.format import Experiment
from scalelab.results.words import plural

USE_DDP = (
    "Use DistributedDataParallel, with one process for each GPU. The Hugging Face Trainer does so when torchrun or "
    "accelerate launch starts it."
)


def findings(found: Breakdown, experiment: Experiment) -> list[Finding]:
    return [*_doubts(found, experiment), *_limits(found, experiment), *_circumstances(found, experiment)]


def _doubts(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    facts, notes = experiment.facts, experiment.notes
    if found.busy:
        named = f" ({notes['busy-programs']})" if "busy-programs" in notes else ""
        message = (
            f"Other programs{named} used {found.busy}. That slows many workers more than one, whatever the script does."
        )
        yield Finding("busy-machine", "problem", message, "Stop the other programs and diagnose again.")
    elif repeated := int(facts.get("repeated_rounds", 0)):
        message = f"Other programs disturbed {plural(repeated, 'round')}. Only the undisturbed ones count."
        yield Finding("rounds-repeated", "info", message, "")
    if found.doubt == "baseline" and found.efficiency and found.ideal_s:
        share = 1 - flattery_s(found, experiment) / found.ideal_s
        message = (
            f"One rank on its own needed only {share:.0%} of the baseline's time for the same work. Against that "
            f"rank, scaling is {share * found.efficiency.value:.0%} of linear."
        )
        yield Finding(
            "parts-disagree", "warning", message, "Diagnose again: the baseline may have been slow by chance."
        )
    if found.doubt == "slow-rank":
        extra = duration(found.causes[0].seconds.value, found.step_s)
        message = f"One rank on its own needed {extra} more than the baseline for a batch of the same size."
        remedy = (
            "Look for work that grows with the world size, such as a loss over gathered features. If there is none, "
            "diagnose again: a process can be slow by chance."
        )
        yield Finding("parts-disagree", "warning", message, remedy)
    if found.baseline and not found.busy and (both := halves(found)):
        message = f"Scaling was {both[0]:.0%} of linear in the earlier rounds, and {both[1]:.0%} in the later ones."
        remedy = "The machine or the script changes speed as it runs. Diagnose again with a larger budget."
        yield Finding("drift", "warning" if found.doubt == "drift" else "info", message, remedy)
    if f"stream_steps_{found.top.workers}" in facts and not stream_steps(found, experiment):
        message = "We could not count an epoch of the stream, so we do not know whether the ranks split it."
        remedy = "Check that an epoch has fewer steps on more ranks."
        yield Finding("stream-not-counted", "info", message, remedy, where=place(experiment, "dataset"))
    if "no-lines" in notes:
        yield Finding("lines-not-timed", "info", f"Its lines were not timed, because {notes['no-lines']}.", "")


def unmeasured(found: Breakdown, experiment: Experiment) -> dict[str, str]:
    """Causes that apply to this kind of script and have no figure, with the reason."""
    notes, reasons = experiment.notes, {}
    if "no-loader" in notes and not any(cause.id == "input" for cause in found.causes):
        reasons["input"] = f"{notes['no-loader']}, so loading counts as computing"
    if lacks_chain(experiment) and found.top.workers > 1:
        why = f"under {notes.get('sharding')} no rank can take a step without the others"
        why = why if "sharding" in notes else "the ranks exchange no gradients"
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
    if "skipped-commands" in notes:  # in result files of earlier releases
        message = f"Some of the script's shell commands were skipped, because {notes['skipped-commands']}."
        remedy = "Their time is not in the step. If one prepares the data, run it beforehand."
        yield Finding("skipped-commands", "info", message, remedy)
    if "blocked-write" in notes:
        message = f"A write to {notes['blocked-write']} was blocked, and the script went on without it."
        remedy = "Its time is not in the step. If the script needs it, give that folder as --writable."
        yield Finding("blocked-write", "warning", message, remedy)
    if "blocked-connection" in notes:
        message = f"The script could not reach {notes['blocked-connection']}, and went on without it."
        remedy = "That time is not in the step. If the script reads its data there, give the host as --allow-host."
        yield Finding("blocked-connection", "warning", message, remedy)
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
        yield Finding("dataparallel-unused", "info", message, USE_DDP, where=place(experiment, "dataparallel"))
    if facts["evaluation_s"] > max(found.step_s, 0.01):
        message = f"An evaluation takes {duration(facts['evaluation_s'])}, which is not counted in the step."
        if epoch_s := facts["epoch_steps"] * found.step_s:
            message += f" An epoch's steps take {duration(epoch_s)}."
        remedy = "If that matters, evaluate less often, or split it among the ranks."
        yield Finding("evaluation", "info", message, remedy)
