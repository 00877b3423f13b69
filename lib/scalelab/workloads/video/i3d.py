"""Inception-3D for optical flow (Carreira and Zisserman, 2017)."""

import torch
from torch import Tensor, nn

# The widths of each block's branches: 1³, 1³ then 3³, 1³ then 3³, pool then 1³.
STAGE_3 = [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)]
STAGE_4 = [
    (192, 96, 208, 16, 48, 64),
    (160, 112, 224, 24, 64, 64),
    (128, 128, 256, 24, 64, 64),
    (112, 144, 288, 32, 64, 64),
    (256, 160, 320, 32, 128, 128),
]
STAGE_5 = [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)]
STEM = 64  # channels of the first convolution
STEM_LAYERS = 5  # before the first Inception block


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


class Inception(nn.Module):
    def __init__(self, inputs: int, widths: list[int]) -> None:
        super().__init__()
        a, b, c, d, e, f = widths
        self.outputs = a + c + e + f
        self.branches = nn.ModuleList(
            [
                unit(inputs, a),
                nn.Sequential(unit(inputs, b), unit(b, c, 3)),
                nn.Sequential(unit(inputs, d), unit(d, e, 3)),
                nn.Sequential(nn.MaxPool3d(3, 1, padding=1), unit(inputs, f)),
            ]
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self.branches], dim=1)


def flow_i3d(classes: int, stem: int = STEM) -> nn.Module:
    """Maps flow of shape (clips, 2, pairs, height, width) to class scores. All widths scale with the `stem`'s."""
    spatial_pool = nn.MaxPool3d((1, 3, 3), (1, 2, 2), padding=(0, 1, 1))
    layers = [unit(2, stem, 7, stride=2), spatial_pool, unit(stem, stem), unit(stem, 3 * stem, 3)]
    width = 3 * stem
    for pool, stage in [
        (spatial_pool, STAGE_3),
        (nn.MaxPool3d(3, 2, padding=1), STAGE_4),
        (nn.MaxPool3d(2, 2, ceil_mode=True), STAGE_5),
    ]:
        layers.append(pool)
        for widths in stage:
            block = Inception(width, [max(1, each * stem // STEM) for each in widths])
            layers.append(block)
            width = block.outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, classes))
