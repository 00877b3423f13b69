"""Looks into a batch, whatever its structure."""

import copy
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

WEIGHED = 4096  # of a sample's elements are told apart by their place; the rest only by their sum


def arrays(batch: Any, depth: int = 6) -> Iterator[Any]:
    """Its tensors and NumPy arrays as they are. Nothing is copied."""
    if isinstance(batch, torch.Tensor):
        if batch.dim() and not batch.is_nested and batch.layout == torch.strided:
            yield batch
    elif isinstance(batch, np.ndarray):
        if batch.ndim and batch.dtype.kind in "fiub" and batch.dtype.isnative:
            yield batch
    elif depth and not isinstance(batch, str | bytes | torch.nn.Module):
        if isinstance(batch, Mapping):
            batch = list(batch.values())
        for part in batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values():
            yield from arrays(part, depth - 1)


def tensors(batch: Any) -> Iterator[torch.Tensor]:
    return (each if torch.is_tensor(each) else torch.tensor(np.ascontiguousarray(each)) for each in arrays(batch))


def is_batch(value: Any, rows: int) -> bool:
    """Of any variable of the script's, so it looks only into small, plain containers."""
    is_plain = isinstance(value, list | tuple | dict | UserDict) and len(value) <= 64
    first = next(arrays(value, 2 * is_plain), None)
    return first is not None and rows in first.shape and not getattr(first, "requires_grad", False)


def rebuilt(batch: Any, change: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> Any:
    """New containers around the same tensors, or changed ones, since scripts pop keys and replace items."""
    if isinstance(batch, torch.Tensor):
        return change(batch)
    if isinstance(batch, MutableMapping):
        mapping = copy.copy(batch)
        for key, value in batch.items():  # Hugging Face's ModelOutput refuses update()
            mapping[key] = rebuilt(value, change)
        return mapping
    if type(batch) in (list, tuple):
        return type(batch)(rebuilt(part, change) for part in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(rebuilt(part, change) for part in batch))
    return copy.copy(batch)


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """In private memory, or pinned if the original is."""
    pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return torch.empty_like(tensor, pin_memory=pinned).copy_(tensor.detach())


def uses_tf32(backend: Any) -> Any:
    return backend.fp32_precision == "tf32" if hasattr(backend, "fp32_precision") else backend.allow_tf32


def fingerprints(batch: Any, rows: int) -> list[int]:
    """A number for each of a batch's `rows` samples, equal for equal samples. Empty if they cannot be told apart."""
    columns = []
    for tensor in tensors(batch):
        if (len(tensor) == rows or rows == 1) and tensor.numel() and not tensor.is_complex():
            flat = tensor.detach().cpu().reshape(rows, -1)
            head = flat[:, :WEIGHED].double()
            columns += [flat.sum(1, dtype=torch.float64), (head * torch.arange(1, head.shape[1] + 1).sqrt()).sum(1)]
    return [zlib.crc32(row.tobytes()) for row in torch.stack(columns, 1).float().numpy()] if columns else []
