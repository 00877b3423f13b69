"""An example for scalelab: a small training script whose data loading is slow. It runs on CPUs.

    python train.py
    torchrun --nproc-per-node 2 train.py
    torchrun --nproc-per-node 2 train.py --loader-workers 2    # the cure

The ranks split one global batch. Fetching a batch takes as long whatever its size, so a second rank saves no loading.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

GLOBAL_BATCH = 64
REQUEST_S = 0.06


class RemoteImages(Dataset):
    """Random images. A sleep stands in for one request to a slow file server for each batch."""

    def __len__(self) -> int:
        return 50_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(index)), index % 10

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, int]]:
        time.sleep(REQUEST_S)
        return [self[index] for index in indices]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--loader-workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model: nn.Module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        model = nn.parallel.DistributedDataParallel(model)

    images = RemoteImages()
    sampler: DistributedSampler = DistributedSampler(images, ranks, rank)
    loader = DataLoader(
        images,
        GLOBAL_BATCH // ranks,
        sampler=sampler,
        num_workers=args.loader_workers,
        persistent_workers=args.loader_workers > 0,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
