"""Augmentation of uint8 images, 3 x height x width. All chance comes from the generator passed in."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as ops

MAX_STRETCH = 4 / 3
RANDAUGMENT_OPERATIONS = 2
RANDAUGMENT_TOP = 30


def random_crop(image: Tensor, size: tuple[int, int], least_area: float, rng: np.random.Generator) -> Tensor:
    """A random part, resized. Its area is a share of the largest part that has the shape of `size`."""
    height, width = image.shape[1:]
    zoom = min(height / size[0], width / size[1]) * math.sqrt(rng.uniform(least_area, 1))
    stretch = MAX_STRETCH ** rng.uniform(-0.5, 0.5) if least_area < 1 else 1
    crop_height = min(height, max(1, round(size[0] * zoom / stretch)))
    crop_width = min(width, max(1, round(size[1] * zoom * stretch)))
    top, left = rng.integers(height - crop_height + 1), rng.integers(width - crop_width + 1)
    part = image[None, :, top : top + crop_height, left : left + crop_width]
    return interpolate(part, size, mode="bilinear", antialias=True)[0]


def _affine(
    image: Tensor, angle: float = 0, x: float = 0, y: float = 0, shear: tuple[float, float] = (0, 0)
) -> Tensor:
    shift = [x * image.shape[2], y * image.shape[1]]
    degrees = [math.degrees(math.atan(slope)) for slope in shear]
    return ops.affine(image, angle, shift, 1.0, degrees, InterpolationMode.BILINEAR, fill=[128.0])


# Each takes a strength from -1 to 1. The ranges are those of the RandAugment paper.
OPERATIONS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    lambda image, _: image,
    lambda image, _: ops.autocontrast(image),
    lambda image, _: ops.equalize(image),
    lambda image, strength: _affine(image, angle=30 * strength),
    lambda image, strength: _affine(image, x=0.45 * strength),
    lambda image, strength: _affine(image, y=0.45 * strength),
    lambda image, strength: _affine(image, shear=(0.3 * strength, 0)),
    lambda image, strength: _affine(image, shear=(0, 0.3 * strength)),
    lambda image, strength: ops.adjust_brightness(image, 1 + 0.9 * strength),
    lambda image, strength: ops.adjust_saturation(image, 1 + 0.9 * strength),
    lambda image, strength: ops.adjust_contrast(image, 1 + 0.9 * strength),
    lambda image, strength: ops.adjust_sharpness(image, 1 + 0.9 * strength),
    lambda image, strength: ops.posterize(image, 8 - round(4 * abs(strength))),
    lambda image, strength: ops.solarize(image, 255 * (1 - abs(strength))),
)


def rand_augment(image: Tensor, magnitude: int, rng: np.random.Generator) -> Tensor:
    """torchvision's and timm's own draw from a global generator, which a resume could not repeat."""
    for choice in rng.integers(len(OPERATIONS), size=RANDAUGMENT_OPERATIONS):
        image = OPERATIONS[choice](image, float(rng.choice((-1, 1))) * magnitude / RANDAUGMENT_TOP)
    return image


def mix_pair(pair: Tensor, mixup: float, cutmix: float, rng: np.random.Generator) -> float:
    """Mixes two images into each other in place. Returns the share that each keeps of itself."""
    if not cutmix or (mixup and rng.random() < 0.5):
        kept = float(rng.beta(mixup, mixup))
        pair.copy_(torch.lerp(pair.flip(0).float(), pair.float(), kept).round_())
        return kept
    height, width = pair.shape[2:]
    side = math.sqrt(1 - rng.beta(cutmix, cutmix))
    box_height, box_width = round(height * side), round(width * side)
    top, left = rng.integers(height - box_height + 1), rng.integers(width - box_width + 1)
    box = pair[:, :, top : top + box_height, left : left + box_width]
    box.copy_(box.flip(0))
    return 1 - box_height * box_width / (height * width)


def progressive_sizes(
    final: tuple[int, int], start: float, multiple: int, small: int = 2
) -> list[tuple[int, int]]:
    """The image size in each fifth of a run: `start` of the final size in the `small` ones, then growing."""

    def scaled(side: int, share: float) -> int:
        return side if share == 1 else min(side, max(multiple, round(side * share / multiple) * multiple))

    return [
        (scaled(final[0], share), scaled(final[1], share))
        for share in [start] * (small - 1) + np.linspace(start, 1, 6 - small).tolist()
    ]
