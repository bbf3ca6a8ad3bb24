"""The parts of a detector's neck and heads."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Norm = Callable[[int], nn.Module]
GROUPS = 32


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(GROUPS, channels), channels)


def _normed(inputs: int, outputs: int, norm: Norm) -> nn.Sequential:
    after = norm(outputs)
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=not isinstance(after, nn.BatchNorm2d))
    return nn.Sequential(conv, after, nn.ReLU(inplace=True))


class Merge(nn.Module):
    """Enlarges a coarse map and adds it to a fine one."""

    def __init__(self, coarse: int, fine: int, factor: int, norm: Norm, learns_to_enlarge: bool) -> None:
        super().__init__()
        self.project, self.node = _normed(coarse, fine, norm), _normed(fine, fine, norm)
        self.up: nn.Module = nn.Upsample(scale_factor=factor)
        if learns_to_enlarge:
            self.up = up = nn.ConvTranspose2d(
                fine, fine, 2 * factor, factor, factor // 2, groups=fine, bias=False
            )
            bilinear = 1 - (torch.arange(2 * factor) - factor + 0.5).abs() / factor
            with torch.no_grad():
                up.weight.copy_(bilinear.outer(bilinear))

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.node(self.up(self.project(coarse)) + fine)


class Head(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, norm: Norm, bias: float) -> None:
        super().__init__()
        self.hidden, self.out = _normed(inputs, width, norm), nn.Conv2d(width, outputs, 1)
        assert self.out.bias is not None
        nn.init.constant_(self.out.bias, bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.hidden(features))

    def at(self, features: Tensor, owners: Tensor, cells: Tensor) -> Tensor:
        """`forward` at these cells of these images only, in fp32: bf16 would cost centimetres."""
        conv, norm, _ = self.hidden
        assert isinstance(conv, nn.Conv2d)
        is_local = isinstance(norm, nn.Identity)  # a norm needs the whole map
        rows = _patches(features, owners, cells) if is_local else _rows(norm(conv(features)), owners, cells)
        with torch.autocast(features.device.type, enabled=False):
            rows = rows.float()
            if is_local:
                rows = linear(rows, conv.weight.permute(0, 2, 3, 1).flatten(1).float(), conv.bias)
            return linear(rows.relu(), self.out.weight.flatten(1).float(), self.out.bias)


def _rows(maps: Tensor, owners: Tensor, cells: Tensor) -> Tensor:
    channels, height, width = map(int, maps.shape[1:])
    places = (owners * height + cells[..., 1]) * width + cells[..., 0]
    rows = maps.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, places.flatten())
    return rows.view(*places.shape, channels)


def _patches(maps: Tensor, owners: Tensor, cells: Tensor) -> Tensor:
    """What a padded 3x3 convolution reads for each cell, tap after tap."""
    taps, (height, width) = torch.arange(9, device=maps.device), map(int, maps.shape[2:])
    columns, rows = cells[..., :1] + taps % 3 - 1, cells[..., 1:] + taps // 3 - 1
    inside = torch.stack([columns.clamp(0, width - 1), rows.clamp(0, height - 1)], -1)
    is_inside = (inside[..., 0] == columns) & (inside[..., 1] == rows)
    return (_rows(maps, owners[..., None], inside) * is_inside[..., None].to(maps.dtype)).flatten(-2)
