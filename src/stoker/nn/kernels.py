"""Layouts and rewrites that give an image classifier's results sooner. None changes its state dict."""

import torch
from timm.models import ResNet, VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn.functional import conv2d

from stoker.hardware import Device

# Written-out attention keeps a tokens x tokens matrix per head, which soon outgrows everything else.
MAX_PIXELS_FOR_PLAIN_ATTENTION = 256 * 256


def tune_classifier(model: nn.Module, device: Device, size: tuple[int, int]) -> None:
    _pool_before_relu(model)
    _finish_only_the_class_token(model)
    put_channels_last(model, device)
    # Measured on AVX-512 bf16. With AMX, torch's own choices use other kernels and are left alone.
    if (
        device.place.type == "cpu"
        and device.precision == "bf16"
        and not torch.cpu.get_capabilities().get("amx_bf16")
    ):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = LinearAsConvolution
            # Two bf16 matrix products take a quarter of the time of torch's fused attention.
            if hasattr(module, "fused_attn") and size[0] * size[1] <= MAX_PIXELS_FOR_PLAIN_ATTENTION:
                setattr(module, "fused_attn", False)  # noqa: B010


def put_channels_last(model: nn.Module, device: Device) -> None:
    for weight in model.parameters():
        if weight.ndim == 4 and device.place.type != "mps":
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)


class LinearAsConvolution(nn.Linear):
    """Over many tokens, oneDNN's 1x1 convolution is a fifth faster than its matrix product."""

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim < 3:
            return super().forward(tokens)
        column = tokens.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = conv2d(column, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], self.out_features)


def _pool_before_relu(model: nn.Module) -> None:
    """The two commute, and this way round the ReLU sees a quarter of the network's largest map."""
    if type(model) is ResNet and type(model.act1) is nn.ReLU and type(model.maxpool) is nn.MaxPool2d:
        model.act1, model.maxpool = model.maxpool, nn.ReLU(inplace=True)


def _finish_only_the_class_token(model: nn.Module) -> None:
    """After the last attention nothing reads the other tokens, so the last three products leave them out."""
    if type(model) is VisionTransformer and model.global_pool == "token":
        last = model.blocks[-1]
        if type(last) is Block:
            last.get_submodule("attn.proj").register_forward_pre_hook(_first_token)
            last.norm2.register_forward_pre_hook(_first_token)


def _first_token(_module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][:, :1]
