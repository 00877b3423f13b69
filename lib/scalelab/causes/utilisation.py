"""How well a diagnosed script uses its device, from what was counted and the step that was timed."""

import math
from statistics import fmean
from typing import NamedTuple

from scalelab.causes.breakdown import Breakdown
from scalelab.causes.chain import mean_step
from scalelab.causes.peaks import peak_flops

COSTLY = 0.1  # of a step, from which a line beside the training is a finding of its own


class Utilisation(NamedTuple):
    """Of one worker, except for the tokens. None where it does not apply, or is not known."""

    flops_per_step: float | None
    mfu: float | None
    gpu_busy: float | None
    tokens_per_s: float | None
    padding_share: float | None


def utilisation(breakdown: Breakdown) -> Utilisation:
    usage = breakdown.usage
    step_s = breakdown.step_s
    if not step_s:
        return Utilisation(None, None, None, None, usage.padding_share)
    facts = breakdown.facts
    has_own_gpu = usage.on_gpu and facts.replicas_per_card == 1 and facts.model_cards < 2 and not breakdown.busy
    gpu = next((each.name for each in breakdown.machine.gpus), "")
    # One precision without a known peak makes this NaN, and so gives no MFU.
    ideal_s = sum(flops / (peak_flops(gpu, precision) or math.nan) for precision, flops in usage.flops.items())
    busy_s = usage.kernels_s * (_unloaded_s(breakdown) / usage.kernels_step_s if usage.kernels_step_s else 1)
    return Utilisation(
        flops_per_step=sum(usage.flops.values()) or None,
        mfu=ideal_s / step_s if ideal_s > 0 and has_own_gpu else None,
        gpu_busy=min(1, busy_s / step_s) if busy_s and has_own_gpu else None,
        tokens_per_s=usage.tokens / step_s or None,
        padding_share=usage.padding_share,
    )


def _unloaded_s(breakdown: Breakdown) -> float:
    replayed = breakdown.measured("replayed")
    if replayed and breakdown.facts.uneven:
        return min(breakdown.step_s, mean_step(replayed).value)
    return breakdown.step_s - breakdown.loading_s


def launching_s(breakdown: Breakdown) -> float:
    """Of a step, what the GPU waits for Python's launches: its idle time, less all that has another cause."""
    busy = utilisation(breakdown).gpu_busy
    chain = breakdown.chain
    if not busy or (breakdown.top.workers > 1 and not (chain.is_whole and chain.remaining)):
        return 0
    own_s = fmean(chain.remaining.values()) if breakdown.top.workers > 1 else _unloaded_s(breakdown)
    own_s = min(own_s, breakdown.step_s)  # by noise, a step with a cause taken away can seem the longer
    beside = [line.seconds.value for line in breakdown.source.beside_training()]
    return max(0, own_s - busy * breakdown.step_s - sum(each for each in beside if each >= COSTLY * breakdown.step_s))
