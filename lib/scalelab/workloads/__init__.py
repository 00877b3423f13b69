"""Models and data sets: what is trained. `scalelab.workload` makes most workloads, and these names the rest."""

from scalelab import _on_first_use

_HOMES = {"Video": "video.pipeline", "self_contained": "recipe"}
__all__ = list(_HOMES)
__getattr__ = _on_first_use(__name__, _HOMES)
