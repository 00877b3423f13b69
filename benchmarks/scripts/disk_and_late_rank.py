"""Two faults: the ranks queue for a slow disk, and after it one of them has a smaller chore."""

import time

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net())
loader = sharded(Rows(read_s=0 if cured("input") else 0.08, shared=True), num_workers=1)
for _, batch in batches(loader):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        time.sleep(0.02)
