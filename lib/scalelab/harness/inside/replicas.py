"""Experiments on nn.DataParallel."""

from typing import Any

import torch
from torch import nn

from scalelab.harness.inside.tensors import rebuilt, tensors
from scalelab.sandbox.inside.patching import untraced, wrapped


def bare(shards: int, skip_reasons: list[str]) -> Any:
    """Run only the first shards, on the model itself: no copies, no replicas and no threads."""

    def forward(original: Any, parallel: Any, *args: Any, **kwargs: Any) -> Any:
        count = len(parallel.device_ids)
        inputs, keywords = parallel.scatter(args, kwargs, parallel.device_ids[:1] * count)
        if len({tuple(t.shape for t in tensors(shard)) for shard in zip(inputs, keywords, strict=True)}) != 1:
            skip_reasons.append("the batch does not divide evenly among the replicas")
            return original(parallel, *args, **kwargs)
        outputs = [parallel.module(*a, **k) for a, k in zip(inputs[:shards], keywords, strict=False)]
        outputs += [rebuilt(outputs[0], torch.Tensor.detach)] * (len(inputs) - len(outputs))
        return parallel.gather(outputs, parallel.output_device)

    return wrapped(nn.DataParallel, "forward", untraced(forward))
