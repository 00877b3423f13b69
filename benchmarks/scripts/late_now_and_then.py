"""Rank 1 stalls in every tenth step."""

import time

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net())
for number, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
    if RANK == 1 and number % 10 == 0 and not cured("imbalance"):
        time.sleep(0.4)
