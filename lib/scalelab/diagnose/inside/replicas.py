"""Experiments on nn.DataParallel."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from scalelab.diagnose.inside.batches import rebuilt, tensors
from scalelab.diagnose.inside.patching import untraced, wrapped
from scalelab.timing.clock import Clock

PARTS = ("scatter", "replicate", "gather")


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


@contextmanager
def timed_parts(seconds: dict[str, float]) -> Iterator[None]:
    def timed(part: str, original: Any, parallel: Any, *args: Any, **kwargs: Any) -> Any:
        def mark() -> None:
            for device in set(parallel.device_ids):
                torch.cuda.synchronize(device)
            clock.mark(part)

        clock = Clock(None)  # the host's time, which is what these parts take
        mark()
        result = original(parallel, *args, **kwargs)
        mark()
        seconds[part] = seconds.get(part, 0) + clock.spans()[0][1]
        return result

    with ExitStack() as patches:
        for part in PARTS:
            patches.enter_context(wrapped(nn.DataParallel, part, untraced(partial(timed, part))))
        yield
