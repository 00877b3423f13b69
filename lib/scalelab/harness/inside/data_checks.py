"""Reads the training data beside the script: whether ranks have the same, and how long its samples are."""

import math
import random
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from scalelab.harness.inside import padding
from scalelab.harness.inside.feeds import changed, start_epoch
from scalelab.harness.inside.loaders import length_of
from scalelab.harness.inside.recorder import reseed
from scalelab.harness.inside.tensors import fingerprints, tensors
from scalelab.harness.inside.watch import MOST_ROWS, Watch
from scalelab.harness.messages import Moments

MOST_LENGTHS = 200_000
MOST_ELEMENTS = 64  # of a stream's sample are compared between ranks


def read_epoch(watch: Watch, seconds: float) -> tuple[int, Moments] | None:
    """The batches in an epoch of the training stream, if it ends in time. Its len() need not know of any split."""
    until = time.monotonic() + seconds
    batches = 0
    heads: dict[str, list[torch.Tensor]] = defaultdict(list)
    with suppress(Exception):  # it may be good for one pass only
        for batch in start_epoch(changed(watch.main_loader())):
            if time.monotonic() > until:
                return None
            batches += 1
            for number, tensor in enumerate(tensors(batch)):
                head = tensor.detach().reshape(len(tensor), -1)[:, :MOST_ELEMENTS].to("cpu", torch.double, copy=True)
                heads[f"{number} {head.shape[1]}"].append(head)
        whole = {name: torch.cat(each) for name, each in heads.items()}
        return batches, {
            name: (len(x), x.mean(0).tolist(), x.var(0, correction=0).tolist()) for name, x in whole.items()
        }
    return None


def _length(sample: Any) -> int:
    if isinstance(sample, Mapping):
        mask = sample.get("attention_mask")
        return _length(list(sample.values())) if mask is None else int(np.count_nonzero(mask))
    if isinstance(sample, list | tuple) and sample and not isinstance(sample[0], int | float):
        key = padding.mask_key([part[None] if torch.is_tensor(part) else part for part in sample])
        return int(sample[key].sum()) if isinstance(key, int) else sum(map(_length, sample))
    shape = getattr(sample, "shape", None) or getattr(sample, "size", None)  # the latter is a picture's
    return math.prod(shape) if isinstance(shape, tuple) else length_of(sample) or 0


def lengths(watch: Watch, seconds: float) -> dict[int, int]:
    """By index, in a random order, for as many samples as can be read in time."""
    until = time.monotonic() + seconds
    by_index = {}
    with suppress(Exception):  # it may have keys of its own, or no indices
        dataset = watch.main_loader().dataset
        for index in random.Random(0).sample(range(len(dataset)), min(len(dataset), MOST_LENGTHS)):
            by_index[index] = _length(dataset[index])
            if time.monotonic() > until:
                break
    return by_index


def fingerprints_of_dataset(watch: Watch) -> tuple[list[int], list[int]]:
    """A few samples, and the lowest indices that a Subset keeps of them.

    Each is read under the same seeds, so that augmentation cannot hide that two ranks have it.
    """
    dataset = watch.main_loader().dataset
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    kept = np.arange(0)
    while type(dataset) is Subset:
        kept = np.asarray(dataset.indices)[kept if len(kept) else ...]
        dataset = dataset.dataset
    samples = []
    with torch.random.fork_rng([]), suppress(Exception):  # it may have keys of its own
        for index in sorted({(len(dataset) - 1) * part // 4 for part in range(5)}):
            reseed(0, gpus=False)
            sample = dataset[index]
            samples += fingerprints(sample, 1) or [zlib.crc32(repr(sample).encode())]
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return samples, np.sort(kept)[:MOST_ROWS].tolist()
