"""A healthy loop on a GPU, or on the CPU without one. An argument switches on the fault of that name."""

import gc
import sys

import torch
from common import batches, sgd
from torch import nn

device, width, rows = ("cuda", 4096, 2048) if torch.cuda.is_available() else ("cpu", 512, 256)
model = nn.Sequential(*(nn.Linear(width, width) for _ in range(6))).to(device)
optimizer, data = sgd(model), torch.randn(8, rows, width, device=device)
records, table = [{"tokens": [number]} for number in range(100_000)], torch.randn(6 * width, width // 2)
for _, batch in batches(data):
    if "copy" in sys.argv:
        lookup = table.to(device, copy=True)  # FAULT copy
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if "histograms" in sys.argv:
        counts = [weight.detach().sort().values.histc(64).tolist() for weight in model.parameters()]  # FAULT histograms
    logged = loss.item()
    if "gc" in sys.argv:
        gc.collect()  # FAULT gc
    if "empty_cache" in sys.argv:
        torch.cuda.empty_cache()  # FAULT empty_cache
