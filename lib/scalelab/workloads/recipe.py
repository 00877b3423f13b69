"""A workload: how each worker process builds its model and data. Importing this imports no torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scalelab.errors import BadInput


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], Any]
    data: Callable[[], Any]  # a map-style data set of (input, target), or None where the step needs no batch
    test: Callable[[], Any] | None = None  # the same, to check accuracy on
    loss: Any = None  # None for each of these three is the default: cross-entropy, SGD and torch's own collation
    optimizer: Any = None
    collate: Any = None
    skip: str = ""  # why this machine cannot build it
    has_dicts: bool = False  # its batches are dicts, as Hugging Face's are


def workload(
    model: Any,
    data: Any = "fashion-mnist",
    *,
    loss: Any = None,
    optimizer: Any = None,
    collate: Any = None,
    name: str = "",
    **sizes: int,
) -> Workload:
    """A model and its data. Both may be defined in a notebook cell, and are left untouched.

    model: a module, a function or class that builds one, or a built-in model's name, which `sizes` can resize.
    data: a data set of (input, target) or of dicts, a DataLoader, a pair of tensors, "fashion-mnist", "cifar10" or a
        folder of class folders. A model takes a dict as keywords, and its "labels" are the target.
    loss: called as loss(model(input), target), and a mean over the batch. The default is the model's own loss, or
        else cross-entropy.
    collate: turns a list of rows into a batch, as a DataLoader's collate_fn does.
    optimizer: a function from parameters to an optimizer. The default is SGD with momentum.
    """
    from scalelab.workloads import images, models, own, vision

    if isinstance(loss, type) or not all(each is None or callable(each) for each in (loss, optimizer)):
        raise BadInput("Give loss as in nn.MSELoss(), and optimizer as a function of weights, as in torch.optim.Adam.")
    skip = vision.lacking(model) if isinstance(model, str) and model in vision.MODELS else ""
    if not name:
        name = model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)
    if isinstance(data, str | os.PathLike):
        source = images.checked(os.fspath(data))
        has_dicts = False
        train = lambda: images.load_images(source).train  # noqa: E731
        test = lambda: images.load_images(source).test  # noqa: E731
    else:
        samples, loaders_own = own.samples(data)
        collate, has_dicts = own.as_pairs(samples, collate or loaders_own, model, sizes)
        train = lambda: samples  # noqa: E731
        test = None
    if isinstance(model, str):
        build = models.built_in(model, train, collate, sizes)
    else:
        build = own.builder(model, sizes, has_dicts)
    name = name.replace("<lambda>", "your model")
    return Workload(name, build, train, test, loss, optimizer, collate, skip, has_dicts)


def self_contained(name: str) -> Workload:
    """For a strategy that brings its own models and data, or has none."""
    from torch import nn

    return Workload(name, nn.Identity, lambda: None)
