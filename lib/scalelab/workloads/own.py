"""The reader's own model and data, checked and brought into one form."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from torch.utils.data import Subset, TensorDataset

from scalelab.errors import BadInput


def builder(model: Any, sizes: dict[str, int]) -> Callable[[], nn.Module]:
    if not callable(model):
        raise BadInput(f"model must be a module or a function that builds one, not {type(model).__name__}.")
    if not isinstance(model, nn.Module) or sizes:
        try:
            inspect.signature((lambda: None) if isinstance(model, nn.Module) else model).bind(**sizes)
        except TypeError as error:
            raise BadInput(f"The model cannot be built from workload's further keywords: {error}.") from None
    if isinstance(model, nn.Module) and any(weight._backward_hooks for weight in model.parameters()):
        raise BadInput("A copy of this module would lose the hooks on its weights. Pass a function that builds it.")

    def build() -> nn.Module:
        built = copy.deepcopy(model) if isinstance(model, nn.Module) else model(**sizes)
        if not isinstance(built, nn.Module) or not any(weight.requires_grad for weight in built.parameters()):
            raise BadInput("model must be, or return, an nn.Module with trainable parameters.")
        return built

    return build


def samples(data: Any) -> tuple[Any, Any]:
    """A map-style data set, and the function that collates its items if that is not torch's own."""
    if isinstance(data, torch_data.DataLoader):
        batches = data.batch_sampler
        if batches is None:
            raise BadInput("The DataLoader has no batch_size. Pass its samples instead.")
        dataset = samples(data.dataset)[0]
        plain = (torch_data.SequentialSampler, torch_data.RandomSampler)
        if type(batches) is not torch_data.BatchSampler or type(batches.sampler) not in plain:
            # Another sampler may hold samples out, and those must not be trained on.
            dataset = Subset(dataset, [index for batch in batches for index in batch])
        return dataset, data.collate_fn
    if isinstance(data, tuple | list) and len(data) == 2 and all(isinstance(x, Tensor | np.ndarray) for x in data):
        if len(data[0]) != len(data[1]):
            raise BadInput(f"data has {len(data[0])} inputs but {len(data[1])} targets.")
        data = TensorDataset(*(_from_numpy(x) if isinstance(x, np.ndarray) else x for x in data))
    if isinstance(data, torch_data.IterableDataset | Tensor) or not hasattr(data, "__len__") or not len(data):
        raise BadInput("data must have a length and hold (input, target) pairs. Put a stream's first items in a list.")
    return data, None


def _from_numpy(array: np.ndarray) -> Tensor:
    """In the types that torch's layers and losses take, which NumPy's defaults are not."""
    return torch.tensor(array, dtype=torch.get_default_dtype() if array.dtype.kind == "f" else torch.long)
