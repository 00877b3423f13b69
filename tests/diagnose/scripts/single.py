"""One process. It can crash, hang or end at a step, never step, or wrap its model in nn.DataParallel."""

import argparse
import itertools
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--fate", choices=["crash", "hang", "end", "never-backward", "never-update"])
parser.add_argument("--at", type=int, default=3)
parser.add_argument("--read-s", type=float, default=0)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--replicas", type=lambda text: [int(each) for each in text.split(",")])
args = parser.parse_args()


def collate(rows):
    time.sleep(args.read_s)
    return {"x": torch.stack(rows)}


def wait_for_ever():
    time.sleep(1e6)


def deep_in_a_framework(levels):
    return deep_in_a_framework(levels - 1) if levels else wait_for_ever()


device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.DataParallel(nn.Linear(8, 1).to(device), args.replicas or ([0] if device == "cuda" else None))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(torch.randn(4000, 8), 4, collate_fn=collate, num_workers=args.workers)
print("the script's own words")
for step, batch in enumerate(batch for _ in itertools.count() for batch in loader):
    if step == args.at and args.fate == "end":
        break
    if step == args.at and args.fate == "crash":
        raise ValueError("a bad label")
    if step == args.at and args.fate == "hang":
        deep_in_a_framework(60)
    loss = model(batch.pop("x").to(device)).square().mean()
    if args.fate != "never-backward":
        loss.backward()
    if args.fate not in ("never-backward", "never-update"):
        optimizer.step()
        optimizer.zero_grad()
