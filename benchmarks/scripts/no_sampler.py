"""There is no DistributedSampler."""

import torch
from common import Net, Rows, batches, cured, distributed, sharded, step
from torch.utils.data import DataLoader

torch.manual_seed(0)
model, optimizer = distributed(Net())
loader = sharded(Rows()) if cured("sampler") else DataLoader(Rows(), 64, shuffle=True)  # CULPRIT
for _, batch in batches(loader):
    step(model, optimizer, batch)
