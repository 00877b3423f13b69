"""A script over two files, with no seeds, random augmentation and dropout, and faults that can be patched."""

import argparse
import os
from pathlib import Path

import torch
from parts.loop import Noisy, one_epoch
from torch import nn
from torch.utils.data import DataLoader


def main(rank, args):
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 1), nn.Sigmoid())
    if args.spawn:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(Noisy(), args.batch, shuffle=True)
    for _ in range(args.epochs):
        one_epoch(model, optimizer, loader)
        Path(__file__).with_name("weights.pt").write_text("spoilt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=100_000)
    parser.add_argument("--spawn", action="store_true")
    parser.add_argument("--token")
    given = parser.parse_args()
    torch.multiprocessing.spawn(main, (given,), 2) if given.spawn else main(0, given)
