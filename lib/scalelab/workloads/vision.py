"""torchvision is optional: each release pins one torch, so installing it can replace the user's."""

from functools import cache
from importlib import import_module

import torch

from scalelab.errors import Lacking

MODELS = ("resnet18", "mobilenet")


@cache
def lacking(user: str) -> str:
    """Why `user` cannot have torchvision, or nothing."""
    try:
        import_module("torchvision")
    except Exception as error:  # one that was built for another torch raises RuntimeError, among others
        trouble = "is not installed" if getattr(error, "name", "") == "torchvision" else "does not fit this torch"
        cure = f"pip install torchvision torch=={torch.__version__.partition('+')[0]}"
        return f"{user} needs torchvision, which {trouble}. Run “{cure}”, with the index of your torch."
    return ""


def require(user: str) -> None:
    reason = lacking(user)
    if reason:
        raise Lacking(reason)
