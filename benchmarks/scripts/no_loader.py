"""It has no DataLoader, and each rank prepares the whole global batch to take its part of it."""

from itertools import count

import torch
from common import RANK, WORLD, Net, batches, cured, distributed, step, work


def next_batch() -> torch.Tensor:
    work(0 if cured("input") else 60)  # CULPRIT
    return torch.randn(256, 16)[RANK::WORLD]


torch.manual_seed(0)
model, optimizer = distributed(Net(depth=40))
for _ in batches(count()):
    batch = next_batch()  # CULPRIT
    step(model, optimizer, batch)
