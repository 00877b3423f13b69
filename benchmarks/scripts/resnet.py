"""ResNet-18 on a GPU, with mixed precision and images that are resized as they are loaded.

It uses DDP under torchrun, and nn.DataParallel if --replicas lists devices, such as 0,0 or 0,1.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torchvision
from common import batches
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--ddp", choices=["nccl", "gloo"])
parser.add_argument("--replicas", type=lambda text: [int(each) for each in text.split(",")])
parser.add_argument("--loaders", type=int, default=0)
parser.add_argument("--compile", action="store_true")
parser.add_argument("--hold", type=float, default=0, help="a share of the card's memory to take up")
args, _ = parser.parse_known_args()


class Images(Dataset):
    def __len__(self) -> int:
        return 200_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(index))
        return nn.functional.interpolate(image, 96, mode="bilinear")[0], index % 10


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if args.ddp else 0)
model, data, sampler = torchvision.models.resnet18(num_classes=10).cuda(), Images(), None
if args.ddp:
    dist.init_process_group(args.ddp)
    model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
    args.hold /= dist.get_world_size()
elif args.replicas:
    model = nn.DataParallel(model, args.replicas)
if args.compile:
    model = torch.compile(model)
held = torch.empty(int(args.hold * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), torch.amp.GradScaler()
for _, (images, labels) in batches(DataLoader(data, 128, sampler=sampler, num_workers=args.loaders, pin_memory=True)):
    with torch.autocast("cuda"):
        loss = nn.functional.cross_entropy(model(images.cuda(non_blocking=True)), labels.cuda(non_blocking=True))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
