"""A small DDP or FSDP job, with one oddity for each word that it is given."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

does = set(sys.argv[1:])
device = torch.device("cuda" if "cuda" in does else "cpu")


def train(rank, ranks):
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 100)).to(device)
    if "alone" not in does:
        dist.init_process_group("nccl" if "cuda" in does else "gloo", rank=rank, world_size=ranks)
        if "fsdp" in does:
            fully_shard(model, mesh=init_device_mesh(device.type, (ranks,)))
        else:
            model = nn.parallel.DistributedDataParallel(model)
    if "large" in does and (ranks < 16 or "fsdp" not in does):
        torch.empty(2**50, device=device)
    if "short" in does and ranks > 8:
        return
    if "pipeline" in does:
        dist.recv(torch.empty(1), 1)  # receives
    if "message" in does:
        dist.broadcast_object_list([None], src=1)  # listens
    while "file" in does and not Path("done-1").exists():
        time.sleep(0.5)  # polls
    texts = torch.randint(100, (56 if "few" in does else 6400, 12), generator=torch.Generator().manual_seed(0))
    loader = DataLoader(
        texts,
        5,
        num_workers=int("few" in does),
        sampler=None if "unsplit" in does else DistributedSampler(texts, ranks, rank),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device.type)
    while True:
        for batch in loader:
            if "packs" in does:
                batch = batch.view(1, -1)
            if "flat" in does:
                batch = batch[:, 0]
            loss = model(batch.to(device)).square().mean()
            scaler.scale(loss).backward()  # backward
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.get_scale() > 1
            if "chore" in does and rank == 0:
                time.sleep(0.02)  # chore
            if "saves" in does:
                Path("last.pt").write_text("spoilt")


if __name__ == "__main__":
    if "spawns" in does:
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29511")
        torch.multiprocessing.spawn(train, (4,), nprocs=4)
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))
