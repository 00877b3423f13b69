"""A loader-bound workload: every sample is cropped out of a large JPEG picture, as R-CNN training does."""

import io
import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from scalelab.workloads.images import load_images, mosaic
from scalelab.workloads.models import MODELS
from scalelab.workloads.recipe import Workload, workload

PICTURES, TILES_PER_ROW, TILE_SIDE, REGION_SIDE = 32, 4, 80, 32


class Regions(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Each item decodes a picture, cuts out a loose box around one object and resizes it."""

    def __init__(self, data: str) -> None:
        images = load_images(data).train
        self.jpegs, self.labels = [], []
        for picture in range(PICTURES):
            picks = random.Random(picture).choices(range(len(images)), k=TILES_PER_ROW**2)
            pixels = mosaic(images, picks, TILES_PER_ROW * TILE_SIDE).permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
            self.jpegs.append(file.getvalue())
            self.labels += images.tensors[1][picks].tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture, tile = divmod(index, TILES_PER_ROW**2)
        top, left = (TILE_SIDE * place + random.randint(-4, 4) for place in divmod(tile, TILES_PER_ROW))
        box = Image.open(io.BytesIO(self.jpegs[picture])).crop((left, top, left + TILE_SIDE, top + TILE_SIDE))
        pixels = np.asarray(box.resize((REGION_SIDE, REGION_SIDE)), dtype=np.float32) / 127.5 - 1
        return torch.from_numpy(pixels).permute(2, 0, 1), self.labels[index]


def cropped_regions(model: Any, data: str) -> Workload:
    """A built-in model or a module, on 3 × 32 × 32 regions that are cropped out of pictures made of `data`."""
    found = workload(model, data)
    if isinstance(model, str):
        found = replace(found, model=lambda: MODELS[model]((3, REGION_SIDE, REGION_SIDE), load_images(data).classes))
    return replace(found, name=f"{found.name} on cropped regions", data=lambda: Regions(data), test=None)
