"""Rank 1 has a chore in every step."""

import time

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net())
for _, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        time.sleep(0.05)
