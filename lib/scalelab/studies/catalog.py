"""The studies and the other kinds of result that there are, and where the parts of each are found."""

from importlib import import_module
from types import ModuleType

from scalelab.errors import BadInput

QUESTIONS = {
    "batch-lr": "Four GPUs take 4 s per batch and one takes 0.6 s. What now?",
    "threads-processes": "Eight GPUs in one process are slower than one. Why do processes fix it?",
    "raft-split": "The batch fits on one GPU, so why are two twice as fast?",
    "interconnect": (
        "Two containers with a GPU each are slower than one GPU. Why, when the bare machine is twice as fast?"
    ),
    "gpu-sharing": "Ten processes train ten models on one GPU in under 1.5× the time of one, without MPS. How?",
}
PROFILES = ("smoke", "quick", "full")


def check_name(study: str) -> str:
    if study not in QUESTIONS:
        raise BadInput(f"There is no study called {study!r}. The studies are {', '.join(QUESTIONS)}.")
    return study


def module_of(study: str, layer: str) -> ModuleType:
    """A study has one module in each of the layers `studies`, `analysis` and `report.figures`."""
    return import_module(f"scalelab.{layer}.{check_name(study).replace('-', '_')}")
