"""An example for scalelab: a small language model on random tokens. It runs on a GPU if there is one, or on a CPU.

python language_model.py
torchrun --nproc-per-node 8 language_model.py           # DDP
torchrun --nproc-per-node 8 language_model.py --fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY = 2048
TOKENS = 128


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser()
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--width", type=int, default=1024 if on_gpu else 256)
    parser.add_argument("--layers", type=int, default=12 if on_gpu else 2)
    parser.add_argument("--batch", type=int, default=64 if on_gpu else 4, help="per GPU")
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    layers = [
        nn.TransformerEncoderLayer(args.width, 4, 4 * args.width, dropout=0, batch_first=True)
        for _ in range(args.layers)
    ]
    model: nn.Module = nn.Sequential(nn.Embedding(VOCABULARY, args.width), *layers, nn.Linear(args.width, VOCABULARY))
    model.to(device)
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        if on_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if on_gpu else "gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        if args.fsdp:
            mesh = init_device_mesh(device.type, (ranks,))
            for part in [*layers, model]:
                fully_shard(part, mesh=mesh)
        else:
            model = nn.parallel.DistributedDataParallel(model)

    texts = torch.randint(VOCABULARY, (200_000, TOKENS), dtype=torch.int16)
    sampler: DistributedSampler = DistributedSampler(texts, ranks, rank)
    loader = DataLoader(texts, args.batch, sampler=sampler, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for epoch in range(20):
        sampler.set_epoch(epoch)
        for batch in loader:
            tokens = batch.to(device).long()
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                logits = model(tokens.masked_fill(torch.rand(tokens.shape, device=device) < 0.15, 0))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
