"""torchvision is optional: each release pins one torch, so installing it can replace the user's."""

from functools import cache
from importlib import import_module

import torch

from scalelab.errors import Lacking

MODELS = ("resnet18", "mobilenet")


@cache
def _trouble() -> str:
    try:
        import_module("torchvision")
    except Exception as error:  # one that was built for another torch raises RuntimeError, among others
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torchvision"
        return "is not installed" if absent else "does not load beside this torch"
    return ""


def lacking(user: str) -> str:
    """Why `user` cannot have torchvision, or nothing."""
    cure = f"pip install torchvision torch=={torch.__version__.partition('+')[0]}"
    return _trouble() and f"{user} needs torchvision, which {_trouble()}. Run “{cure}”, with the index of your torch."


def require(user: str) -> None:
    if reason := lacking(user):
        raise Lacking(reason)
