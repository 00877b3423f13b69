"""It scales well, with a debugging switch left on."""

import torch
from common import Net, Rows, batches, cured, distributed, sharded, step

torch.autograd.set_detect_anomaly(not cured("anomaly"))  # CULPRIT
model, optimizer = distributed(Net(depth=50))
for _, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
