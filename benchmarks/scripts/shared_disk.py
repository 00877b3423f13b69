"""The ranks queue for one slow disk."""

from common import Net, Rows, batches, cured, distributed, step
from torch.utils.data import DataLoader, DistributedSampler

model, optimizer = distributed(Net())
data = Rows(work=0 if cured("input") else 60, shared=True)
loader = DataLoader(data, 64, sampler=DistributedSampler(data))  # CULPRIT
for _, batch in batches(loader):
    step(model, optimizer, batch)
