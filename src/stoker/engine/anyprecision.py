"""AdamW with states, and weights, of any floating-point type."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class AnyPrecisionAdamW(torch.optim.Optimizer):
    """Computes each update in fp32 and guards the two places where bf16 would lose it.

    Kahan summation carries over what rounding took from a weight's change, decay included.
    The second moment is rounded at random, because 0.999 * v rounds back to v and would never decay.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_dtype: torch.dtype = torch.bfloat16,
        variance_dtype: torch.dtype = torch.bfloat16,
        kahan: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._momentum_dtype, self._variance_dtype, self._kahan = momentum_dtype, variance_dtype, kahan

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad.float(), group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.int64)
            state["exp_avg"] = torch.zeros_like(weight, dtype=self._momentum_dtype)
            state["exp_avg_sq"] = torch.zeros_like(weight, dtype=self._variance_dtype)
            if self._kahan and weight.dtype != torch.float32:
                state["compensation"] = torch.zeros_like(weight)
        step = int(state["step"].add_(1))
        lr, (beta1, beta2) = group["lr"], group["betas"]

        momentum = state["exp_avg"].float().lerp_(gradient, 1 - beta1)
        variance = state["exp_avg_sq"].float().mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        scale = variance.sqrt().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
        exact = weight.float().mul_(1 - lr * group["weight_decay"])
        exact.addcdiv_(momentum, scale, value=-lr / (1 - beta1**step))

        if "compensation" in state:
            weight.copy_(exact.add_(state["compensation"]))
            state["compensation"].copy_(exact.sub_(weight))
        else:
            weight.copy_(exact)
        state["exp_avg"].copy_(momentum)
        if self._variance_dtype == torch.bfloat16:
            # bf16 is the upper half of fp32: add a dither to the lower half, then cut it off.
            # Steps of the golden ratio cover its range evenly, and need no generator to be saved.
            variance.view(torch.int32).add_(step * 40503 % 65536).bitwise_and_(-65536)
        state["exp_avg_sq"].copy_(variance)
