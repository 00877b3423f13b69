"""Loader workers that are slow to start, and start anew in each epoch."""

from common import Net, Rows, batches, cured, distributed, step, work
from torch.utils.data import DataLoader, DistributedSampler

model, optimizer = distributed(Net())
data, options = Rows(2560), {"persistent_workers": cured("loader"), "worker_init_fn": lambda _: work(1500)}
loader = DataLoader(data, 64, sampler=DistributedSampler(data), num_workers=1, **options)  # CULPRIT
for _, batch in batches(loader):
    step(model, optimizer, batch)
