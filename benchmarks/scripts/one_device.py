"""One process, whose loader has no workers and so makes it wait for each batch."""

import torch
from common import Net, Rows, batches, cured, sgd, step
from torch.utils.data import DataLoader

torch.set_num_threads(1)
model = Net(depth=60)
optimizer = sgd(model)
loader = DataLoader(Rows(work=20), 64, shuffle=True, num_workers=2 * cured("loader"))  # CULPRIT
for _, batch in batches(loader):
    step(model, optimizer, batch)
