"""Two faults: a late rank, and a slow loader, which costs the same at every worker count."""

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step, work

model, optimizer = distributed(Net())
for _, batch in batches(sharded(Rows(work=0 if cured("input") else 30))):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        work(60)  # CULPRIT
