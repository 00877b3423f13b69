"""The video pipeline: frozen RAFT turns clips into flow, and I3D learns to classify the flow."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from scalelab.errors import BadInput
from scalelab.workloads import vision
from scalelab.workloads.recipe import Workload
from scalelab.workloads.video.clips import CLASSES, FrameFolders, MovingImages
from scalelab.workloads.video.i3d import STEM, STEM_LAYERS, flow_i3d
from scalelab.workloads.video.raft import Flow, Savings, TunedFlow, load_raft
from scalelab.workloads.video.rewrites import FoldedStem, PoolByAxis, swap

CACHE_DTYPE = torch.float16


@dataclass(frozen=True)
class Video:
    data: str  # the images to set in motion
    frames_folder: str | None  # or the user's own clips
    pairs: int  # per clip
    side: int
    raft: str
    weights: str
    iterations: int
    i3d_width: int = STEM

    def __post_init__(self) -> None:
        vision.require("raft-split")
        if self.weights not in ("random", "pretrained") and not Path(self.weights).expanduser().is_file():
            raise BadInput(f'weights is "random", "pretrained" or a state-dict file, and not {self.weights!r}.')
        if not isinstance(self.data, str):
            raise BadInput("Clips are made from a named data set or a folder. For your own data set, set `mine`.")
        if self.frames_folder:
            self.clips()  # refuses a folder without a clip that is long enough

    def clips(self) -> Any:
        if self.frames_folder:
            return FrameFolders(self.frames_folder, self.pairs + 1, self.side)
        return MovingImages(self.data, self.pairs + 1, self.side)

    def first_clips(self, count: int) -> tuple[Tensor, Tensor]:
        clips = self.clips()
        # The stride spreads a few clips over the classes.
        return torch.utils.data.default_collate([clips[index * 37 % len(clips)] for index in range(count)])

    def flow(self, savings: Savings | None = None) -> Flow:
        raft = load_raft(self.raft, self.weights)
        return TunedFlow(raft, self.iterations, savings) if savings else Flow(raft, self.iterations)

    def classifier(self, savings: Savings | None = None) -> nn.Module:
        return FlowClassifier(savings, self.i3d_width)

    def raft_alone(self) -> Workload:
        """A sample is one frame pair."""
        single = replace(self, pairs=1)
        return Workload(f"raft_{self.raft}", single.flow, single.clips)

    def pipeline(self, **savings: Any) -> Workload:
        """RAFT and then I3D, with these `Savings`."""
        name = f"raft_{self.raft} + i3d"
        chosen = Savings(**savings) if savings else None
        return Workload(name, lambda: nn.Sequential(self.flow(chosen), self.classifier(chosen)), self.clips)

    def cached_flow(self, count: int, device: str) -> Workload:
        """I3D alone, on flow that RAFT computed beforehand and that waits in host memory: every epoch but the first."""

        def data() -> TensorDataset:
            flow = self.flow().to(device)
            clips, labels = self.first_clips(count)
            flows = [flow(clip[None].to(device)).to("cpu", CACHE_DTYPE) for clip in clips]
            return TensorDataset(torch.cat(flows), labels)

        return Workload("i3d on cached flow", self.classifier, data)

    def flow_error(self, device: str, batch: int = 2, **savings: Any) -> dict[str, float]:
        """Endpoint error against torchvision's float32 flow on two clips. Without savings, that of the cache.

        With the `batch` that was timed, the same kernels run, and nothing is compiled again.
        """
        clips = self.first_clips(batch)[0].to(device)
        reference = self.flow().to(device)(clips[:2])
        other = self.flow(Savings(**savings)).to(device)(clips)[:2] if savings else reference.to(CACHE_DTYPE)
        errors = (other - reference).norm(dim=1)
        flow_px = reference.norm(dim=1).mean().item()
        return {"flow_error_px": errors.mean().item(), "worst_flow_error_px": errors.max().item(), "flow_px": flow_px}


class FlowClassifier(nn.Module):
    """I3D, in mixed precision on a GPU."""

    def __init__(self, savings: Savings | None = None, width: int = STEM) -> None:
        super().__init__()
        i3d: Any = flow_i3d(CLASSES, width)
        savings = savings or Savings()
        if savings.i3d_folded_stem:
            i3d[0][0] = FoldedStem(i3d[0][0])
        if savings.i3d_pools_by_axis:
            swap(i3d, nn.MaxPool3d, PoolByAxis)
        if savings.i3d_channels_last:
            i3d.to(memory_format=torch.channels_last_3d)
        if "i3d_stem" in savings.compiled:  # it has the largest activations. Compiling the rest too was slower.
            stem: Any = torch.compile(i3d[:STEM_LAYERS], dynamic=False)
            i3d = nn.Sequential(stem, *i3d[STEM_LAYERS:])
        self.i3d = i3d

    def forward(self, flow: Tensor) -> Tensor:
        if not flow.is_cuda:
            return self.i3d(flow.float())
        # bfloat16 needs no loss scaling. GPUs before Ampere get float16, which is good for timing only.
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(flow.device)[0] >= 8 else torch.float16
        with torch.autocast("cuda", dtype):
            return self.i3d(flow).float()
