"""Layouts and kernels that give an image model's results sooner."""

import torch
from torch import nn

from stoker.hardware import Device

# Written-out attention keeps a tokens x tokens matrix per head, which soon outgrows everything else.
MAX_PIXELS_FOR_PLAIN_ATTENTION = 256 * 256


def tune_image_model(model: nn.Module, device: Device, size: tuple[int, int]) -> None:
    if device.place.type == "mps":
        return
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    if (
        device.place.type == "cpu"
        and device.precision == "bf16"
        and size[0] * size[1] <= MAX_PIXELS_FOR_PLAIN_ATTENTION
    ):
        # torch's fused CPU kernel does not use bf16 instructions on every processor that has them.
        for module in model.modules():
            if hasattr(module, "fused_attn"):
                setattr(module, "fused_attn", False)  # noqa: B010
