"""A small model under one kind of parallelism, on CPUs with Gloo or on GPUs with NCCL. Start it with torchrun.

With --count, rank 0 prints the collectives of a step, as torch's dispatcher sees them. With --rates, both ranks of a
pair of network namespaces time their steps at each of those link rates in turn, once for each line of input.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from itertools import count

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

KINDS = ["ddp", "fsdp1", "fsdp2", "hsdp", "tp", "fsdp2+tp", "functional"]
# Each operator's kind, and which of its arguments is the whole buffer.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "broadcast_": ("broadcast", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_base_": ("all_to_all", 1),
}

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=KINDS)
parser.add_argument("--model", choices=["tiny", "mlp", "cnn"], default="tiny")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--count", action="store_true")
parser.add_argument("--rates", type=float, nargs="+", metavar="MBIT_S")
args = parser.parse_args()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")


class Block(nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = up, down

    def forward(self, x):
        return x + self.down(self.up(x).relu())


if args.model == "cnn":
    blocks = [Block(nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 128, 3, padding=1)) for _ in range(4)]
    inputs = torch.randn(16, 128, 14, 14, device=device)
else:
    width, rows = (32, 8) if args.model == "tiny" else (256, 2048)
    blocks = [Block(nn.Linear(width, 4 * width), nn.Linear(4 * width, width)) for _ in range(4)]
    inputs = torch.randn(rows, width, device=device)
model = nn.Sequential(*blocks).to(device)

dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
ranks = dist.get_world_size()
pairs = (max(1, ranks // 2), min(2, ranks))
shape = pairs if args.kind in ("hsdp", "fsdp2+tp") else (ranks,)
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
if "tp" in args.kind:
    for block in blocks:
        parallelize_module(block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
if args.kind in ("fsdp2", "hsdp", "fsdp2+tp"):
    for part in [*blocks, model]:
        fully_shard(part, mesh=mesh["outer"] if "tp" in args.kind else mesh)
elif args.kind == "fsdp1":
    model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=device)
elif args.kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


def loss_of(x):
    outputs = model(x)
    if args.kind == "functional":
        gathered = functional.all_gather_tensor(outputs.detach(), 0, dist.group.WORLD)
        outputs = outputs + functional.reduce_scatter_tensor(gathered, "sum", 0, dist.group.WORLD) / ranks
        outputs = outputs + functional.all_to_all_single(outputs.detach(), None, None, dist.group.WORLD)
    return outputs.square().mean()


forward = torch.compile(loss_of) if args.compile else loss_of


def step():
    forward(inputs).backward()
    if args.kind == "functional":
        for weight in model.parameters():
            weight.grad = functional.all_reduce(weight.grad, "sum", dist.group.WORLD).wait() / ranks
    optimizer.step()
    optimizer.zero_grad()


def count_collectives():
    calls, sizes = Counter(), Counter()
    library = torch.library.Library("c10d", "IMPL")
    for name, (kind, whole) in OPERATORS.items():

        def note(keys, *given, name=name, kind=kind, whole=whole):
            [group] = [each for each in given if "ProcessGroup" in str(getattr(each, "_type", str)())]
            key = f"{kind} {dist.ProcessGroup.unbox(group).size()}"
            calls[key] += 1
            sizes[key] += sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(given[whole]))
            below = keys.remove(torch.DispatchKey.BackendSelect)
            return getattr(torch.ops.c10d, name).default.redispatch(below, *given)

        library.impl(name, note, "BackendSelect", with_keyset=True)
    step()
    return {key: [calls[key], sizes[key]] for key in calls}


def time_rates():
    from scalelab.timing.network import limit_link

    times_s = {}
    for rate in random.sample(args.rates, len(args.rates)):
        limit_link(rate)
        dist.barrier()
        steps = 1 if rate == min(args.rates) else 3
        began = time.perf_counter()
        for _ in range(steps):
            step()
        times_s[rate] = (time.perf_counter() - began) / steps
    return [times_s[rate] for rate in args.rates]


for _ in range(3) if args.count or args.rates else count():
    step()
random.seed(0)  # the ranks take the rates in one order
for _ in ["once"] if args.count else sys.stdin:
    printed = json.dumps(count_collectives() if args.count else time_rates())
    if dist.get_rank() == 0:
        print(printed, flush=True)
dist.barrier()
os._exit(0)  # the mesh keeps Gloo's threads alive, and they can abort a Python that shuts down
