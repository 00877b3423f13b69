"""Each remedy and cure, once: when it applies, how a diagnosis tries it, and what `tune` edits."""

from scalelab.cures import (
    all_reduce,
    attention,
    checkpointing,
    compute,
    fsdp,
    graphs,
    loading,
    micro_batches,
    no_sync,
    padding,
    sampler,
    threads,
    transport,
    waste,
)
from scalelab.cures.cure import CURES, Cure

# In the order in which a diagnosis gives them time.
REMEDIES = [*waste.REMEDIES, sampler.REMEDY, threads.REMEDY, no_sync.REMEDY, loading.REMEDY, *transport.REMEDIES]
REMEDIES += [padding.TRIMMED, padding.GROUPED]

__all__ = [
    "CURES",
    "REMEDIES",
    "Cure",
    "all_reduce",
    "attention",
    "checkpointing",
    "compute",
    "fsdp",
    "graphs",
    "micro_batches",
]
