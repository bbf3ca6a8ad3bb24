"""How much a network would miss each channel or head, given those that stay."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from stoker.nn.channels import Group, Member
from stoker.nn.refitting import sampled
from stoker.nn.surprise import Surprise

PIXELS_AT_A_TIME = 1 << 18
ROUNDS = 16
RIDGE = 0.01


def rank(model: nn.Module, images: Tensor, groups: list[Group], surprise: Surprise) -> dict[Group, Tensor]:
    """Each unit's cost, on a scale that all groups share. Units go in the order of their costs."""
    moments, sensitivities = _observe(
        model, images, {member.layer for group in groups for member in group.readers}, surprise
    )
    return {group: _costs(group, moments, sensitivities) for group in groups}


def _observe(
    model: nn.Module, images: Tensor, layers: set[Any], surprise: Surprise
) -> tuple[dict[Any, Tensor], dict[Any, Tensor]]:
    """Of each layer's inputs: their mean products, and the squared gradients of the network's own guesses."""
    sums: dict[Any, Any] = defaultdict(float)
    squares: dict[Any, Any] = defaultdict(float)
    parts, taps = images.split(max(1, PIXELS_AT_A_TIME // images[0, 0].numel())), []

    def tap(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        rows = sampled(layer, inputs[0].detach())
        sums[layer] += rows.T @ rows / (len(rows) * len(parts))
        taps.append((layer, inputs[0].clone()))  # so that its gradient is this reader's alone
        return taps[-1][1]

    hooks = [layer.register_forward_pre_hook(tap) for layer in layers]
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for part in parts:
            loss = surprise(model(part.clone().requires_grad_()), generator)
            gradients = torch.autograd.grad(loss, [values for _, values in taps], materialize_grads=True)
            for (layer, _), gradient in zip(taps, gradients, strict=True):
                rows = sampled(layer, gradient)
                squares[layer] += rows.square().sum(0) * (gradient.numel() / rows.numel())
            taps.clear()
    for hook in hooks:
        hook.remove()
    return sums, squares


def _costs(group: Group, moments: dict[Any, Tensor], sensitivities: dict[Any, Tensor]) -> Tensor:
    """The cheapest go first, a few at a time, and that makes their twins dear."""
    costs, stays, highest = torch.zeros(group.width), torch.ones(group.width, dtype=torch.bool), 0.0
    while stays.any():
        now = torch.zeros(group.width)
        for member in group.readers:
            own = Member(member.layer, False, member.places[left := stays[member.units]], member.units[left])
            unexplained = _unexplained(moments[own.layer][own.places][:, own.places])
            now.index_add_(0, own.units, unexplained * sensitivities[own.layer][own.places])
        count = min(int(stays.sum()), -(-group.width // ROUNDS))
        values, units = now.nan_to_num().masked_fill(~stays, torch.inf).topk(count, largest=False)
        for unit, value in zip(units.tolist(), values.tolist(), strict=True):
            costs[unit] = highest = max(value, highest * (1 + 1e-6), 1e-30)
        stays[units] = False
    return costs


def _unexplained(moments: Tensor) -> Tensor:
    """What is left of each channel's energy after a linear fit to the others."""
    scale = moments.diagonal().clamp(min=1e-20)
    correlations = moments / scale.sqrt() / scale.sqrt()[:, None] + RIDGE * torch.eye(len(moments))
    return scale / torch.cholesky_inverse(torch.linalg.cholesky_ex(correlations).L).diagonal()
