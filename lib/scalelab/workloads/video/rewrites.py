"""Layers of RAFT and I3D that compute the same as before, in shapes that a GPU runs faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ALIGNMENT = 8  # tensor cores take 16-bit channels in groups of this many


def swap(model: nn.Module, kind: type[nn.Module], rewrite: Callable[[Any], nn.Module]) -> None:
    """Replace every layer of a kind."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, kind):
            model.set_submodule(name, rewrite(layer))


def _frozen(like: Any, weight: Tensor, bias: Tensor | None) -> nn.Conv2d:
    made = nn.Conv2d(weight.shape[1], len(weight), like.kernel_size, like.stride, like.padding, device="meta")
    made.weight = nn.Parameter(weight.clone(), requires_grad=False)
    made.bias = None if bias is None else nn.Parameter(bias.clone(), requires_grad=False)
    return made


class Aligned(nn.Module):
    """A frozen convolution, with zeros up to whole groups of channels. RAFT has layers of 2, 126 and 324."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.outputs = layer.out_channels
        more_in = -layer.weight.shape[1] % ALIGNMENT
        more_out = -self.outputs % ALIGNMENT
        bias = None if layer.bias is None else functional.pad(layer.bias, (0, more_out))
        self.layer = _frozen(layer, functional.pad(layer.weight, (0, 0, 0, 0, 0, more_in, 0, more_out)), bias)

    def forward(self, features: Tensor) -> Tensor:
        missing = self.layer.in_channels - features.shape[1]
        if missing:
            features = functional.pad(features, (0, 0, 0, 0, 0, missing))
        return self.layer(features)[:, : self.outputs]


class _MergedGru(nn.Module):
    """torchvision's ConvGRU reads the hidden state, the context and the motion, in that order, three times."""

    def __init__(self, gru: Any, motion_channels: int) -> None:
        super().__init__()
        layers = (gru.convz, gru.convr, gru.convq)
        self.size = gru.convz.out_channels
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        of_hidden, of_context, of_motion = weight.tensor_split([self.size, -motion_channels], dim=1)
        gates, candidate = torch.cat([of_hidden, of_motion], dim=1).split(2 * self.size)
        self.of_context = _frozen(gru.convz, of_context, bias)
        self.gates = _frozen(gru.convz, gates, None)
        self.candidate = _frozen(gru.convq, candidate, None)

    def forward(self, hidden: Tensor, from_context: Tensor, motion: Tensor) -> Tensor:
        for_gates, for_candidate = from_context.split(2 * self.size, dim=1)
        update, reset = (self.gates(torch.cat([hidden, motion], dim=1)) + for_gates).sigmoid().chunk(2, dim=1)
        candidate = (self.candidate(torch.cat([reset * hidden, motion], dim=1)) + for_candidate).tanh()
        return (1 - update) * hidden + update * candidate


class MergedUpdate(nn.Module):
    """RAFT's update block with one convolution for both gates. The context never changes, so it is convolved once."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.motion_encoder = block.motion_encoder
        self.flow_head = block.flow_head
        self.hidden_state_size = block.hidden_state_size
        motion_channels = block.motion_encoder.out_channels
        self.grus: Any = nn.ModuleList(_MergedGru(gru, motion_channels) for gru in block.recurrent_block.children())

    def read(self, context: Tensor) -> list[Tensor]:
        """What `forward` takes in place of the context."""
        return [gru.of_context(context) for gru in self.grus]

    def forward(self, hidden: Tensor, context: list[Tensor], seen: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
        motion = self.motion_encoder(flow, seen)
        for gru, from_context in zip(self.grus, context, strict=True):
            hidden = gru(hidden, from_context, motion)
        return hidden, self.flow_head(hidden)


def _fold(volume: Tensor) -> Tensor:
    """Every block of 2 × 2 × 2 becomes channels."""
    count, channels, *sides = volume.shape
    blocks = volume.reshape(count, channels, *(n for side in sides for n in (side // 2, 2)))
    return blocks.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).permute(0, 4, 1, 2, 3)


class FoldedStem(nn.Module):
    """I3D's first convolution, 7³ at stride 2 on 2 channels, as 4³ at stride 1 on 16. It trains the same weights."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = layer.weight

    def forward(self, flow: Tensor) -> Tensor:
        margins = [n for side in flow.shape[:1:-1] for n in (4, 2 + side % 2)]
        return functional.conv3d(_fold(functional.pad(flow, margins)), _fold(functional.pad(self.weight, (1, 0) * 3)))


class PoolByAxis(nn.Module):
    """A 3D max pool as a 2D one over space and another over time, for which torch has faster kernels."""

    def __init__(self, pool: nn.MaxPool3d) -> None:
        super().__init__()
        sizes: Any = [n if isinstance(n, tuple) else (n,) * 3 for n in (pool.kernel_size, pool.stride, pool.padding)]
        kernel, stride, padding = sizes
        self.space = nn.MaxPool2d(kernel[1:], stride[1:], padding[1:], ceil_mode=pool.ceil_mode)
        self.time = nn.MaxPool2d((kernel[0], 1), (stride[0], 1), (padding[0], 0), ceil_mode=pool.ceil_mode)
        self.over_time = (kernel[0], stride[0]) != (1, 1)

    def forward(self, features: Tensor) -> Tensor:
        frames = self.space(features.transpose(1, 2).flatten(0, 1))
        pooled = frames.unflatten(0, (len(features), -1)).transpose(1, 2)
        return self.time(pooled.flatten(3)).unflatten(3, pooled.shape[3:]) if self.over_time else pooled
