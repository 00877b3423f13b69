"""DDP with a global batch of 24, or one of its variants: compiled, hooked, fsdp, or bare of DDP and loader."""

import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader, DistributedSampler

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if "cuda" in sys.argv else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if "nccl" in sys.argv else "gloo")
model, batch = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).to(device), 24 // dist.get_world_size()
if "fsdp" in sys.argv:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
elif "bare" not in sys.argv:
    if device.type == "cuda":
        model.insert(1, nn.SyncBatchNorm(16, device=device))
    model = nn.parallel.DistributedDataParallel(model)
if "hooked" in sys.argv:
    model.register_comm_hook(None, fp16_compress_hook)
if "compiled" in sys.argv:
    model = torch.compile(model, backend="aot_eager")

if "bare" in sys.argv:
    torch.manual_seed(dist.get_rank())
    while True:
        model(torch.randn(batch, 8)).square().mean().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.data -= 0.001 * weight.grad
            weight.grad = None

data, optimizer = torch.randn(2400, 8), torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(data, batch, sampler=DistributedSampler(data), pin_memory=device.type == "cuda")


def step(x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


if "compiled" in sys.argv:
    step = torch.compile(step, backend="eager")
assert sum(len(x) for x in DataLoader(data, 100)) == 2400  # a pass over all the data, as for its statistics
for _ in itertools.count():
    for x in loader:
        step(x.to(device))
