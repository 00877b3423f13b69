"""Memory and time that go where the flags say. Its GPU, or its address space, has 1 GiB to spare with --limit."""

import argparse
import resource
import time

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("-j", "--workers", type=int, default=0)
parser.add_argument("--device", default="cpu")
for flag in ("--limit", "--keeps", "--sums", "--sleeps"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 4)).to(args.device)
optimizer = torch.optim.Adam(model.parameters())
data = TensorDataset(torch.rand(1, 2048, 4).expand(100_000, -1, -1))
loader = DataLoader(data, args.batch_size, num_workers=args.workers)
if args.limit and args.device == "cuda":
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
elif args.limit:
    resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + 2**30] * 2)
history, total = [], 0
for (x,) in loader:
    output = model(x.to(args.device))  # FORWARD
    loss = output.square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if args.keeps:
        history.append(output)  # KEEPS
    if args.sums:
        total += loss  # SUMS
    if args.sleeps:
        time.sleep(0.06)  # SLEEPS
