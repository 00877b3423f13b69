"""What a diagnosis says of memory: its parts, its growth, and why it ran out."""

import math
from collections.abc import Iterator

from scalelab.causes.breakdown import Breakdown
from scalelab.cures.remedy import set_to
from scalelab.results.findings import Finding, Severity
from scalelab.results.format import OutOfMemory, Usage
from scalelab.results.words import number, size

SOON_STEPS = 100_000
NOTICEABLE = 0.1  # of the capacity
LESS_STATE = (
    "Shard the model with FSDP over several GPUs, train fewer weights, as with LoRA, or keep them in bfloat16. "
    "DDP does not help: each GPU then holds the whole model."
)


def parts(usage: Usage) -> dict[str, int]:
    """They add up to the peak. Activations and gradients are seldom whole at the same moment, so the former yield."""
    held = {"weights": usage.weights_bytes, "gradients": usage.gradients_bytes, "optimizer": usage.optimizer_bytes}
    rest = max(0, usage.peak_bytes - sum(held.values()))
    activations = min(usage.activations_bytes, rest)
    return held | {"activations": activations, "other": rest - activations}


def as_dict(usage: Usage) -> dict[str, float | None] | None:
    if not usage.peak_bytes:
        return None
    is_split = usage.weights_bytes or usage.out_of_memory
    split = {f"{name}_bytes": amount if is_split else None for name, amount in parts(usage).items()}
    growth = {"growth_bytes_per_step": usage.growth_bytes if usage.holders else None}
    return {"peak_bytes": usage.peak_bytes, "capacity_bytes": usage.capacity_bytes} | split | growth


def _of(on_gpu: bool) -> str:
    return "GPU memory" if on_gpu else "host memory"


def in_words(usage: Usage) -> str:
    when = "When it ran out, it held" if usage.out_of_memory else "The peak is"
    names = {"optimizer": "optimizer state"}
    if usage.out_of_memory:
        names["other"] = "activations, libraries and data"
    elif not usage.on_gpu:
        names["other"] = "libraries and data"
    listed = [f"{names.get(name, name)} {size(amount)}" for name, amount in parts(usage).items() if amount]
    split = f": {', '.join(listed)}" * bool(usage.weights_bytes)
    return f"{when} {size(usage.peak_bytes)} of the {size(usage.capacity_bytes)} of {_of(usage.on_gpu)}{split}."


def findings(breakdown: Breakdown) -> Iterator[Finding]:
    usage = breakdown.usage
    if usage.out_of_memory:
        why, advice = _shortage(usage, usage.out_of_memory)
        yield Finding("out-of-memory", "problem", why, advice, where=breakdown.place("out-of-memory"))
    if usage.growth_bytes:
        on_gpu = usage.on_gpu and not usage.grows_on_host
        room_bytes = (
            usage.capacity_bytes - usage.peak_bytes if on_gpu == usage.on_gpu else breakdown.machine.memory_bytes
        )
        steps = room_bytes / usage.growth_bytes
        message = f"Each step keeps {size(usage.growth_bytes)} more of {_of(on_gpu)}."
        if not usage.out_of_memory:
            message += f" Unless the script lets go of that, memory is full within {number(max(1, steps), 2)} steps."
        advice = (
            "Keep only numbers, with .item(), or empty what holds the tensors. A tensor also keeps its graph alive."
        )
        severity: Severity = "problem" if steps < SOON_STEPS or usage.out_of_memory else "warning"
        yield Finding("memory-grows", severity, message, advice, where=breakdown.place("growth"))


def _shortage(usage: Usage, event: OutOfMemory) -> tuple[str, str]:
    """Why, and what would fit."""
    said = f"It asked for {size(event.wanted_bytes)} more in its batch number {event.passes + 1:,}."
    fitted = f"ran, with a peak of {size(event.fitting_peak_bytes)}"
    if usage.growth_bytes * event.passes > NOTICEABLE * usage.peak_bytes:
        return f"The script keeps more with every step. {said}", "Mend memory-grows: a smaller batch only puts it off."
    advice = ""
    if event.others_bytes > NOTICEABLE * usage.capacity_bytes + 2**30:
        said += f" Other processes, or libraries outside torch, held {size(event.others_bytes)} of the GPU."
        advice += "Look for other processes with nvidia-smi, and stop them. "
    if event.scattered_bytes > max(event.wanted_bytes, NOTICEABLE * usage.capacity_bytes):
        said += f" torch had {size(event.scattered_bytes)} to spare, in pieces that were too small."
        advice += "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which joins them. "
    if event.fitting_peak_bytes and event.fitting_rows == event.rows:
        advice += f"Started again, its first steps {fitted}. Look at what that line does later, as in an evaluation."
        return f"The usual step fits, and something later does not. {said}", advice
    if event.fitting_rows:
        times = math.ceil(event.rows / event.fitting_rows)
        change = set_to(usage, "batch", event.fitting_rows) or f"Give the DataLoader batch_size={event.fitting_rows}."
        advice += (
            f"A batch of {event.fitting_rows} {fitted}. {change} To keep the global batch, accumulate the gradients "
            f"of {times} times as many batches."
        )
        return f"A batch of {event.rows} is too large. {said}", advice
    state_bytes = usage.weights_bytes + usage.gradients_bytes + usage.optimizer_bytes
    if event.failing_rows == 1 or event.rows == 1:
        said = f"Not even a batch of one sample fits. {said}"
    elif not event.rows:
        said += " No DataLoader or flag was seen to set its batch, so no smaller one was tried."
    if state_bytes > usage.peak_bytes / 2 and state_bytes > event.wanted_bytes:
        return f"The model and its training state take most of the memory. {said}", advice + LESS_STATE
    advice += "Use fewer or shorter samples in a batch, activation checkpointing, or bfloat16 autocast."
    return f"Activations and other tensors take most of the memory. {said}", advice
