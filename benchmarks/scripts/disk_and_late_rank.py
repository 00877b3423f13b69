"""Two faults: the ranks queue for a slow disk, and after it one of them has a smaller chore."""

from common import RANK, Net, Rows, batches, cured, distributed, step, work
from torch.utils.data import DataLoader, DistributedSampler

model, optimizer = distributed(Net(depth=50))
data = Rows(work=0 if cured("input") else 80, shared=True)
loader = DataLoader(data, 64, sampler=DistributedSampler(data), num_workers=1)  # CULPRIT
for _, batch in batches(loader):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        work(10)
