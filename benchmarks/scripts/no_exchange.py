"""The loop calls the model inside the DDP wrapper, so no gradients are exchanged."""

from common import Net, Rows, batches, distributed, sharded

model, optimizer = distributed(Net())
for _, batch in batches(sharded(Rows())):
    loss = model.module(batch)  # CULPRIT
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
