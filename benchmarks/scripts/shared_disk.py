"""The ranks queue for one slow disk."""

from common import Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net())
for _, batch in batches(sharded(Rows(read_s=0 if cured("input") else 0.05, shared=True))):
    step(model, optimizer, batch)
