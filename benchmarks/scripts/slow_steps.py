"""Steps of about 2 s, and a late rank."""

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step, work

model, optimizer = distributed(Net(depth=600))
for _, batch in batches(sharded(Rows(), 256)):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        work(1000)  # CULPRIT
