"""Tells a batch's tokens from its padding."""

from collections.abc import Mapping
from typing import Any

import torch

from scalelab.harness.inside.tensors import tensors
from scalelab.harness.messages import Tokens


def _matrices(batch: Any) -> dict[Any, torch.Tensor]:
    parts = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if isinstance(batch, list | tuple) else []
    return {key: part for key, part in parts if type(part) is torch.Tensor and part.dim() == 2 and part.numel()}


def _ids(matrices: dict[Any, torch.Tensor]) -> torch.Tensor | None:
    whole = (each for each in matrices.values() if each.dtype in (torch.int32, torch.int64))
    return matrices.get("input_ids", next(whole, None))


def mask_key(batch: Any) -> str | int | None:
    """Of the attention mask. Without a name, it is known by rows of ones that end in zeros."""
    matrices = _matrices(batch)
    ids = _ids(matrices)
    for key, mask in matrices.items():
        if ids is not None and mask is not ids and mask.shape == ids.shape:
            if key in ("attention_mask", "attn_mask", "input_mask"):
                return str(key)
            is_falling = torch.equal((mask == 1).cumprod(1).to(mask.dtype), mask)
            if (key == "mask" or isinstance(key, int)) and is_falling and mask[:, 0].all():
                return key  # type: ignore[no-any-return]
    return None


def count(args: Any, kwargs: Any) -> Tokens | None:
    """In a model's arguments. Without a mask, padding is the one id in which rows end, over and over."""
    batch = _matrices(args) | _matrices(kwargs) or _matrices(next(iter(args), None))
    ids = _ids(batch)
    is_first = ids is next(tensors((args, kwargs)), None)  # pictures may come with targets that are integers
    if ids is None or not (is_first or "input_ids" in batch):
        return None
    key = mask_key(batch)
    real = torch.ones_like(ids, dtype=torch.bool) if key is None else batch[key] != 0
    if key is None:
        endings = (ids == ids[:, -1].mode().values).flip(1).cumprod(1).flip(1).bool()
        if (endings.sum(1) > 1).float().mean() >= 0.4 and not endings.all():
            real = ~endings
    unused = int((~real.any(0)).flip(0).cumprod(0).sum())
    return Tokens(int(real.sum()), ids.numel(), ids.numel() - unused * len(ids))
