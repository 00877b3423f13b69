"""Large gradients, all-reduced after each of four micro-batches."""

from contextlib import nullcontext

from common import Net, Rows, batches, cured, distributed, sharded

model, optimizer = distributed(Net(depth=20, ballast=4))
for number, batch in batches(sharded(Rows()), per_step=4):
    last = number % 4 == 3
    with model.no_sync() if cured("no_sync") and not last else nullcontext():
        model(batch).backward()  # CULPRIT
    if last:
        optimizer.step()
        optimizer.zero_grad()
