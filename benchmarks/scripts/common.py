"""What the benchmark's scripts share. Each plants a fault on purpose, and takes the names of cures as arguments.

`# CULPRIT` marks the lines of which a diagnosis should name one.
With the argument `stopwatch=N`, a script times N of its own steps, prints their mean and ends.
"""

import fcntl
import os
import random
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WIDTH, NOISE = 256, random.Random(0).randbytes(2**16)
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def cured(fault: str) -> bool:
    return fault in sys.argv


def work(units: int) -> None:
    """Compresses 64 KiB for each unit, which takes about a millisecond."""
    for _ in range(units):
        zlib.compress(NOISE)


class Rows(Dataset):
    """Each batch takes some `work` to read. From a shared disk, only one process reads at a time."""

    def __init__(self, rows: int = 60_000, work: int = 0, shared: bool = False) -> None:
        self.x = torch.randn(rows, 16, generator=torch.Generator().manual_seed(0))
        self.work, self.shared = work, shared

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.x[index]

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        if self.work and self.shared:
            with Path(tempfile.gettempdir(), "scalelab-benchmark-disk").open("w") as disk:
                fcntl.flock(disk, fcntl.LOCK_EX)
                work(self.work)
        else:
            work(self.work)
        return list(self.x[indices])


class Net(nn.Module):
    """One layer applied `depth` times: much computing for few gradients. `ballast` adds gradients and little else."""

    def __init__(self, depth: int = 100, ballast: int = 1) -> None:
        super().__init__()
        self.first, self.layer, self.depth = nn.Linear(16, WIDTH), nn.Linear(WIDTH, WIDTH), depth
        self.ballast = nn.ParameterList(torch.zeros(2**20 if ballast > 1 else 1) for _ in range(ballast))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for _ in range(self.depth):
            x = x + 0.01 * self.layer(x)
        return x.square().mean() + sum(part[0] for part in self.ballast)


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-4)


def distributed(model: nn.Module) -> tuple[DistributedDataParallel, torch.optim.Optimizer]:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return DistributedDataParallel(model), sgd(model)


def sharded(data: Dataset, batch: int = 64) -> DataLoader:
    return DataLoader(data, batch, sampler=DistributedSampler(data))


def batches(loader: Iterable[torch.Tensor], per_step: int = 1) -> Iterator[tuple[int, torch.Tensor]]:
    """Numbered batches, epoch after epoch."""
    timed = next((int(word.partition("=")[2]) for word in sys.argv if word.startswith("stopwatch=")), 0)
    first, began = per_step * (1 if timed < 10 else 4), 0.0
    for number, batch in enumerate(batch for _ in count() for batch in loader):
        if number == first:
            began = time.perf_counter()
        if timed and number == first + timed * per_step:
            print(f"step_s={(time.perf_counter() - began) / timed}", flush=True)
            return
        yield number, batch


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
