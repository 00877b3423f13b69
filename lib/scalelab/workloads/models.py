"""Image classifiers, from tiny operations to large ones."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from scalelab.errors import BadInput
from scalelab.results.arguments import refuse_unknown
from scalelab.workloads.batches import as_tensors
from scalelab.workloads.images import MAX_TRAIN

Shape = tuple[int, ...]  # channels, height, width


def mlp(shape: Shape, classes: int, width: int = 128, depth: int = 1) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in [math.prod(shape)] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def deep_mlp(shape: Shape, classes: int, width: int = 64) -> nn.Module:
    """Many narrow layers, so that at a small batch nearly all of the time goes to Python."""
    layers: list[nn.Module] = [nn.Flatten(), nn.Linear(math.prod(shape), width)]
    for _ in range(16):
        layers += [nn.Linear(width, width, bias=False), nn.LayerNorm(width, elementwise_affine=False), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(shape[0], 32), (32, 64), (64, 128)]:
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * (shape[1] // 8) * (shape[2] // 8), classes))


def tiny_cnn(shape: Shape, classes: int) -> nn.Module:
    """Cheap enough to be trained a hundred times on one core. Without BatchNorm, a split batch computes the same."""
    return nn.Sequential(
        nn.Conv2d(shape[0], 16, 4, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * math.prod((n // 4 + 1) // 2 for n in shape[1:]), classes),
    )


class Transformer(nn.Module):
    """It reads an image as 16 patches."""

    def __init__(self, shape: Shape, classes: int, width: int = 128, depth: int = 4) -> None:
        super().__init__()
        patch = shape[1] // 4, shape[2] // 4
        self.embedding = nn.Conv2d(shape[0], width, patch, stride=patch)
        self.positions = nn.Parameter(0.02 * torch.randn(shape[1] // patch[0] * (shape[2] // patch[1]), width))
        heads = math.gcd(width, max(2, width // 64))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embedding(images).flatten(2).mT + self.positions
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(tokens.mean(1))


def resnet18(shape: Shape, classes: int) -> nn.Module:
    from torchvision import models

    model = models.resnet18(num_classes=classes)
    # The usual stem for small images: the ImageNet one would leave 8×8 pixels to the first block.
    model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


def mobilenet(shape: Shape, classes: int) -> nn.Module:
    from torchvision import models

    model = models.mobilenet_v2(num_classes=classes)
    model.features[0][0] = nn.Conv2d(shape[0], 32, 3, padding=1, bias=False)
    return model


MODELS: dict[str, Any] = {
    each.__name__.lower().replace("_", "-"): each
    for each in (mlp, deep_mlp, tiny_cnn, cnn, Transformer, resnet18, mobilenet)
}


def built_in(model: str, data: Callable[[], Any], collate: Any, sizes: dict[str, int]) -> Callable[[], nn.Module]:
    """Builds one of MODELS for the shape and the classes of the data."""
    refuse_unknown([model], list(MODELS), "scalelab", "built-in model")
    refuse_unknown(sizes, list(inspect.signature(MODELS[model]).parameters)[2:] or ["none"], model, "size")

    def build() -> nn.Module:
        inputs, targets = as_tensors(data(), collate, MAX_TRAIN)
        if not torch.is_tensor(inputs):
            raise BadInput(f"The built-in model {model} needs pairs of an image and a class.")
        return MODELS[model](inputs.shape[1:], int(targets.max()) + 1, **sizes)

    return build
