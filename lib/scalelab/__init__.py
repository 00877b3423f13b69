"""scalelab: find out by experiment why more GPUs, processes or threads made training slower.

The names in `__all__` are the public interface. Every module below may change between releases.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line and rendering start without torch.
_HOMES = {
    "BadInput": "errors",
    "RunFailed": "errors",
    "compare_results": "difference",
    "compare_strategies": "comparison",
    "diagnose_script": "diagnosis",
    "explain_files": "explanation",
    "forecast_scaling": "forecast",
    "load_answer": "answers",
    "load_result": "results",
    "load_table": "analysis.table",
    "open_study": "notebook",
    "train_many": "many",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scalelab' has no attribute {name!r}")
    return getattr(import_module(f"scalelab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
