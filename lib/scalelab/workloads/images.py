"""Labelled images: the shipped Fashion-MNIST sample, CIFAR-10, or a folder of class folders."""

import random
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import TensorDataset

from scalelab.errors import BadInput
from scalelab.results import paths
from scalelab.results.arguments import absolute
from scalelab.workloads import vision

NAMED = ("fashion-mnist", "cifar10")
SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
FOLDER_SIDE = 32
# Every worker holds the images as floats. These caps keep that near 150 MB, whatever the source.
MAX_TRAIN = 10_000
MAX_TEST = 2_000

Labelled = list[tuple[Path, int]]  # files, each with its class
Split = tuple[Tensor, Tensor]  # uint8 images with channels first, and labels


class Images(NamedTuple):
    train: TensorDataset  # pixels in -1..1
    test: TensorDataset


def checked(data: str) -> str:
    """A name, or a folder's absolute path, that can be read."""
    if data == "cifar10":
        vision.require(data)
    if data in NAMED:
        return data
    list_folder(data)
    return absolute(data)


@lru_cache(maxsize=1)
def load_images(data: str) -> Images:
    if data == "fashion-mnist":
        splits = map(_fashion_mnist, ("train", "test"))
    elif data == "cifar10":
        splits = map(_cifar10, (True, False), (MAX_TRAIN, MAX_TEST))
    else:
        splits = map(_read_all, list_folder(data))
    return Images(*(TensorDataset(x.float().div_(127.5).sub_(1), y.long()) for x, y in splits))


def _fashion_mnist(split: str) -> Split:
    with np.load(paths.FASHION_MNIST) as arrays:
        return torch.from_numpy(arrays[f"{split}_images"])[:, None], torch.from_numpy(arrays[f"{split}_labels"])


def _cifar10(train: bool, count: int) -> Split:
    from torchvision.datasets import CIFAR10

    try:
        cifar = CIFAR10(paths.DOWNLOADS, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise BadInput(
            f"CIFAR-10 could not be downloaded ({error}). Put cifar-10-python.tar.gz into {paths.DOWNLOADS}, "
            "or use fashion-mnist, which needs no network."
        ) from error
    return torch.from_numpy(cifar.data[:count]).permute(0, 3, 1, 2).contiguous(), torch.tensor(cifar.targets[:count])


def list_folder(data: str) -> tuple[Labelled, Labelled]:
    """The training and test files of a folder, with labels. Without a test folder, a sixth is held out."""
    root = Path(data).expanduser()
    if not root.is_dir():
        raise BadInput(f"{data!r} is neither {' nor '.join(NAMED)} nor a folder.")
    parts = {folder.name.lower(): folder for folder in subfolders(root)}
    train_root = parts.get("train", root)
    held_out = next((parts[name] for name in ("test", "val", "valid", "validation") if name in parts), None)
    names = [folder.name for folder in subfolders(train_root) if image_files(folder)]
    if len(names) < 2:
        raise BadInput(f"{train_root} needs at least two class folders with images in them, and has {len(names)}.")

    def labelled(parent: Path) -> Labelled:
        files = [(file, label) for label, name in enumerate(names) for file in image_files(parent / name)]
        random.Random(0).shuffle(files)
        return files

    train = labelled(train_root)
    test = labelled(held_out) if held_out and "train" in parts else []
    if not test:
        cut = max(1, len(train) // 6)
        test = train[:cut]
        train = train[cut:]
    return train[:MAX_TRAIN], test[:MAX_TEST]


def _read_all(files: Labelled) -> Split:
    return torch.stack([read_image(file, FOLDER_SIDE) for file, _ in files]), torch.tensor([y for _, y in files])


def read_image(file: Path, side: int) -> Tensor:
    """The centre square of an image file, as uint8 RGB."""
    try:
        with Image.open(file) as image:
            image.draft("RGB", (side, side))
            square = ImageOps.fit(image.convert("RGB"), (side, side))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BadInput(f"{file} cannot be read as an image ({error}). Repair or remove it.") from error
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def image_files(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.suffix.lower() in SUFFIXES and not entry.is_dir()]


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, less what file managers leave there, with frame2 before frame10."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise BadInput(f"{folder} cannot be read: {error.strerror}.") from error
    return sorted(entries, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name))
