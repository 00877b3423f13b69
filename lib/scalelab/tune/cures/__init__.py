"""Each cure says when it applies, what it edits, and whether it rounds."""

from scalelab.tune.cures import compute, exchange, loading, waste
from scalelab.tune.cures.cure import CURES, Cure

__all__ = ["CURES", "Cure", "compute", "exchange", "loading", "waste"]
