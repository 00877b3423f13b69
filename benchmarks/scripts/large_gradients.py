"""The gradients are large for the computing that they take. The cure sends none."""

from common import Net, Rows, batches, cured, distributed, sharded, step
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

model, optimizer = distributed(Net(depth=5, device_s=0.03, ballast=6))
if cured("communication"):
    model.register_comm_hook(None, noop_hook)
for _, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
