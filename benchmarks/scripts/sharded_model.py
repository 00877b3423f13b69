"""FSDP gathers and scatters weights that are large for the computing that they take."""

import torch.distributed as dist
from common import Rows, batches, sgd, sharded
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(16, 1024), *(nn.Linear(1024, 1024) for _ in range(4)))
for part in [*model, model]:
    fully_shard(part, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = sgd(model)
for _, batch in batches(sharded(Rows())):
    loss = model(batch).square().mean()
    loss.backward()  # CULPRIT
    optimizer.step()
    optimizer.zero_grad()
