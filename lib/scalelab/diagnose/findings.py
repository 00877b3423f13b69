"""All of a diagnosis's findings, the most pressing first, and those on the script that no remedy answers."""

import math
from collections.abc import Iterator
from dataclasses import replace

from scalelab.answers.answer import by_severity
from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.utilisation import COSTLY
from scalelab.cures import REMEDIES, sampler, waste
from scalelab.diagnose import cause_findings, limits, memory, utilisation
from scalelab.results.findings import Finding, Severity, Where

VERY_COSTLY = 0.2  # of a step


def findings(breakdown: Breakdown) -> list[Finding]:
    if breakdown.usage.out_of_memory:
        return list(memory.findings(breakdown))
    others = [remedy for remedy in REMEDIES if remedy not in (sampler.REMEDY, *waste.REMEDIES)]
    tried = [finding for remedy in others for finding in remedy.findings(breakdown)]
    tried.sort(key=lambda finding: (finding.step_s_after or math.inf, not finding.id.startswith("input")))
    faults = [*_apart(breakdown), *sampler.REMEDY.findings(breakdown), *_whole_stream(breakdown)]
    last = [*memory.findings(breakdown), *waste.variable_findings(breakdown), *limits.findings(breakdown)]
    if breakdown.busy:  # these are facts about the script, but what they cost is not known
        tried = [each if each.id == "input-bound" else replace(each, severity="info") for each in tried]
        return by_severity([*faults, limits.busy_machine(breakdown), *_checkpoints(breakdown), *tried, *last])
    verdict_s = max(breakdown.cause_s(breakdown.verdict), breakdown.loading_s)
    wasted = sorted([*_wasted(breakdown), *utilisation.findings(breakdown)], key=lambda each: -each[0])
    larger = [finding for seconds, finding in wasted if seconds > verdict_s]
    smaller = [finding for _, finding in wasted[len(larger) :]]
    causes = cause_findings.findings(breakdown)
    return by_severity([*faults, *larger, *_checkpoints(breakdown), *tried, *causes, *smaller, *last])


def _apart(breakdown: Breakdown) -> Iterator[Finding]:
    if breakdown.facts.trains_apart:
        has_ddp = bool(breakdown.place("ddp"))
        advice = "Wrap the model in DistributedDataParallel."
        if not breakdown.facts.backend:
            advice = "Call init_process_group(), and wrap the model in DistributedDataParallel."
        elif has_ddp:
            advice = "Call the DDP wrapper itself, not the model inside it, and end each step outside no_sync()."
        advice += " If you average the weights only now and then, on purpose, there is nothing to mend."
        message = "The ranks' weights change differently, and no gradients pass between them."
        where = breakdown.place("forward" * has_ddp, "optimizer", "backward")
        yield Finding("no-gradient-exchange", "problem", message, advice, where=where)


def _whole_stream(breakdown: Breakdown) -> Iterator[Finding]:
    if breakdown.stream_steps and breakdown.epoch_stays:
        own, baseline = breakdown.stream_steps
        message = (
            f"An epoch has {own:.0f} steps on {breakdown.top.workers} workers, and {baseline:.0f} on the baseline."
        )
        advice = "Let the data set yield only its rank's part, such as every n-th sample or file for n ranks."
        severity: Severity = "problem"
        if breakdown.facts.streams_differ:
            severity = "info"
            message += " The ranks' samples look different, so that is fine if each draws its own."
            advice = f"If they do not: {advice}"
        yield Finding("epoch-not-split", severity, message, advice, where=breakdown.place("dataset"))


def _wasted(breakdown: Breakdown) -> Iterator[tuple[float, Finding]]:
    """What a step spends beside training, with its seconds: first what an experiment has left out, then other lines."""
    settled: list[Where | None] = []
    for remedy in waste.REMEDIES:
        for finding in remedy.findings(breakdown):
            settled.append(finding.where)
            yield remedy.saved_s(breakdown), finding
    late = breakdown.source.straggling(0) if breakdown.verdict == "imbalance" else None
    for line in breakdown.source.beside_training():
        share = line.seconds.value / breakdown.step_s
        if share >= COSTLY and line.heart not in settled and not (late and late.where == line.where):
            who = line.who_and_when(breakdown.facts.ranks)
            heart = f", and most of its time is spent at {line.heart}" * (line.heart != line.where)
            message = (
                f"{share:.0%} of each step goes to {line.where}{who and f' ({who})'}. That line is no part of data "
                f"loading, the forward or backward pass or the optimizer{heart}."
            )
            advice = "If training can do without it, run it less often or take it out of the loop."
            severity: Severity = "problem" if share >= VERY_COSTLY else "warning"
            yield line.seconds.value, Finding("costly-line", severity, message, advice, where=line.where)


def _checkpoints(breakdown: Breakdown) -> Iterator[Finding]:
    facts = breakdown.facts
    advice = "Save less often, to a faster disk, or in the background with torch.distributed.checkpoint.async_save."
    severity: Severity = "problem"
    if facts.checkpoint_s:
        share = facts.checkpoint_s / (facts.checkpoint_s + facts.checkpoint_steps * breakdown.step_s)
        message = f"A checkpoint takes {duration(facts.checkpoint_s)}, which is not counted in the step."
        if facts.checkpoint_steps:
            message += f" With one every {facts.checkpoint_steps:.0f} steps, that is {share:.0%} of the training time."
        severity = "problem" if VERY_COSTLY < share < 1 else "warning"
    elif facts.unfinished_checkpoint_s > 3:
        waited = duration(facts.unfinished_checkpoint_s)
        message = f"A checkpoint had not ended after {waited}, when the budget ran out. It is slow, or it hangs."
    else:
        return
    yield Finding("checkpoint", severity, message, advice, where=breakdown.place("checkpoint"))
