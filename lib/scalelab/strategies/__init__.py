"""Ways to run a step. A strategy is a function that takes a Job, and any options, and returns the step."""

from scalelab import _on_first_use

_HOMES = dict.fromkeys(("single", "loop", "threads", "dataparallel", "ddp", "fsdp"), "parallel")
_HOMES |= {"many_models": "many.strategy", "all_reduce": "collectives"}
__all__ = list(_HOMES)
__getattr__ = _on_first_use(__name__, _HOMES)
