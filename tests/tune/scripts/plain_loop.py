"""The same four faults in a loop of one's own."""

import math
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

ACCUMULATION_STEPS = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).view(len(x), -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(16)
        scores = scores.masked_fill(mask[:, None, None] == 0, float("-inf"))
        weights = self.dropout(scores.softmax(dim=-1))
        return x + (weights @ v).transpose(1, 2).flatten(2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(32, 2)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False)
        return self.head(x[:, 0])


device = "cuda" if torch.cuda.is_available() and "cpu" not in sys.argv else "cpu"
masks = (torch.arange(128) < torch.randint(4, 40, (960, 1))).long()
loader = DataLoader(TensorDataset(torch.randint(1, 50, (960, 128)) * masks, masks, masks[:, 20]), 4, shuffle=True)
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(10_000):
    for number, batch in enumerate(loader, 1):
        ids, mask, label = (each.to(device) for each in batch)
        loss = nn.functional.cross_entropy(model(ids, mask), label) / ACCUMULATION_STEPS
        loss.backward()
        if number % ACCUMULATION_STEPS == 0:
            optimizer.step()
            optimizer.zero_grad()
