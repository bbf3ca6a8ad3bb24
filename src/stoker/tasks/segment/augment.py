"""Moves an image and its mask alike. All chance comes from the generator passed in."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stoker.tasks.segment.classes import IGNORED
from stoker.tasks.segment.framing import Size, blank
from stoker.tasks.segment.spec import SegmentSpec


def augment(
    pixels: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray,
    whole: Size,
    size: Size,
    spec: SegmentSpec,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """A window of `size` on the image, which would be `whole` without zoom. `table` gives the classes."""
    train = spec.train
    assert train.zoom
    zoom = math.exp(rng.uniform(math.log(min(train.zoom)), math.log(max(train.zoom))))
    source, target = zip(
        *(
            _span(have, side * zoom, window, rng)
            for have, side, window in zip(codes.shape, whole, size, strict=True)
        ),
        strict=True,
    )
    seen = [span.stop - span.start for span in target]
    part = torch.from_numpy(pixels[source]).permute(2, 0, 1)[None]
    part = interpolate(part, seen, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    if train.brightness:
        part = part.float().mul_(1 + rng.uniform(-1, 1) * train.brightness).round_().clamp_(max=255)
    image, labels = blank(size, spec.data), torch.full(size, IGNORED, dtype=torch.uint8)
    image[target] = part
    nearest = interpolate(torch.from_numpy(codes[source])[None, None], seen, mode="nearest-exact")[0, 0]
    labels[target] = torch.from_numpy(table.take(nearest.numpy()))
    axes = [
        axis for axis, is_on in enumerate((train.flip_vertical, train.flip)) if is_on and rng.random() < 0.5
    ]
    return image.flip(axes).permute(2, 0, 1), labels.flip(axes)


def _span(have: int, zoomed: float, window: int, rng: np.random.Generator) -> tuple[slice, slice]:
    """Along one axis: what is taken of the stored image, and where it lands in the window."""
    seen = max(1, min(window, round(zoomed)))
    taken = max(1, min(have, round(have * seen / zoomed)))
    start, place = int(rng.integers(have - taken + 1)), int(rng.integers(window - seen + 1))
    return slice(start, start + taken), slice(place, place + seen)
