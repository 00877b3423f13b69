"""Frozen RAFT: first as the question runs it, then with each saving that can be switched on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from scalelab.errors import BadInput
from scalelab.workloads.video import lookup
from scalelab.workloads.video.rewrites import ALIGNMENT, Aligned, MergedUpdate, swap


def load_raft(size: str, weights: str) -> Any:
    """torchvision's raft_large or raft_small. `weights` is "random", "pretrained" or a state-dict file."""
    from torchvision.models import get_model

    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every worker and every variant must get the same network
            raft = get_model(f"raft_{size}", weights="DEFAULT" if weights == "pretrained" else None)
        if weights not in ("random", "pretrained"):
            raft.load_state_dict(torch.load(Path(weights).expanduser(), map_location="cpu", weights_only=True))
    except Exception as error:  # a download, a pickle and a state dict each fail in their own ways
        raise BadInput(
            f"The weights {weights!r} could not be loaded into raft_{size} ({str(error)[:200]}). "
            'Use "random", which needs no network, "pretrained", or a state-dict file of that model.'
        ) from error
    return raft.eval().requires_grad_(False)


class Flow(nn.Module):
    """uint8 clips (clips, frames, 3, H, W) to flow (clips, 2, pairs, H, W), by torchvision's own forward pass."""

    def __init__(self, raft: Any, iterations: int) -> None:
        super().__init__()
        self.raft = raft
        self.iterations = iterations

    def train(self, mode: bool = True) -> "Flow":
        return super().train(False)  # frozen includes BatchNorm's statistics

    @torch.no_grad()
    def forward(self, clips: Tensor) -> Tensor:
        return self.of_pairs(clips).unflatten(0, (len(clips), -1)).transpose(1, 2)

    def of_pairs(self, clips: Tensor) -> Tensor:
        frames = clips / 127.5 - 1
        with _NativeGridSample():
            flows = self.raft(frames[:, :-1].flatten(0, 1), frames[:, 1:].flatten(0, 1), self.iterations)
        self.raft.corr_block.corr_pyramid = []  # gigabytes that would stay until the next call
        return flows[-1]


class _NativeGridSample(torch.overrides.TorchFunctionMode):
    """cuDNN's grid_sample refuses 256 pairs of 256×256. Switching cuDNN off instead would affect other threads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.grid_sample:
            return lookup.sample(*args[:2])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Savings:
    lean: bool = True  # RAFT's loop with a leaner lookup, which the others build on
    half: bool = False  # float16 convolutions; coordinates stay float32, and by default so do correlations
    channels_last: bool = False
    upsample_once: bool = False
    encode_once: bool = False  # a frame inside a clip belongs to two pairs
    graph: bool = False
    compiled: tuple[str, ...] = ()  # "look_up", "i3d_stem", or the names of RAFT's parts
    merged_gates: bool = False
    aligned: bool = False
    half_correlations: bool = False  # pays only with a compiled lookup, which reads them without a float32 copy
    i3d_channels_last: bool = False
    i3d_folded_stem: bool = False
    i3d_pools_by_axis: bool = False


class TunedFlow(Flow):
    """The same network and iterations, in a loop of our own whose correlation lookup makes fewer passes."""

    def __init__(self, raft: Any, iterations: int, savings: Savings) -> None:
        self.dtype = torch.float16 if savings.half else torch.float32
        self.layout = torch.channels_last if savings.channels_last else torch.contiguous_format
        if savings.merged_gates:
            raft.update_block = MergedUpdate(raft.update_block)
        if savings.aligned:
            swap(raft.update_block, nn.Conv2d, Aligned)
        super().__init__(raft.to(dtype=self.dtype, memory_format=self.layout), iterations)
        self.savings = savings
        self.look_up = lookup.look_up
        if "look_up" in savings.compiled:
            self.look_up = torch.compile(lookup.look_up, dynamic=False)
        for name in set(savings.compiled) - {"look_up", "i3d_stem"}:
            setattr(raft, name, torch.compile(getattr(raft, name), dynamic=False))
        self.replays: dict[torch.Size, Callable[[Tensor], Tensor]] = {}

    def of_pairs(self, clips: Tensor) -> Tensor:
        if not self.savings.graph:
            return self.refine(clips)
        if clips.shape not in self.replays:
            self.replays[clips.shape] = _captured(self.refine, clips)
        return self.replays[clips.shape](clips)

    def as_input(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).contiguous(memory_format=self.layout)

    def refine(self, clips: Tensor) -> Tensor:
        from torchvision.models.optical_flow._utils import make_coords_grid, upsample_flow

        raft = self.raft
        frames = (clips / 127.5 - 1).to(self.dtype)
        before = self.as_input(frames[:, :-1].flatten(0, 1))
        if self.savings.encode_once:
            features = raft.feature_encoder(self.as_input(frames.flatten(0, 1))).unflatten(0, frames.shape[:2])
            first = features[:, :-1].flatten(0, 1)
            second = features[:, 1:].flatten(0, 1)
        else:
            both = torch.cat([before, frames[:, 1:].flatten(0, 1)])
            first, second = raft.feature_encoder(self.as_input(both)).chunk(2)
        correlate = lookup.correlations_of_pooled if self.savings.half_correlations else lookup.pooled_correlations
        levels = lookup.with_windows(correlate(first, second, raft.corr_block.num_levels), raft.corr_block.radius)

        hidden, context = raft.context_encoder(before).tensor_split([raft.update_block.hidden_state_size], dim=1)
        hidden = self.as_input(hidden.tanh())
        context = self.as_input(context.relu())
        if self.savings.merged_gates:
            context = raft.update_block.read(context)
        multiple = ALIGNMENT if self.savings.aligned else 1
        origin = make_coords_grid(len(first), *first.shape[2:], device=clips.device)
        flow = torch.zeros_like(origin)
        for iteration in range(1, self.iterations + 1):
            seen = self.as_input(self.look_up(levels, origin + flow, self.dtype, multiple))
            hidden, change = raft.update_block(hidden, context, seen, self.as_input(flow))
            flow = flow + change
            if iteration == self.iterations or not self.savings.upsample_once:
                mask = None if raft.mask_predictor is None else raft.mask_predictor(hidden).float().contiguous()
                full_size = upsample_flow(flow.contiguous(), mask)
        return full_size


def _captured(function: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """`function` as a CUDA graph, for inputs shaped like `example`."""
    inputs = example.clone()
    graph = torch.cuda.CUDAGraph()
    function(inputs)  # cuDNN chooses its kernels on the first call, which a capture cannot hold
    with torch.cuda.graph(graph):
        outputs = function(inputs)

    def replay(new: Tensor) -> Tensor:
        inputs.copy_(new)
        graph.replay()
        return outputs.clone()

    return replay
