"""The reader's own model and data, checked and brought into one form."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data
from torch.utils.data import Subset, TensorDataset

from scalelab.errors import BadInput
from scalelab.workloads.batches import Fetcher
from scalelab.workloads.faults import DATA, expecting
from scalelab.workloads.keywords import LABELS, Keywords, collated

CHECKED_ROWS = 16


def builder(model: Any, sizes: dict[str, int], takes_dicts: bool) -> Callable[[], Any]:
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
        return Keywords(built) if takes_dicts or hasattr(built, "main_input_name") else built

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
        return dataset, None if data.collate_fn is torch_data.default_collate else data.collate_fn
    if isinstance(data, tuple | list) and len(data) == 2 and all(isinstance(x, Tensor | np.ndarray) for x in data):
        if len(data[0]) != len(data[1]):
            raise BadInput(f"data has {len(data[0])} inputs but {len(data[1])} targets.")
        data = TensorDataset(*(_from_numpy(x) if isinstance(x, np.ndarray) else x for x in data))
    if isinstance(data, Mapping) and 0 not in data:
        raise BadInput(
            f"data must be a data set of rows, such as one split, and not a dict of {', '.join(map(str, data))}."
        )
    if isinstance(data, torch_data.IterableDataset | Tensor) or not hasattr(data, "__len__") or not len(data):
        raise BadInput(
            "data must have a length and hold (input, target) pairs or dicts. Put a stream's first items in a list."
        )
    return data, None


def as_pairs(data: Any, collate: Any, model: Any, sizes: dict[str, int]) -> tuple[Any, bool]:
    """A function that collates rows into (inputs, targets), and whether the rows or the collator give dicts.

    A collator may need columns that the model does not take, so those are left out only where it fails with them.
    """
    some = torch.linspace(0, len(data) - 1, CHECKED_ROWS).long()
    with expecting(DATA):
        row = data[0]
        is_dict = isinstance(row, Mapping)
        if collate and not (is_dict and "input_ids" in row):
            is_dict = isinstance(collate([row]), Mapping)
        pairs = partial(collated, collate, None) if is_dict else collate
        try:
            Fetcher(data, pairs)[some]
        except Exception:
            taken = builder(model, sizes, True)().names if is_dict and callable(model) else set()
            if not (isinstance(row, Mapping) and taken & row.keys()):
                raise
            pairs = partial(collated, collate, {*taken, *LABELS, "labels"})
            Fetcher(data, pairs)[some]
    return pairs, is_dict


def _from_numpy(array: np.ndarray) -> Tensor:
    """In the types that torch's layers and losses take, which NumPy's defaults are not."""
    return torch.tensor(array, dtype=torch.get_default_dtype() if array.dtype.kind == "f" else torch.long)
