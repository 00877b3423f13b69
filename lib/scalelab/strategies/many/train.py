"""Trains many copies of the reader's model on one device, in the fastest way that the model allows."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from scalelab.errors import BadInput
from scalelab.results import arguments as types
from scalelab.results.run import progress
from scalelab.strategies.job import trainable
from scalelab.strategies.many import checks, methods
from scalelab.workloads.batches import as_tensors, map_tensors
from scalelab.workloads.recipe import Workload, workload

Method = Literal["vmap in a graph", "graphs on streams", "vmap", "in turn"]
AtLeastZero = Annotated[float, types.Number, Field(ge=0)]


@dataclass(frozen=True, repr=False)
class Trained:
    """Made by `train_many`."""

    models: list[nn.Module]  # ordinary modules, on the device and in training mode
    losses: Tensor  # (models, steps), on the CPU
    method: str  # the one that ran
    note: str  # why a faster one did not, if that is so

    def __repr__(self) -> str:
        last = ", ".join(f"{loss:.3g}" for loss in self.losses[:, -1].tolist())
        return f"<{len(self.models)} models trained by “{self.method}”, last losses {last}> {self.note}".strip()


class _Arguments(BaseModel, allow_inf_nan=False):
    steps: types.Count
    lr: Annotated[list[AtLeastZero], Field(min_length=1)]
    seeds: Annotated[list[Annotated[int, types.Number, Field(ge=0, lt=2**63)]], Field(min_length=1)] | None
    batch: types.Count
    optimizer: Literal["sgd", "adam"]
    momentum: AtLeastZero
    weight_decay: AtLeastZero
    method: Method | None


def train_many(
    model: Callable[[], nn.Module] | nn.Module,
    data: Any,
    *,
    steps: int,
    lr: float | Sequence[float],
    seeds: Sequence[int] | None = None,
    batch: int = 64,
    optimizer: Literal["sgd", "adam"] = "sgd",
    momentum: float = 0,
    weight_decay: float = 0,
    loss: Callable[[Any, Any], Tensor] = nn.functional.cross_entropy,
    device: str | torch.device = "auto",
    method: Method | None = None,
) -> Trained:
    """Train one copy of `model` for each learning rate and seed, as separate training loops would.

    model: a function that builds a module, called once under each seed. Copies of a module keep its weights instead.
    data: a pair of tensors, a data set or DataLoader of (input, target), or a name or folder of images. It is read once
        and kept on the device.
    lr, seeds: one for each copy, or one for all. A seed also sets the order of the copy's batches. Default 0, 1, 2…
    method: where to start in the list of methods, instead of at the fastest.
    """
    given = types.validated(_Arguments, locals() | {"lr": np.atleast_1d(lr).tolist()}, "train_many")
    seeds = given.seeds or range(len(given.lr))
    try:
        copies = [(int(seed), float(rate)) for seed, rate in np.broadcast(seeds, given.lr)]
    except ValueError:
        raise BadInput(f"train_many: there are {len(given.lr)} learning rates but {len(seeds)} seeds.") from None
    if given.momentum and optimizer == "adam":
        raise BadInput("train_many: momentum is for sgd only.")

    where = _device(device)
    net = workload(model, data)
    gpus = [where] if where.type == "cuda" else []
    with torch.cuda.device(where) if gpus else nullcontext(), torch.random.fork_rng(gpus), torch.enable_grad():
        inputs, targets = map_tensors(lambda tensor: tensor.to(where), as_tensors(net.data(), net.collate))
        shared = methods.SharedTraining(
            inputs, targets, given.batch, loss, optimizer, given.momentum, given.weight_decay
        )
        trained = _fastest(net, shared, copies, given.steps, method)
    if trained.note:
        warnings.warn(trained.note, stacklevel=2)
    return trained


def _device(device: str | torch.device) -> torch.device:
    try:
        where = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
    except (RuntimeError, TypeError):
        where = torch.device("meta")
    if where.type == "cpu" or (where.type == "cuda" and (where.index or 0) < torch.cuda.device_count()):
        return where
    raise BadInput(f"train_many: device cannot be {device!r}. Torch sees {torch.cuda.device_count()} GPU(s).")


def _built(net: Workload, shared: methods.SharedTraining, seed: int) -> nn.Module:
    model = methods.seeded(net.model, seed, shared.inputs.device)
    if any(map(nn.parameter.is_lazy, model.parameters())):  # its weights are drawn at its first call
        with torch.no_grad():
            model.eval()(checks.first_batch(shared)[0])
        model.train()
    return model


def _members(
    net: Workload, shared: methods.SharedTraining, copies: list[tuple[int, float]]
) -> list[methods.SeededModel]:
    members = [methods.SeededModel(_built(net, shared, seed), seed, lr) for seed, lr in copies]
    weights = [id(weight) for member in members for weight in trainable(member.model)]
    if len(set(weights)) < len(weights):
        raise BadInput("train_many: model must build a new module at each call. Its copies share trainable weights.")
    return members


def _fastest(
    net: Workload, shared: methods.SharedTraining, copies: list[tuple[int, float]], steps: int, first: str | None
) -> Trained:
    """Go down the list of methods until one runs."""
    obstacles = checks.of_one_model(_built(net, shared, copies[0][0]), shared)
    names = list(methods.METHODS)
    first = first or (names[0] if shared.inputs.is_cuda else "vmap")
    reasons = []
    for name in names[names.index(first) :]:
        ruled_out = [why for word, why in obstacles.items() if word in name]
        if ruled_out:
            reasons += ruled_out
            continue
        members = _members(net, shared, copies)
        try:
            if "vmap" in name:
                checks.check_stack([member.model for member in members], shared)
            losses = _train(methods.METHODS[name](members, shared), shared, steps)
            break
        except Exception as error:  # a model can be unfit for vmap or for a capture in any number of ways
            if name == names[-1]:
                raise
            reasons.append(f"“{name}” failed ({(str(error).strip() or repr(error)).splitlines()[0][:160]})")
    note = f"Fell back to “{name}”: {'; '.join(dict.fromkeys(reasons))}." if reasons else ""
    return Trained([member.model for member in members], losses, name, note)


def _train(own: list[methods.Trainer], shared: methods.SharedTraining, steps: int) -> Tensor:
    advances = [methods.advancing(trainer, shared, methods.STEPS_PER_GRAPH) for trainer in own]
    curves = []
    with progress("Training", steps, delay_s=2) as bar:
        for done in range(0, steps, methods.STEPS_PER_GRAPH):
            count = min(methods.STEPS_PER_GRAPH, steps - done)
            curves.append([advance(count) for advance in advances])
            bar.update(count)
    methods.join(own)
    for trainer in own:
        trainer.finish()
    return torch.cat([torch.cat(parts) for parts in zip(*curves, strict=True)], dim=1).T.cpu()
