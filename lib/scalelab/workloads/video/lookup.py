"""RAFT's correlation pyramid, and the lookup in it, in fewer passes over memory than torchvision's."""

import torch
from torch import Tensor
from torch.nn import functional

Level = tuple[Tensor, Tensor, Tensor]  # its correlations, its window and its scale


def sample(volume: Tensor, grid: Tensor) -> Tensor:
    return torch.grid_sampler_2d(volume, grid, 0, 0, True)  # bilinear, zeros outside, corners aligned


def pooled_correlations(first: Tensor, second: Tensor, levels: int) -> list[Tensor]:
    """Correlate every pixel with every pixel in float32, and average that down to the smaller levels."""
    _, channels, height, width = first.shape
    volume = (first.float().flatten(2).mT @ second.float().flatten(2)).div_(channels**0.5)
    pyramid = [volume.view(-1, 1, height, width)]
    for _ in range(levels - 1):
        pyramid.append(functional.avg_pool2d(pyramid[-1], 2))
    return pyramid


def correlations_of_pooled(first: Tensor, second: Tensor, levels: int) -> list[Tensor]:
    """The same pyramid in the features' own precision. Averaging is linear, so it can come first, where it is cheap."""
    queries = first.flatten(2).mT / first.shape[1] ** 0.5
    pyramid = []
    for level in range(levels):
        second = functional.avg_pool2d(second, 2) if level else second
        pyramid.append((queries @ second.flatten(2)).view(-1, 1, *second.shape[2:]))
    return pyramid


def with_windows(pyramid: list[Tensor], radius: int) -> list[Level]:
    offsets = torch.arange(-radius, radius + 1, device=pyramid[0].device, dtype=torch.float32)
    window = torch.stack(torch.meshgrid(offsets, offsets, indexing="ij"), dim=-1)
    # grid_sample counts from -1 to 1. Scaling the small window once saves three passes over every large grid.
    scales = [torch.stack([offsets.new_full((), 2 / (n - 1)) for n in level.shape[:1:-1]]) for level in pyramid]
    windows = [window * scale - 1 for scale in scales]
    scales = [scale / 2**level for level, scale in enumerate(scales)]
    return list(zip(pyramid, windows, scales, strict=True))


def look_up(levels: list[Level], positions: Tensor, dtype: torch.dtype, multiple: int) -> Tensor:
    """The correlations in a window around each position, then zeros up to a `multiple` of channels."""
    pairs, _, height, width = positions.shape
    centres = positions.permute(0, 2, 3, 1).reshape(-1, 1, 1, 2)
    parts = [
        sample(level.float(), torch.addcmul(window, centres, scale)).view(pairs, height, width, -1).to(dtype)
        for level, window, scale in levels
    ]
    missing = -len(parts) * parts[0].shape[-1] % multiple
    if missing:
        parts.append(parts[0].new_zeros(pairs, height, width, missing))
    return torch.cat(parts, dim=-1).permute(0, 3, 1, 2)
