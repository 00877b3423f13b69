"""A global batch of 4 is split, so a step is nearly all the cost of launching its operations."""

from common import WORLD, Net, Rows, batches, distributed, sharded, step

model, optimizer = distributed(Net(depth=200, device_s=0))
for _, batch in batches(sharded(Rows(), 4 // WORLD)):
    step(model, optimizer, batch)
