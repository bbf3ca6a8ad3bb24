"""Builds the optimizer, with a peak rate and a weight decay for each group of parameters."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from stoker.engine.anyprecision import AnyPrecisionAdamW
from stoker.errors import InputError
from stoker.hardware import DTYPES
from stoker.spec import BITSANDBYTES_OPTIMIZERS, TrainSection

WEIGHTS_AT_A_TIME = 32
STEPS_TO_DOUBLE_SCALE = 2000


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def parameter_groups(model: nn.Module, layers: list[list[str]], train: TrainSection) -> list[dict[str, Any]]:
    assert train.lr and train.layer_decay
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for pattern in train.lr_groups:
        if not any(_matches(name, pattern) for name in trainable):
            parts = ", ".join(dict.fromkeys(name.partition(".")[0] for name in trainable))
            raise InputError(
                f"train.lr_groups: {pattern} matches no trainable parameter. There are: {parts}."
            )

    below_top = {name: len(layers) - 1 - depth for depth, names in enumerate(layers) for name in names}
    # Models name their position tables and class tokens this way, after timm.
    exempt: set[str] = getattr(model, "no_weight_decay", set)()
    groups = defaultdict(list)
    for name, weight in trainable.items():
        own_rates = (rate for pattern, rate in train.lr_groups.items() if _matches(name, pattern))
        rate = next(own_rates, train.lr * train.layer_decay ** below_top.get(name, 0))
        decays = weight.ndim > 1 and not any(_matches(name, pattern) for pattern in exempt)
        groups[rate, train.weight_decay if decays else 0.0].append(weight)
    return [
        {"params": weights, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for (rate, decay), weights in groups.items()
    ]


def narrow_weights(model: nn.Module, train: TrainSection) -> None:
    """Stores matrices in bf16 where the spec asks. Norms and biases are small, and stay in fp32."""
    for weight in model.parameters():
        if train.weight_dtype == "bf16" and weight.ndim > 1:
            weight.data = weight.data.bfloat16()


def build_optimizer(groups: list[dict[str, Any]], train: TrainSection) -> torch.optim.Optimizer:
    assert train.betas
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=train.momentum, foreach=True)
    if train.optimizer == "anyprecision":
        return AnyPrecisionAdamW(
            groups,
            betas=train.betas,
            eps=train.eps,
            momentum_dtype=DTYPES[train.momentum_dtype],
            variance_dtype=DTYPES[train.variance_dtype],
            kahan=train.kahan,
        )
    if train.optimizer in BITSANDBYTES_OPTIMIZERS:
        from stoker.engine.compact_adamw import CompactAdamW

        return CompactAdamW(groups, train)
    adam = torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, betas=train.betas, eps=train.eps, fused=True)


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Makes the state that the first step would, so that it can be loaded and is there for the probe."""
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        weights = group["params"]
        # A few at a time: gradients for all would take as much as the weights.
        for start in range(0, len(weights), WEIGHTS_AT_A_TIME):
            for weight in weights[start : start + WEIGHTS_AT_A_TIME]:
                weight.grad = torch.zeros_like(weight)
            optimizer.step()
            optimizer.zero_grad()
    for state in optimizer.state.values():
        for key, tensor in state.items():
            if not key.startswith("qmap"):  # the code books of 8-bit states
                tensor.zero_()


class LossScale:
    """fp16's loss scale, by torch's rule. Its GradScaler would judge each process's shard on its own."""

    def __init__(self, enabled: bool) -> None:
        self.state = {"scale": torch.tensor(2.0**16), "clean_steps": torch.tensor(0)} if enabled else {}

    @property
    def value(self) -> float:
        return float(self.state.get("scale", 1))

    def update(self, was_finite: bool) -> None:
        if self.state and (not was_finite or self.state["clean_steps"].add_(1) == STEPS_TO_DOUBLE_SCALE):
            self.state["scale"].mul_(2 if was_finite else 0.5)
            self.state["clean_steps"].zero_()
