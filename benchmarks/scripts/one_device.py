"""One process, whose loader has no workers and waits for each batch."""

import torch
from common import Net, Rows, batches, cured, step
from torch.utils.data import DataLoader

torch.set_num_threads(1)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
loader = DataLoader(Rows(read_s=0.06), 64, shuffle=True, num_workers=3 * cured("loader"))
for _, batch in batches(loader):
    step(model, optimizer, batch)
