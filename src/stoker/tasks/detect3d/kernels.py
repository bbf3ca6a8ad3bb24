"""Rewrites that give a detector's results sooner. None changes its state dict."""

from functools import partial

from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from stoker.hardware import Device
from stoker.nn.group_norm import tune_group_norms
from stoker.nn.kernels import put_channels_last
from stoker.tasks.detect3d.layers import Merge


def tune_detector(model: nn.Module, device: Device) -> None:
    put_channels_last(model, device)
    tune_group_norms(model, device)
    for module in model.modules():
        if isinstance(module, Merge) and isinstance(module.up, nn.ConvTranspose2d):
            module.up.forward = partial(_enlarged, module.up)  # type: ignore[method-assign]


def _enlarged(layer: nn.ConvTranspose2d, maps: Tensor) -> Tensor:
    """Each of the new pixels that an old one becomes is a depthwise 3x3 convolution, which is fast."""
    (count, channels, height, width), factor = maps.shape, layer.stride[0]
    taps = pad(layer.weight, (factor // 2,) * 4).reshape(channels, 3, factor, 3, factor).flip(1, 3)
    copies = maps.permute(0, 2, 3, 1).repeat(1, 1, 1, factor**2).permute(0, 3, 1, 2)
    phases = conv2d(
        copies, taps.permute(2, 4, 0, 1, 3).reshape(-1, 1, 3, 3), padding=1, groups=copies.shape[1]
    )
    rows = phases.permute(0, 2, 3, 1).reshape(count, height, width, factor, -1).transpose(2, 3)
    return rows.reshape(count, height * factor, width * factor, channels).permute(0, 3, 1, 2)
