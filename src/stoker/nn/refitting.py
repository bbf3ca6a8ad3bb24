"""Lets the channels that pruning left stand in for those that it removed."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

ROWS = 8192  # places in a layer's output that it is fitted on
RIDGE = 0.01  # of an input's mean energy: holds a weight where the images say little about it


def can_refit(layer: nn.Module) -> bool:
    is_plain = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear or (is_plain and not isinstance(layer.padding, str))


def watch(model: nn.Module, images: Tensor, layers: Iterable[nn.Module], hook: Callable[..., Any]) -> None:
    """Runs the model once, and calls hook(layer, input, output) after each of these layers."""
    handles = [
        layer.register_forward_hook(lambda own, inputs, output: hook(own, inputs[0], output))
        for layer in layers
    ]
    with torch.no_grad():
        model(images)
    for handle in handles:
        handle.remove()


def sampled(layer: nn.Module, values: Tensor) -> Tensor:
    """Places x channels, of the layer's input or output."""
    rows = values.movedim(-1 if isinstance(layer, nn.Linear) else 1, -1).flatten(0, -2)
    return rows[_places(len(rows))]


def refit(model: nn.Module, images: Tensor, wanted: dict[Any, Tensor]) -> None:
    """Input first, each layer takes the weights that come nearest to its `sampled` outputs of before."""

    def fit(layer: Any, values: Tensor, output: Tensor) -> Tensor | None:
        if (target := wanted.pop(layer, None)) is None or len(target) != len(own := sampled(layer, output)):
            return None
        inputs = _patches(layer, values, output)
        if layer.bias is not None:
            inputs = pad(inputs, (0, 1), value=1)
        change = _ridge(inputs, target - own).T.nan_to_num_(0, 0, 0)
        if layer.bias is not None:
            layer.bias.add_(change[:, -1])
        taps = layer.weight.movedim(1, -1)
        taps.add_(change[:, : taps[0].numel()].reshape(taps.shape))
        return layer.forward(values)

    watch(model, images, list(wanted), fit)


def _places(count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice(count, min(count, ROWS), replace=False))


def _patches(layer: Any, values: Tensor, output: Tensor) -> Tensor:
    """What the layer reads for each sampled place, tap after tap."""
    if isinstance(layer, nn.Linear):
        return sampled(layer, values)
    shape = len(output), *output.shape[2:]
    image, row, column = torch.unravel_index(_places(output[:, 0].numel()), shape)
    (above, beside), (down, across), (high, wide) = layer.padding, layer.stride, layer.dilation
    padded = pad(values, (beside, beside, above, above))
    taps = product(*map(range, layer.kernel_size))
    return torch.cat(
        [padded[image, :, row * down + y * high, column * across + x * wide] for y, x in taps], 1
    )


def _ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Through the smaller of the two Gram matrices."""
    is_tall = len(inputs) >= inputs.shape[1]
    gram = inputs.T @ inputs if is_tall else inputs @ inputs.T
    # With few places for each weight, the fit would learn these images by heart.
    gram.diagonal().add_(gram.trace() / inputs.shape[1] * (RIDGE + inputs.shape[1] / len(inputs) / 4) + 1e-12)
    factor = torch.linalg.cholesky_ex(gram).L
    if is_tall:
        return torch.cholesky_solve(inputs.T @ targets, factor)
    return inputs.T @ torch.cholesky_solve(targets, factor)
