"""No fault, under weak scaling."""

from common import Net, Rows, batches, distributed, sharded, step

model, optimizer = distributed(Net())
for _, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
