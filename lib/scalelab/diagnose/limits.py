"""Findings on the diagnosis itself: what it could not measure, and the circumstances that it ran under."""

import math
from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.chain import STAGES, lacks_chain
from scalelab.diagnose.cause_findings import USE_DDP
from scalelab.results.findings import Finding, Severity
from scalelab.results.words import plural

# The finding that a note raises by being there: its id, severity, message with {} for the note, and remedy.
NOTED: dict[str, tuple[str, Severity, str, str]] = {
    "no-lines": ("lines-not-timed", "info", "Its lines were not timed, because {}.", ""),
    "skipped-commands": (
        "skipped-commands",
        "info",
        "Some of the script's shell commands were skipped, because {}.",
        "Their time is not in the step. If one prepares the data, run it beforehand.",
    ),
    "blocked-write": (
        "blocked-write",
        "warning",
        "A write to {} was blocked, and the script went on without it.",
        "Its time is not in the step. If the script needs it, give that folder as --writable.",
    ),
    "blocked-connection": (
        "blocked-connection",
        "warning",
        "The script could not reach {}, and went on without it.",
        "That time is not in the step. If the script reads its data there, give the host as --allow-host.",
    ),
    "rehearsed-links": (
        "rehearsed",
        "info",
        "One rank stood for all, and the exchange was rehearsed over {}.",
        "scalelab rehearse takes other links and counts.",
    ),
    "as-torchrun": (
        "started-as-torchrun",
        "info",
        "The command has no launcher, so its workers were started as torchrun would.",
        "",
    ),
}


def findings(breakdown: Breakdown) -> Iterator[Finding]:
    yield from _doubts(breakdown)
    yield from _limits(breakdown)
    for topic, (name, severity, message, advice) in NOTED.items():
        if topic in breakdown.experiment.notes:
            yield Finding(name, severity, message.format(breakdown.experiment.notes[topic]), advice)
    yield from _circumstances(breakdown)


def busy_machine(breakdown: Breakdown) -> Finding:
    named = breakdown.facts.busy_programs and f" ({breakdown.facts.busy_programs})"
    message = (
        f"Other programs{named} used {breakdown.busy}. That slows many workers more than one, whatever the script does."
    )
    return Finding("busy-machine", "problem", message, "Stop the other programs and diagnose again.")


def _doubts(breakdown: Breakdown) -> Iterator[Finding]:
    if breakdown.facts.repeated_rounds and not breakdown.busy:
        message = f"Other programs disturbed {plural(breakdown.facts.repeated_rounds, 'round')}."
        yield Finding("rounds-repeated", "info", f"{message} Only the undisturbed ones count.", "")
    if breakdown.doubt == "baseline" and breakdown.efficiency:
        share = 1 - breakdown.flattery
        message = (
            f"One rank on its own needed only {share:.0%} of the baseline's time for the same work. Against that "
            f"rank, scaling is {share * breakdown.efficiency.value:.0%} of linear."
        )
        yield Finding(
            "parts-disagree", "warning", message, "Diagnose again: the baseline may have been slow by chance."
        )
    if breakdown.doubt == "slow-rank":
        extra = breakdown.duration(breakdown.cause_s("fixed-cost"))
        message = f"One rank on its own needed {extra} more than the baseline for a batch of the same size."
        advice = (
            "Look for work that grows with the world size, such as a loss over gathered features. If there is none, "
            "diagnose again: a process can be slow by chance."
        )
        yield Finding("parts-disagree", "warning", message, advice)
    if breakdown.halves and not breakdown.busy:
        message = "Scaling was {:.0%} of linear in the earlier rounds, and {:.0%} in the later ones.".format(
            *breakdown.halves
        )
        advice = "The machine or the script changes speed as it runs. Diagnose again with a larger budget."
        yield Finding("drift", "warning" if breakdown.doubt == "drift" else "info", message, advice)
    if f"stream_steps_{breakdown.top.workers}" in breakdown.experiment.facts and not breakdown.stream_steps:
        message = "We could not count an epoch of the stream, so we do not know whether the ranks split it."
        advice = "Check that an epoch has fewer steps on more ranks."
        yield Finding("stream-not-counted", "info", message, advice, where=breakdown.place("dataset"))


def unmeasured(breakdown: Breakdown) -> dict[str, str]:
    """Causes that apply to this kind of script and have no figure, with the reason."""
    facts = breakdown.facts
    reasons = {}
    if facts.no_loader and "input" not in breakdown.causes:
        reasons["input"] = f"{facts.no_loader}, so loading counts as computing"
    if lacks_chain(breakdown.experiment) and breakdown.top.workers > 1:
        why = facts.sharding and f"under {facts.sharding} no rank can take a step without the others"
        reasons |= dict.fromkeys(("communication", "imbalance", "contention"), why or "the ranks exchange no gradients")
    if facts.rehearsed_links:
        reasons |= dict.fromkeys(("imbalance", "contention"), "one rehearsed rank cannot show the others")
    reasons |= {STAGES[p.name]: p.note for p in breakdown.experiment.points if p.name in STAGES and p.status != "ok"}
    if breakdown.baseline and "fixed-cost" not in breakdown.causes:
        before = (why for name, why in reasons.items() if name != "input")
        reasons["fixed-cost"] = next(before, "the baseline has the same per-GPU batch")
    return reasons


def _limits(breakdown: Breakdown) -> Iterator[Finding]:
    facts = breakdown.facts
    if facts.needed_s and "ended" not in facts.unfinished:
        advice = f"Diagnose again with a budget of {10 * math.ceil((facts.needed_s + 8) / 10)} seconds."
        yield Finding("budget-too-small", "warning", "The budget did not cover every experiment.", advice)
    reasons = unmeasured(breakdown)
    grouped = {why: ", ".join(name for name in reasons if reasons[name] == why) for why in reasons.values()}
    if grouped:
        message = " ".join(f"We could not measure {names}, because {why}." for why, names in grouped.items())
        yield Finding("not-measured", "info", message, "")
    if not facts.batch_known and breakdown.top.workers > 1:
        message = "Neither a DataLoader nor the model's input shows how many samples a step has."
        yield Finding("batch-unknown", "warning", message, "Feed the script from a DataLoader.")
    failed = "".join(
        f" With {topic}: {text}" for topic, text in breakdown.experiment.notes.items() if topic[0].isdigit()
    )
    baseline = breakdown.baseline and breakdown.baseline.strategy
    if baseline == "alone":
        message = f"The worker count could not be varied, so the baseline is one rank running alone.{failed}"
        advice = "To see what a smaller per-GPU batch costs, let the script take its worker count from torchrun."
        yield Finding("baseline-alone", "info", message, advice)
    elif failed or facts.workers:
        yield Finding("counts-left-out", "info", (facts.workers + failed).strip(), "")
    if facts.apart and baseline == "script":
        message = f"The worker counts ran one after the other, because {facts.apart}."
        yield Finding("not-interleaved", "info", f"{message} The machine's speed may have changed meanwhile.", "")
    if facts.restarts:
        message = f"The script had to be started {plural(facts.restarts, 'more time')} to get enough steps."
        yield Finding("restarted", "info", message, "With more epochs, a diagnosis is quicker.")


def _circumstances(breakdown: Breakdown) -> Iterator[Finding]:
    facts = breakdown.facts
    if facts.repetition == "synthetic":
        message = "Every rank trains on the same fixed batch at every step, as a benchmark does."
        yield Finding("fixed-batch", "info", message, "Diagnose it on its real data to see what data loading costs.")
    if facts.replicas_per_card > 1:
        message = f"{facts.replicas_per_card} workers share one GPU, so they add no compute."
        if facts.forced_sockets and facts.backend != "gloo":
            message += " NCCL allows that only over sockets, which separate GPUs would not use."
        yield Finding("shared-gpu", "warning", message, "Separate GPUs will scale differently: diagnose there.")
    if breakdown.top.worker_kind == "shared-cores":
        message = "There are more workers than cores, so they add no compute."
        yield Finding("shared-cores", "warning", message, "Use at most one worker for each core.")
    if facts.model_cards > 1:
        message = (
            f"The model's layers lie on {facts.model_cards} GPUs. Unless the script pipelines them, they work in turn."
        )
        advice = "For speed, use DistributedDataParallel if the model fits on one GPU, and FSDP if it does not."
        yield Finding("model-spread", "warning", message, advice)
    if facts.data_parallel and breakdown.top.workers == 1:
        message = "The model is wrapped in nn.DataParallel, which does nothing without two or more GPUs."
        yield Finding("dataparallel-unused", "info", message, USE_DDP, where=breakdown.place("dataparallel"))
    if facts.evaluation_s > max(breakdown.step_s, 0.01):
        message = f"An evaluation takes {duration(facts.evaluation_s)}, which is not counted in the step."
        if facts.epoch_steps:
            message += f" An epoch's steps take {duration(facts.epoch_steps * breakdown.step_s)}."
        yield Finding(
            "evaluation", "info", message, "If that matters, evaluate less often, or split it among the ranks."
        )
