"""Group norm of channels-last maps. torch's own is slow backward on a CPU, and on a GPU copies to fp32."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from stoker.hardware import Device


def tune_group_norms(model: nn.Module, device: Device) -> None:
    # The Triton kernel has only run in Triton's interpreter, so it is not a default.
    if device.place.type == "cpu" or (device.place.type == "cuda" and os.environ.get("STOKER_TRITON") == "1"):
        for module in model.modules():
            if type(module) is nn.GroupNorm and module.affine:
                module.__class__ = ChannelsLastGroupNorm


class ChannelsLastGroupNorm(nn.GroupNorm):
    def forward(self, maps: Tensor) -> Tensor:
        size = self.num_channels // self.num_groups
        is_laid_out = maps.ndim == 4 and maps.is_contiguous(memory_format=torch.channels_last)
        # A plan's tensors have no memory for a Triton kernel. They keep what the other way does.
        is_on_a_gpu = maps.is_cuda and not isinstance(maps, FakeTensor)
        if not is_laid_out or (size & (size - 1) if is_on_a_gpu else not torch.is_grad_enabled()):
            return super().forward(maps)
        if is_on_a_gpu:
            from stoker.nn import group_norm_triton

            return group_norm_triton.GroupNorm.apply(maps, self.weight, self.bias, self.num_groups, self.eps)
        return _OnTheCpu.apply(maps, self.weight, self.bias, self.num_groups, self.eps)


class _OnTheCpu(torch.autograd.Function):
    """Batch norm's kernels are vectorised over channels, so the backward pass borrows them."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        count, channels, height, width = maps.shape
        normed, means, scales = torch.native_group_norm(
            maps, weight.float(), bias.float(), count, channels, height * width, groups, eps
        )
        ctx.save_for_backward(maps, weight, means, scales)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, *statistics = ctx.saved_tensors
        (count, channels, _, width), groups = maps.shape, statistics[0].shape[1]
        means, scales = (own.float().repeat_interleave(channels // groups, 1) for own in statistics)
        gradient, ones = gradient.contiguous(memory_format=torch.channels_last), torch.ones_like(means[0])
        sums = [
            torch.ops.aten.native_batch_norm_backward(
                own, image, ones, mean, ones, None, None, False, 0.0, [False, True, True]
            )[1:]
            for own, image, mean in zip(gradient.split(1), maps.split(1), means, strict=True)
        ]
        products, totals = (torch.stack(own) for own in zip(*sums, strict=True))
        products *= scales
        shared = (torch.stack([products, totals]) * weight).view(2, count, groups, -1).sum(3, keepdim=True)
        slopes, shifts = shared.expand(-1, -1, -1, channels // groups).flatten(2) * scales
        slopes, shifts = (own * (-groups / maps[0].numel()) for own in (slopes * scales, shifts))
        result, unused = torch.empty_like(maps), (torch.empty(0), torch.empty(0))
        for own, image, mean, slope, shift in zip(
            result.split(1), maps.split(1), means, slopes, shifts, strict=True
        ):
            torch.native_batch_norm(image, slope, shift, mean, ones, False, 0, 0, out=(own, *unused))
        # Row by row: broadcasting over a few channels alone does not vectorise.
        gains = (weight * scales).to(maps.dtype).repeat(1, width)[:, None]
        result.permute(0, 2, 3, 1).flatten(2).addcmul_(gradient.permute(0, 2, 3, 1).flatten(2), gains)
        return result, products.sum(0), totals.sum(0), None, None
