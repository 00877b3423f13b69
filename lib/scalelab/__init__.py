"""scalelab: find out by experiment why more GPUs, processes or threads made training slower.

The names in `__all__` are the public interface. Every other module may change between releases.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

__version__ = "0.1.0"


def _on_first_use(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A package's __getattr__, so that the command line and rendering start without torch."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"{package} has no {name!r}. It has {', '.join(homes)}.")
        module = import_module(f"{package}.{homes[name]}")
        return module if homes[name].rpartition(".")[2] == name else getattr(module, name)

    return find


_HOMES = {
    "BadInput": "errors",
    "RunFailed": "errors",
    "Setting": "timing.setting",
    "Study": "studies.study",
    "compare_results": "compare.results",
    "compare_strategies": "compare.strategies",
    "diagnose_script": "diagnose.diagnosis",
    "explain_files": "explain.explanation",
    "forecast_scaling": "forecast.forecast",
    "load_result": "results.format",
    "load_table": "results.table",
    "open_study": "studies.shipped",
    "probes": "studies.probes",
    "rehearse_script": "rehearse.rehearsal",
    "strategies": "strategies",
    "train_many": "strategies.many.train",
    "tune_script": "tune.tuning",
    "workload": "workloads.recipe",
    "workloads": "workloads",
}
_ANSWERS = {
    "diagnosis": "diagnose.diagnosis",
    "explanation": "explain.explanation",
    "forecast": "forecast.forecast",
    "difference": "compare.results",
    "tuning": "tune.tuning",
    "rehearsal": "rehearse.rehearsal",
}
__all__ = [*_HOMES, "load_answer"]
__getattr__ = _on_first_use(__name__, _HOMES)


def load_answer(path: str | os.PathLike[str]) -> Any:
    """Read a stored diagnosis, tuning, rehearsal, explanation, forecast or difference."""
    from scalelab.errors import BadInput
    from scalelab.results.format import read_stored, validate_stored

    stored = read_stored(path)
    kind = str(stored.get("study"))
    if kind not in _ANSWERS:
        raise BadInput(f"{path} holds a result of {kind!r}, and not one of a tool: {', '.join(_ANSWERS)}.")
    answer_class = getattr(import_module(f"scalelab.{_ANSWERS[kind]}"), kind.capitalize())
    result = validate_stored(stored, answer_class.STORED, path)
    try:
        answer = answer_class(result)
        answer.as_dict()
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise BadInput(f"{path} is an incomplete {kind} ({error!r}).") from None
    return answer


def __dir__() -> list[str]:
    return __all__
