"""Ways to run a step. A strategy is a function that takes a Job, and any options, and returns the step."""

from scalelab import _on_first_use

_HOMES = (
    dict.fromkeys(("single", "loop", "threads", "dataparallel", "ddp"), "parallel")
    | dict.fromkeys(("unsynced", "rebuilding_threads", "traced_threads", "graphed_loop"), "controls")
    | dict.fromkeys(("inference", "stages_in_turn", "stage_per_worker"), "stages")
    | dict.fromkeys(("many_models", "train_many_call"), "many.steps")
)
__all__ = list(_HOMES)
__getattr__ = _on_first_use(__name__, _HOMES)
