"""Batch norm over the samples of all processes, on CPUs as on GPUs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def is_frozen(norm: _BatchNorm) -> bool:
    return norm.affine and not norm.weight.requires_grad


class SharedStatistics(TorchFunctionMode):
    """Replaces the call inside each norm, so that subclasses with an activation of their own keep it."""

    def __init__(self, norms: list[_BatchNorm]) -> None:
        super().__init__()
        self.counts = True  # false while this process runs a filler
        for norm in norms:
            norm.forward = partial(self._forward, norm.forward)  # type: ignore[method-assign]

    def _forward(self, forward: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        with self:
            return forward(values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is batch_norm and kwargs["training"]:
            settings = (kwargs[name] for name in ("weight", "bias", "momentum", "eps"))
            return _SharedBatchNorm.apply(*args, *settings, self.counts)
        return func(*args, **(kwargs or {}))


class _SharedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        counts: bool,
    ) -> Tensor:
        channels = values.shape[1]
        unused = torch.zeros(2, channels, device=values.device)  # their type makes the statistics fp32
        own = torch.stack(torch.batch_norm_update_stats(values, unused[0], unused[1], 0.0)).double()
        # Sums of squares cancel badly in fp32, and well enough in fp64.
        sums = torch.stack([torch.ones_like(own[0]), own[0], own[1] + own[0].square()])
        dist.all_reduce(sums.mul_(counts * values.numel() / channels))
        count, exact_mean = sums[0].float(), sums[1] / sums[0]
        mean, variance = exact_mean.float(), (sums[2] / sums[0] - exact_mean.square()).clamp_(min=0).float()
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
        ctx.save_for_backward(
            values, torch.ones_like(mean) if weight is None else weight, mean, variance, count
        )
        ctx.eps, ctx.counts, ctx.has = eps, counts, (weight is not None, bias is not None)
        return batch_norm(values, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        # First as if the statistics were constants, then what flows through them.
        direct, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
            incoming, values, weight, mean, variance, mean, inverse, False, ctx.eps, [True] * 3
        )
        sums = torch.stack([for_weight, for_bias])
        dist.all_reduce(sums)
        scale, shift = sums * (-ctx.counts * weight * inverse / count)
        for_values = direct.add_(batch_norm(values, mean, variance, scale, shift, eps=ctx.eps))
        own = (
            gradient if has else None for gradient, has in zip((for_weight, for_bias), ctx.has, strict=True)
        )
        return for_values, None, None, *own, None, None, None
