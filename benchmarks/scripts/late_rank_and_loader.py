"""Two faults: a late rank, and a loader without workers, which costs the same at every worker count."""

import time

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net())
for _, batch in batches(sharded(Rows(read_s=0.04), num_workers=2 * cured("loader"))):
    step(model, optimizer, batch)
    if RANK == 1 and not cured("imbalance"):
        time.sleep(0.05)
