"""Batches: fetching, ordering and splitting them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from scalelab.errors import BadInput

# (inputs, targets): tensors, or dicts, lists and tuples of them, with the samples along the first axis.
Batch = tuple[Any, Any]
PACKED = "Each sample needs a row of its own, so give a collator that pads and does not pack."


class Fetcher(Dataset[Batch]):
    """A data set whose items are whole batches, asked for by a tensor of indices."""

    def __init__(self, data: Any, collate: Any) -> None:
        self.data = data
        self.collate = collate or default_collate

    def __getitem__(self, indices: Tensor) -> Batch:
        plain = type(self.data) is TensorDataset and self.collate is default_collate
        batch = self.data[indices] if plain else self.collate([self.data[index] for index in indices.tolist()])
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise BadInput("Each item of the data must be a pair (input, target), or a dict.")
        return batch[0], batch[1]

    def __reduce__(self) -> Any:
        # Where loader workers are spawned, plain pickle would not find a class that a notebook defined.
        return _unpack_fetcher, (cloudpickle.dumps((self.data, self.collate)),)


def _unpack_fetcher(packed: bytes) -> Fetcher:
    return Fetcher(*cloudpickle.loads(packed))


def as_tensors(data: Any, collate: Any, most: int | None = None) -> Batch:
    """A data set's inputs and targets, or those of `most` samples spread evenly over it."""
    whole = type(data) is TensorDataset and collate in (None, default_collate) and len(data.tensors) == 2
    stride = math.ceil(len(data) / (most or len(data)))
    batch = data[::stride] if whole else Fetcher(data, collate)[torch.arange(0, len(data), stride)]
    return map_tensors(Tensor.detach, tuple(batch))


def shuffled(size: int, count: int, seed: int) -> Iterator[Tensor]:
    """Indices into `size` samples, `count` at a time, from one random permutation after another."""
    generator = torch.Generator().manual_seed(seed)
    pending = torch.empty(0, dtype=torch.long)
    while True:
        epochs = -((len(pending) - count) // size)
        if epochs > 0:
            pending = torch.cat([pending, *(torch.randperm(size, generator=generator) for _ in range(epochs))])
        yield pending[:count]
        pending = pending[count:]


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` to every tensor in a batch."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def shard(batch: Batch, index: int, count: int) -> Batch:
    """The `index`th of `count` equal parts of a batch."""

    def part(tensor: Tensor) -> Tensor:
        if tensor.dim() and len(tensor) < count:
            raise BadInput(f"A batch of shape {list(tensor.shape)} cannot be split in {count}. {PACKED}")
        return tensor.tensor_split(count)[index] if tensor.dim() else tensor

    return map_tensors(part, batch)
