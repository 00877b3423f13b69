"""A global batch of 4 is split, so a step is nearly all the cost of launching its operations."""

from common import WORLD, Net, Rows, batches, distributed, step
from torch.utils.data import DataLoader, DistributedSampler

model, optimizer = distributed(Net(depth=200))
data = Rows()
loader = DataLoader(data, 4 // WORLD, sampler=DistributedSampler(data))  # CULPRIT
for _, batch in batches(loader):
    step(model, optimizer, batch)
