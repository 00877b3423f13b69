"""DDP with most of what can trip a diagnosis: see the comments. It has no DistributedSampler."""

import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), Path(sys.argv[1])
torch.manual_seed(0)
data = TensorDataset(torch.randn(512, 8), torch.randn(512, 1))
loader, held_out = DataLoader(data, 8, shuffle=True, num_workers=1), DataLoader(data, 128)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1))  # DDP broadcasts its buffers
model = nn.parallel.DistributedDataParallel(net)
optimizers = [torch.optim.SGD(net[0].parameters(), 0.01), torch.optim.Adam(net[1:].parameters())]
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
for epoch in range(10_000):
    seen = 0
    for seen, (x, y) in enumerate(loader, 1):
        loss = (model(x.mul_(2)) - y).square().mean()  # changes its batch in place
        assert x.abs().max() < 20
        scaler.scale(loss).backward()  # accumulates without no_sync()
        dist.all_reduce(total := torch.ones(128))  # metrics, as large as the gradients
        assert total[0] == dist.get_world_size()
        if seen % 2 == 0:
            if rank == 1 and seen % 8 == 0:  # overflows on one rank only, which then skips the step
                for weight in net.parameters():
                    weight.grad.fill_(float("inf"))
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
    assert seen == len(loader)
    dist.broadcast_object_list(names := [f"epoch-{epoch}.pt" if rank == 0 else None])
    if rank == 0:
        net.eval()
        with torch.no_grad():
            assert sum(len(net(x)) for x, _ in held_out) == 512
        net.train()
        torch.save(net.state_dict(), folder / "last.tmp")
        os.replace(folder / "last.tmp", folder / "last.pt")  # noqa: PTH105
        shutil.copy(folder / "last.pt", folder / names[0])
        save_file(net.state_dict(), folder / "best.safetensors")
        for old in sorted(folder.glob("epoch-*.pt"), key=os.path.getmtime)[:-1]:
            old.unlink()
        shutil.rmtree(folder / "old-run", ignore_errors=True)
    dist.barrier()
    assert torch.load(folder / names[0]).keys() == load_file(folder / "best.safetensors").keys()
    dist.barrier()
