"""Reads CUDA's out-of-memory message, in its wordings since torch 1.0, and says where the memory is."""

import re

from scalelab.explain.record import Evidence, Findings, Parts, quoted
from scalelab.results.words import size

START = r"(?:CUDA|HIP)(?: error:)?\s+out\s+of\s+memory"
AMOUNT = r"(\d+(?:\.\d+)?) (bytes|[KMGT]iB)"
PHRASES = {
    "wanted": "Tried to allocate {}",
    "capacity": "total capaci?ty of {}|{} total capacity",
    "free": "{} (?:is )?free",
    "allocated": "{} (?:is allocated by|already allocated)",
    "unused": "{} (?:is reserved by PyTorch but|cached)",
    "reserved": "{} reserved in total",
    "process": "this process has {}",
    "allowed": "{} allowed",
}
MUCH = 0.1  # of the GPU
CONTEXT_BYTES = 1.5 * 2**30  # what CUDA and NCCL may take beside torch's allocator
NO_POOL = "DDP does not pool memory: each GPU holds the whole model, its gradients and the optimizer's state."
# By cause: the message, and the remedy.
CAUSES = {
    "full": (
        "The GPU is full, and not fragmented: tensors take {allocated} of its {capacity}, and {wanted} more were "
        f"wanted. Only {{unused}} lie unused in torch's cache. {NO_POOL}",
        "Lower the per-GPU batch, or use bfloat16 or activation checkpointing. FSDP shards the model over the GPUs. "
        "“scalelab diagnose” finds what holds the memory, and a batch that fits.",
    ),
    "one tensor": (
        "One tensor of {wanted} was wanted, which is more than the GPU's {capacity}. " + NO_POOL,
        "Look at the shapes on the traceback's last line: a broadcast or a long sequence can make such a tensor.",
    ),
    "fragmented": (
        "The GPU's memory is fragmented: torch holds {unused} that no tensor uses, but no piece fits the {wanted} that "
        f"were wanted. {NO_POOL}",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Batches of fewer different shapes help too.",
    ),
    "another process": (
        "Another process holds the memory: about {others} of the GPU's {capacity} are not this process's tensors or "
        f"cache, and its tensors take {{allocated}}. {NO_POOL}",
        "nvidia-smi names the process. If it is another rank, call torch.cuda.set_device() first, and give "
        "torch.load() a map_location. TensorFlow or JAX in the same process can look the same.",
    ),
    "limited": (
        "The process may use only {allowed} of the GPU's {capacity}, and its tensors take {allocated}.",
        "Raise or remove set_per_process_memory_fraction().",
    ),
    None: (
        "The GPU ran out of memory, but the message does not show why: it has no figures, or more was free than was "
        f"wanted. {NO_POOL}",
        "Look at nvidia-smi for another process, or run “scalelab diagnose” on the script.",
    ),
}


def _amounts(message: str) -> dict[str, float]:
    amounts = {}
    for name, phrase in PHRASES.items():
        said = re.search(phrase.replace("{}", AMOUNT), message)
        if said:
            value, unit = filter(None, said.groups())
            amounts[name] = float(value) * 1024 ** "bKMGT".index(unit[0])
    if amounts.keys() >= {"wanted", "capacity", "free", "allocated"}:
        amounts.setdefault("unused", amounts.get("reserved", amounts["allocated"]) - amounts["allocated"])
        own = amounts.get("process", amounts["allocated"] + amounts["unused"] + CONTEXT_BYTES)
        amounts["others"] = max(0, amounts["capacity"] - amounts["free"] - own)
    return amounts


def _cause(amounts: dict[str, float]) -> str | None:
    """Other processes and fragments are the cause only if they are large, and the tensor would fit without them."""
    if "others" not in amounts:
        return None
    if amounts["wanted"] > amounts["capacity"]:
        return "one tensor"
    lacking = amounts["wanted"] - amounts["free"]
    if lacking < 0:
        return "limited" if "allowed" in amounts else None
    waste, cause = max((amounts["others"], "another process"), (amounts["unused"], "fragmented"))
    return cause if waste > max(MUCH * amounts["capacity"], lacking) else "full"


class OutOfMemory:
    """The first message counts: later ones are the other ranks', or follow from it."""

    def __init__(self) -> None:
        self.parts: Parts = []

    def feed(self, first: int, text: str) -> None:
        start = (
            not self.parts and "memory" in text and (re.search(rf"{START}\.\s+Tried", text) or re.search(START, text))
        )
        if start:
            message = " ".join(re.split(START, text[start.start() : start.start() + 3000])[1].split())
            amounts = _amounts(message)
            facts = {"cause": _cause(amounts)} | {f"{name}_bytes": int(each) for name, each in amounts.items()}
            line = quoted(first + text.count("\n", 0, start.start()), text[start.start() :].partition("\n")[0])
            self.parts.append(Evidence(kind="out-of-memory", facts=facts, quotes={"message": line}))

    def result(self) -> Parts:
        return self.parts


def findings(evidence: Evidence) -> Findings:
    message, remedy = CAUSES[evidence.facts["cause"]]
    sizes = {name.removesuffix("_bytes"): size(each) for name, each in evidence.facts.items() if name != "cause"}
    yield evidence.finding("out-of-memory", "problem", message.format(**sizes), remedy, "message")
