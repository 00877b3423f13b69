"""Loader workers that are slow to start, and start anew in each epoch."""

import time

from common import Net, Rows, batches, cured, distributed, sharded, step

model, optimizer = distributed(Net())
options = {"num_workers": 1, "persistent_workers": cured("loader"), "worker_init_fn": lambda _: time.sleep(1)}
for _, batch in batches(sharded(Rows(2560), **options)):
    step(model, optimizer, batch)
