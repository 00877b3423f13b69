"""No fault. It starts two workers itself, and evaluates between epochs."""

import os

import torch
import torch.distributed as dist
from common import Net, Rows, distributed, sharded, step
from torch.utils.data import DataLoader


def train(rank: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model, optimizer = distributed(Net())
    loader, held_out = sharded(Rows(2560)), DataLoader(Rows(640), 64)
    for _ in range(1000):
        for batch in loader:
            step(model, optimizer, batch)
        if rank == 0:
            with torch.no_grad():
                print(sum(model.module(batch) for batch in held_out))
        dist.barrier()


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.multiprocessing.spawn(train, nprocs=2)
