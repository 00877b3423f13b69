from typing import Any

import torch


def pad_to_longest(collate: Any, mask_key: Any, samples: Any) -> Any:
    """Collates a batch, and cuts off its last columns where they hold only padding."""
    batch = collate(samples)
    mask = batch[mask_key]
    longest = int(mask.any(0).nonzero().max()) + 1
    for key in range(len(batch)) if isinstance(mask_key, int) else list(batch):
        if torch.is_tensor(batch[key]) and batch[key].shape[:2] == mask.shape:
            batch[key] = batch[key][:, :longest].contiguous()
    return batch
