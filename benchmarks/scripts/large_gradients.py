"""The gradients are large for the computing that they take. The cure sends none."""

import torch.distributed as dist
from common import Net, Rows, batches, cured, sgd, sharded, step
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(Net(depth=30, ballast=6))  # CULPRIT
optimizer = sgd(model)
if cured("communication"):
    model.register_comm_hook(None, noop_hook)
for _, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
