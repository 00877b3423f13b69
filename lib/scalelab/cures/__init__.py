"""Each remedy and cure, once: when it applies, how a diagnosis tries it, and what `tune` edits."""

from scalelab.cures import all_reduce, compute, loading, no_sync, sampler, threads, transport, waste
from scalelab.cures.cure import CURES, Cure

# In the order in which a diagnosis gives them time.
REMEDIES = [*waste.REMEDIES, sampler.REMEDY, threads.REMEDY, no_sync.REMEDY, loading.REMEDY, *transport.REMEDIES]

__all__ = ["CURES", "REMEDIES", "Cure", "all_reduce", "compute"]
