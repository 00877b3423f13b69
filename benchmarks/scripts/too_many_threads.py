"""Each rank takes a thread for every core."""

import os

import torch
from common import Net, Rows, batches, cured, distributed, sharded, step

cores = len(os.sched_getaffinity(0))
torch.set_num_threads(max(1, cores // 2) if cured("threads") else cores)  # CULPRIT
model, optimizer = distributed(Net(depth=2))
for _, batch in batches(sharded(Rows(), 2048)):
    step(model, optimizer, batch)
