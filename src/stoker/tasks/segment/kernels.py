"""Rewrites that give a segmentation network's results sooner. None changes its state dict."""

from functools import partial
from typing import Any

from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, pad

from stoker.hardware import Device
from stoker.nn.kernels import put_channels_last

PIXELS_PER_CHANNEL = 4


def tune_segmenter(model: nn.Module, device: Device) -> None:
    put_channels_last(model, device)
    for block in model.modules():
        if (
            type(block) is UnetDecoderBlock
            and block.interpolation_mode == "nearest"
            and isinstance(block.get_submodule("attention1.attention"), nn.Identity)
        ):
            block.forward = partial(_unet_block, block)


def _unet_block(
    block: Any, coarse: Tensor, height: int, width: int, skip_connection: Tensor | None = None
) -> Tensor:
    """Doubling a map and then convolving it 3x3 is one transposed 4x4 convolution, with 4/9 of the work."""
    # On a small map, rearranging the weights would cost more than that saves.
    is_small = height * width < PIXELS_PER_CHANNEL * coarse.shape[1]
    if is_small or (height, width) != (2 * coarse.shape[2], 2 * coarse.shape[3]):
        return UnetDecoderBlock.forward(block, coarse, height, width, skip_connection)
    conv, *after = block.conv1
    own, for_skip = conv.weight.split([coarse.shape[1], conv.weight.shape[1] - coarse.shape[1]], 1)
    own = pad(own.flip(2, 3), (1, 1, 1, 1))
    own = own[:, :, 1:] + own[:, :, :-1]
    values = conv_transpose2d(coarse, (own[..., 1:] + own[..., :-1]).transpose(0, 1), conv.bias, 2, 1)
    if skip_connection is not None and skip_connection.shape[1]:
        values = values.add_(conv2d(skip_connection, for_skip, padding=1))
    for layer in (*after, block.conv2, block.attention2):
        values = layer(values)
    return values
