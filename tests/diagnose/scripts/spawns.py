"""Starts two workers itself on a fixed port, and streams a shard of its own to each."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        return (torch.randn(8, generator=generator) for _ in range(200))


def train(rank):
    torch.set_num_threads(len(os.sched_getaffinity(0)) + 1)
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        for batch in DataLoader(Stream(), 4):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        assert len(list(DataLoader(Stream(), 4))) == 50  # an evaluation, whose loader looks just the same
        model.train()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
