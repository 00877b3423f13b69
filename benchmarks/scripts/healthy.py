"""No fault, under weak scaling."""

from common import Net, Rows, batches, distributed, sharded, step

model, optimizer = distributed(Net(depth=100, device_s=0))
for _, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
