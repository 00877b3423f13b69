"""Video clips: real images in labelled motion, or the user's folders of frames."""

import itertools
import random
from pathlib import Path

import torch
from torch import Tensor

from scalelab.errors import BadInput
from scalelab.workloads.images import image_files, load_images, read_image, subfolders

# Pixels per frame, to the right and down. A clip's class is its place in this list.
MOTIONS = list(itertools.product([-5, -4, -3, -2, -1, 1, 2, 3, 4, 5], repeat=2))
CLASSES = len(MOTIONS)


class MovingImages(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Mosaics of 16 images that slide at a steady speed and wrap around. A clip is uint8 (frames, 3, side, side)."""

    def __init__(self, data: str, frames: int, side: int) -> None:
        self.images = load_images(data).train
        self.frames = frames
        self.side = side

    def __len__(self) -> int:
        return 10 * CLASSES

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        from torchvision.utils import make_grid

        tiles, _ = self.images[random.Random(index).choices(range(len(self.images)), k=16)]
        mosaic = torch.nn.functional.interpolate(make_grid(tiles, nrow=4, padding=0)[None], self.side, mode="bilinear")
        picture = mosaic[0].add(1).mul(127.5).round().byte()
        right, down = MOTIONS[index % CLASSES]
        frames = [picture.roll((down * frame, right * frame), dims=(1, 2)) for frame in range(self.frames)]
        return torch.stack(frames), index % CLASSES


class FrameFolders(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """The first frames of FOLDER/CLASS/CLIP, or of FOLDER/CLIP with a class per clip. Short clips are passed over."""

    def __init__(self, folder: str, frames: int, side: int) -> None:
        root = Path(folder).expanduser()
        if not root.is_dir():
            raise BadInput(f"{folder!r} is not a folder.")
        listed = [
            (image_files(clip), label % CLASSES)
            for label, parent in enumerate(subfolders(root) or [root])
            for clip in subfolders(parent) or [parent]
        ]
        self.side = side
        self.clips = [(files[:frames], label) for files, label in listed if len(files) >= frames]
        if not self.clips:
            longest = max(len(files) for files, _ in listed)
            raise BadInput(
                f"No clip in {folder} has the {frames} frames that {frames - 1} pairs need; the longest has {longest}. "
                "A clip is a folder of image files."
            )

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        files, label = self.clips[index]
        return torch.stack([read_image(file, self.side) for file in files]), label
