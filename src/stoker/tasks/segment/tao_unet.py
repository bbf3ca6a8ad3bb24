"""NVIDIA TAO's U-Net on VGG-16. It is no textbook U-Net: its skips are pooled, and its decoder is linear."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

NAME = "tao_unet_vgg16"
STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, and convolutions
DECODER_WIDTHS = (512, 256, 128, 64, 64)


class Down(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(own, width, 3, padding=1) for own in [inputs] + [width] * (depth - 1)
        )

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """After the first convolution, and pooled after the last."""
        first, *middle, last = self.convs
        values = after_first = relu(first(values), inplace=True)
        for conv in middle:
            values = relu(conv(values), inplace=True)
        return after_first, relu(max_pool2d(last(values), 2), inplace=True)  # the two commute


class Up(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(inputs, width, 4, stride=2, padding=1)
        self.conv1 = nn.Conv2d(2 * width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, values: Tensor, skip: Tensor) -> Tensor:
        return self.conv2(self.conv1(torch.cat([self.up(values), skip], 1)))


class TaoUnet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        widths = [3, *(width for width, _ in STAGES)]
        self.encoder = nn.ModuleList(
            Down(inputs, *stage) for inputs, stage in zip(widths, STAGES, strict=False)
        )
        self.decoder = nn.ModuleList(map(Up, (widths[-1], *DECODER_WIDTHS), DECODER_WIDTHS))
        self.segmentation_head = nn.Conv2d(DECODER_WIDTHS[-1], classes, 1)
        for name, weight in self.named_parameters():
            (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_uniform_)(weight)

    def forward(self, values: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.encoder:
            after_first, values = stage(values)
            skips += [values] if skips else [after_first, values]
        for stage, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            values = stage(values, skip)
        return self.segmentation_head(values)
