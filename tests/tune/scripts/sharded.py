"""FSDP2 over micro-batches."""

import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device = "cuda" if torch.cuda.is_available() and "cpu" not in sys.argv else "cpu"
torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to(device)
for layer in [*model, model]:
    fully_shard(layer, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(100_000):
    for _micro in range(4):
        loss = model(torch.randn(8, 512, device=device)).square().mean()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
