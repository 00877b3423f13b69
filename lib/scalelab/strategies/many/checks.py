"""Finds what would make a stack or a CUDA graph train something else than separate loops do, without failing."""

import copy
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from scalelab.errors import BadInput
from scalelab.strategies.job import trainable
from scalelab.strategies.many.methods import SharedTraining

MODULE_INTERNALS = set(vars(nn.Module())) - {"_buffers", "training"}
# Of one weight's gradient, and of the whole gradient. Rounding stays well below these, and another function well above.
OWN_TOLERANCE = 1e-2
WHOLE_TOLERANCE = 1e-4


def first_batch(shared: SharedTraining) -> tuple[Tensor, Tensor]:
    indices = torch.arange(shared.batch, device=shared.inputs.device) % len(shared.inputs)
    return shared.inputs[indices], shared.targets[indices]


def _snapshot(value: Any, tensors: bool) -> Any:
    """The Python values in a module, and with `tensors` which tensor objects it holds."""
    if isinstance(value, nn.Module):
        value = [{k: v for k, v in vars(part).items() if k not in MODULE_INTERNALS} for part in value.modules()]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_snapshot(item, tensors) for item in value if not isinstance(item, nn.Module)]
    if isinstance(value, Tensor):
        return id(value) if tensors else None
    return repr(value) if isinstance(value, int | float | str) else None


def _host_state(model: nn.Module) -> list[Any]:
    numpy_state: Any = np.random.get_state()
    return [_snapshot(model, tensors=True), random.getstate(), numpy_state[1].tobytes(), numpy_state[2]]


def of_one_model(spare: nn.Module, shared: SharedTraining) -> dict[str, str]:
    """Run a copy that is not trained afterwards. Returns what rules out "graph" methods, "vmap" methods or both."""
    inputs, targets = first_batch(shared)

    def one_pass() -> None:
        value = shared.loss(spare(inputs.clone()), targets)
        if value.dim():
            raise BadInput(f"loss must return one number, and returned the shape {tuple(value.shape)}.")
        value.backward()

    one_pass()  # an error in the model itself is raised here, plainly
    before = _host_state(spare)
    host_random = torch.get_rng_state()
    one_pass()
    if _host_state(spare) != before:
        why = "the model changes Python state or draws Python's random numbers, which would happen once for all"
        return {"graph": why, "vmap": why}
    if not inputs.is_cuda:
        return {"graph": "CUDA graphs need a GPU"}
    if not torch.equal(torch.get_rng_state(), host_random):
        return {"graph": "the model draws random numbers on the CPU, which a CUDA graph would repeat"}
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        one_pass()
    except RuntimeError:
        return {"graph": "the model waits for the GPU (as .item() does), which a CUDA graph cannot hold"}
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return {}


@contextmanager
def _comparable(models: list[nn.Module]) -> Iterator[None]:
    """No dropout, no change to BatchNorm's statistics, and no TF32 in cuDNN, whose kernels round differently."""
    cudnn: Any = torch.backends.cudnn  # reading its allow_tf32 raises once a program has used the newer switches
    attention = torch.backends.mha
    with ExitStack() as undo:
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)  # eval mode would take it, and it has no gradient
        for kernels in (cudnn.conv, cudnn.rnn):
            undo.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        for part in nn.ModuleList(models).modules():
            undo.callback(setattr, part, "training", part.training)
            part.training = False
        yield


def check_stack(models: list[nn.Module], shared: SharedTraining) -> None:
    """Raise unless a stack of these models gives each its own gradients. A stack runs only the first one's code."""
    if any(getattr(part, "padding_idx", None) is not None for part in models[0].modules()):
        raise ValueError("vmap would train the padding row of an embedding")
    if any(_snapshot(model, tensors=False) != _snapshot(models[0], tensors=False) for model in models[1:]):
        raise ValueError("the copies have different attributes")
    inputs, targets = first_batch(shared)

    def gradients(loss: Any, weights: list[Tensor]) -> tuple[Tensor, ...]:
        with torch.random.fork_rng([inputs.device] if inputs.is_cuda else []):  # all draw the same random numbers
            return torch.autograd.grad(loss().sum(), weights)

    with _comparable(models):
        template = copy.deepcopy(models[0])
        state = stack_module_state(models)
        losses = vmap(
            lambda own: shared.loss(functional_call(template, own, (inputs.clone(),)), targets), randomness="same"
        )
        together = gradients(lambda: losses(state), [weight for weight in state[0].values() if weight.requires_grad])
        for index, model in enumerate(models):
            alone = gradients(lambda model=model: shared.loss(model(inputs.clone()), targets), trainable(model))
            slack = WHOLE_TOLERANCE * nn.utils.get_total_norm(alone)
            for stacked, wanted in zip(together, alone, strict=True):
                if not stacked[index].dist(wanted) <= OWN_TOLERANCE * wanted.norm() + slack:
                    raise ValueError(
                        "a stack gave other gradients, as it does with hooks or with tensors that are not buffers"
                    )
