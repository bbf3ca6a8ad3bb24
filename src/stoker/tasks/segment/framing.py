"""How an image meets the network: stretched to its input, or scaled and cut into tiles."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stoker.media.images import decode_sized
from stoker.media.store import Described
from stoker.tasks.segment.spec import SegmentData

Size = tuple[int, int]
Box = tuple[slice, slice]
OVERLAP = 0.25  # of a tile's side


@dataclass(frozen=True)
class Frame:
    """With a `zoom`, it keeps as much of an image as a training crop can use, and never enlarges."""

    size: Size
    scale: float | None
    zoom: float | None = None

    def size_of(self, original: Size) -> Size:
        height, width = (side * self.scale for side in original) if self.scale else self.size
        if self.zoom:
            height, width = min(original[0], height * self.zoom), min(original[1], width * self.zoom)
        return max(1, round(height)), max(1, round(width))

    def __call__(self, content: bytes) -> Described:
        image, original = decode_sized(content, lambda size: max(self.size_of(size)) if self.zoom else None)
        return Described(self.fit(image, original), original)

    def fit(self, image: Image.Image, original: Size) -> np.ndarray:
        return np.asarray(image.resize(self.size_of(original)[::-1], Image.Resampling.BILINEAR))


class Tile(NamedTuple):
    core: Box  # the part of the network's output that counts
    target: Box  # where that lies in the original image


def blank(size: Size, data: SegmentData) -> Tensor:
    """Height x width x 3, in the colour that the network sees as zero."""
    assert data.mean
    row = torch.tensor(data.mean).mul(255).round().clamp(0, 255).to(torch.uint8).repeat(size[1])
    return row.repeat(size[0]).view(*size, 3)


def cut(pixels: np.ndarray, original: Size, data: SegmentData) -> list[tuple[Tensor, Tile]]:
    """Tiles overlap, and each pixel is taken from the one whose middle is nearest."""
    assert data.image_size
    size = data.image_size
    tiles = []
    for (top, *rows), (left, *columns) in product(*map(_spans, pixels.shape[:2], size, original)):
        part, image = pixels[top : top + size[0], left : left + size[1]], blank(size, data)
        image.numpy()[: part.shape[0], : part.shape[1]] = part
        tiles.append((image.permute(2, 0, 1), Tile(*zip(rows, columns, strict=True))))
    return tiles


def _spans(length: int, side: int, original: int) -> list[tuple[int, slice, slice]]:
    count = 1 + max(0, math.ceil((length - side) / (side * (1 - OVERLAP))))
    starts = np.linspace(0, max(0, length - side), count).round().astype(int).tolist()
    borders = [0, *((start + side + later) // 2 for start, later in pairwise(starts)), length]
    spans = [
        (
            start,
            slice(begin - start, end - start),
            slice(*(round(at * original / length) for at in (begin, end))),
        )
        for start, (begin, end) in zip(starts, pairwise(borders), strict=True)
    ]
    return [span for span in spans if span[2].start < span[2].stop]
