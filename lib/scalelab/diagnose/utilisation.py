"""What a diagnosis says of the device's work: FLOPs, tokens, and a GPU that waits for Python."""

from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.utilisation import launching_s, utilisation
from scalelab.cures.remedy import TUNE_TRIES
from scalelab.results.findings import Finding, Severity, Where
from scalelab.results.words import number, times

BOUND = 0.3  # of a step
MOST_SYNCS = 4
RECOMPUTING = 0.1  # of the FLOPs
NOTICEABLE = 0.1  # of a step


def _flops(amount: float) -> str:
    scale, unit = (1e12, "T") if amount >= 1e12 else (1e9, "G") if amount >= 1e9 else (1e6, "M")
    return f"{number(amount / scale)} {unit}FLOP"


def in_words(breakdown: Breakdown) -> list[str]:
    usage = breakdown.usage
    flops, mfu, gpu_busy, tokens_per_s, padding_share = utilisation(breakdown)
    said = []
    if gpu_busy:
        said.append(f"The GPU works for {gpu_busy:.0%} of a step.")
    if flops:
        whose = "A step" if breakdown.top.workers == 1 else "A worker's step"
        said.append(f"{whose} has {_flops(flops)}, which is {_flops(flops / breakdown.step_s)}/s.")
    if mfu:
        precision = max(usage.flops, key=usage.flops.__getitem__)
        said.append(f"That is {number(100 * mfu, 2)}% of this GPU's peak in {precision} (MFU).")
    if tokens_per_s:
        apart = f", without the {padding_share:.0%} that is padding" if padding_share and padding_share >= 0.005 else ""
        said.append(f"It trains on {number(tokens_per_s)} tokens a second{apart}.")
    return said


def _launch_less(breakdown: Breakdown) -> str:
    knobs = breakdown.usage.knobs
    if breakdown.facts.passes_per_step > 1 and "accumulation" in knobs:
        batch = knobs.get("batch", "the batch size")
        return f"Use fewer, larger micro-batches: raise {batch}, and lower {knobs['accumulation']} as many times."
    graphs = "" if breakdown.facts.uneven else "replay the passes as CUDA graphs, "
    return f"Launch less: {graphs}use a fused optimizer, or give each pass a larger batch."


def findings(breakdown: Breakdown) -> Iterator[tuple[float, Finding]]:
    """Each with the seconds of a step that it is about."""
    usage = breakdown.usage
    step_s = breakdown.step_s
    idle_s = launching_s(breakdown)
    if idle_s > BOUND * step_s:
        message = (
            f"For {idle_s / step_s:.0%} of each step, the GPU waits for Python to launch its {usage.kernels:,.0f} "
            f"kernels. Without that wait a step would take {duration(step_s - idle_s)}, so curing it gains at most "
            f"{times(step_s / (step_s - idle_s))}."
        )
        places = list(dict.fromkeys(Where(*each.place) for each in usage.syncs if each.place))[:MOST_SYNCS]
        if places:
            message += f" Python also waits for the GPU, and so cannot run ahead, at {', '.join(map(str, places))}."
        advice = _launch_less(breakdown) + " Read values back from the GPU less often." * bool(places) + TUNE_TRIES
        severity: Severity = "problem" if breakdown.top.workers == 1 else "warning"
        yield idle_s, Finding("launch-bound", severity, message, advice, where=breakdown.place("forward", "backward"))
    if breakdown.new_shapes_s > NOTICEABLE * step_s:
        message = (
            f"Batches that have been seen before take {breakdown.new_shapes_s / step_s:.0%} less of a step, beyond "
            "their loading. Kernels may be chosen or compiled anew for each shape, which ends once all have come up."
        )
        advice = "Allow fewer shapes, as with the collator's pad_to_multiple_of=64."
        yield 0, Finding("new-shapes", "warning", message, advice, where=breakdown.place("loader"))
    share = usage.recomputed_flops / (sum(usage.flops.values()) or float("inf"))
    if share > RECOMPUTING and usage.peak_bytes < usage.capacity_bytes / 2:
        message = (
            f"Activation checkpointing adds {share:.0%} to the FLOPs, while "
            f"{1 - usage.peak_bytes / usage.capacity_bytes:.0%} of the memory stays free."
        )
        setting = "Give the Trainer gradient_checkpointing=False" if breakdown.facts.trainer else "Switch it off"
        advice = f"{setting}, if your longest batch then fits.{TUNE_TRIES}"
        yield 0, Finding("checkpointing", "warning", message, advice, where=breakdown.place("checkpointing"))
