"""Steps of 2 s, and a late rank."""

import time

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net(depth=150, device_s=0.75))
for _, batch in batches(sharded(Rows(), 256)):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        time.sleep(1)
