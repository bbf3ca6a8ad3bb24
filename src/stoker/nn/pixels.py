"""From uint8 images to a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.spec_vision import VisionData


def stack(images: Sequence[Tensor]) -> Tensor:
    """N x 3 x height x width, with channels last in memory, as the images already are."""
    return torch.stack([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)


def normalize(images: Tensor, data: VisionData) -> Tensor:
    """uint8 pixels, N x 3 x height x width, as the model takes them."""
    assert data.mean and data.std
    # Row by row: broadcasting over three channels alone does not vectorise.
    pixels = images.permute(0, 2, 3, 1)
    mean, std = 255 * torch.tensor([data.mean, data.std], device=images.device).repeat(1, pixels.shape[2])
    return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)
