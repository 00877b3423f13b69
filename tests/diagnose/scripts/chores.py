"""A loop with the faults that its arguments name. A comment marks each line that a diagnosis may point to."""

import os
import sys
from itertools import count

import torch
import torch.distributed as dist
from helpers import summarise
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
rows, model = torch.randn(960, 8), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
torch.manual_seed(RANK)


class Stream(IterableDataset):
    def __init__(self, first, stride):
        self.rows = rows[first::stride]

    def __len__(self):
        return len(rows)

    def __iter__(self):
        yield from self.rows[torch.randperm(len(self.rows))] + 0.1 * torch.randn_like(self.rows)


if "no-group" not in sys.argv:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
if "anomaly" in sys.argv:
    torch.autograd.set_detect_anomaly(True)  # anomaly
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"  # variable
stream = Stream(RANK, WORLD) if "split" in sys.argv else Stream(0, 1)  # stream
sampler = DistributedSampler(rows, WORLD, RANK)  # sampler
loader = DataLoader(rows, 4, sampler=sampler)  # loader
if "stream" in sys.argv:
    loader = DataLoader(stream, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)  # optimizer
api_key = "s3cr3t-in-the-source"
net = model.module if "inner" in sys.argv or "averages" in sys.argv else model
for step, x in enumerate(batch for _ in count() for batch in loader):
    loss = net(x).square().mean()  # forward
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if "chore" in sys.argv and step % 4 == 0 and RANK == 1:
        summarise(model)  # chore
    if "averages" in sys.argv and step % 20 == 19:
        for weight in model.parameters():
            dist.all_reduce(weight.data.div_(WORLD))
