"""Endless streams of batches: replayed from memory, loaded in the loop, or loaded by loader workers."""

import itertools
import sys
from collections.abc import Iterator

from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from scalelab.strategies.job import Worker
from scalelab.timing.setting import Setting
from scalelab.workloads.batches import Batch, Fetcher, map_tensors, shuffled

PREFETCH = 2  # batches per loader worker, as by default
REPLAYED = 2  # more than one, so that a step never finds its input in the cache from the step before


def index_batches(size: int, setting: Setting, rank: int, seed: int) -> Iterator[Tensor]:
    """This process's shard of each global batch. A seed gives the same global batches at any worker count."""
    for indices in shuffled(size, setting.global_batch, seed):
        yield indices.tensor_split(setting.process_count)[rank].clone()


def batches(setting: Setting, worker: Worker, rank: int, seed: int) -> Iterator[Batch]:
    if (data := setting.workload.data()) is None:
        return itertools.repeat((None, None))
    if setting.data_on_device and type(data) is TensorDataset:
        data = TensorDataset(*worker.take(data.tensors))
    fetcher, indices = Fetcher(data, setting.workload.collate), index_batches(len(data), setting, rank, seed)
    if setting.loader_workers is None:
        replayed = [fetcher[next(indices)] for _ in range(REPLAYED)]
        if setting.on_gpu and not setting.data_on_device:
            replayed = map_tensors(Tensor.pin_memory, replayed)
        return itertools.cycle(replayed)
    if setting.loader_workers == 0:
        return map(fetcher.__getitem__, indices)
    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=indices,
        num_workers=setting.loader_workers,
        prefetch_factor=PREFETCH,
        pin_memory=setting.on_gpu,
        multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
    )
    return iter(loader)
