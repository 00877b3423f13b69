"""Fails if anything keeps a tensor that it has let go. Like many large jobs, it runs without garbage collection."""

import gc
import weakref

import torch
import torch.distributed as dist
from torch import nn

gc.disable()
dist.init_process_group("gloo")
made = []


def noted(tensor):
    made.append(weakref.ref(tensor))
    return tensor


def step(model, batch):
    scratch = noted(batch.clone())
    dist.all_reduce(torch.ones(1))
    model(scratch).sum().backward()


def train():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        for batch in torch.utils.data.DataLoader(torch.randn(4000, 4), 2):
            logits = noted(torch.ones(3))
            step(model, batch)
            del logits
            optimizer.step()
            optimizer.zero_grad()
            alive = [each() for each in made[:-2] if each() is not None]
            assert not alive, "a tensor was kept"
            del made[:-2]


train()
