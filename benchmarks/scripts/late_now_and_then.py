"""Rank 1 has a long chore in every tenth step."""

from common import RANK, Net, Rows, batches, cured, distributed, sharded, step, work

model, optimizer = distributed(Net())
for number, batch in batches(sharded(Rows())):
    step(model, optimizer, batch)
    if RANK == 1 and number % 10 == 0 and not cured("imbalance"):
        work(400)  # CULPRIT
