"""Removes whole channels and heads from a trained network."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.nn import refitting
from stoker.nn.budget import Widths, widths_for_ratio
from stoker.nn.channels import LAYERS, Group, find_groups, is_transposed
from stoker.nn.ranking import rank
from stoker.nn.surprise import Surprise, class_surprise
from stoker.nn.widths import restate_widths
from stoker.spec_vision import Prune

TAO_MULTIPLE = 8

Kept = dict[Any, dict[int, Tensor]]  # by layer and axis of its weight: a mask


class Pruned(NamedTuple):
    widths: list[int]  # of each group
    kept: Kept


def prune(
    model: nn.Module,
    images: Tensor,
    heads: list[nn.Module],
    aim: Prune,
    chosen: Sequence[int] = (),
    refit: bool = True,
    surprise: Surprise = class_surprise,
) -> Pruned:
    """`images` are normalised training samples, on which each channel's effect is measured.

    `chosen` are the widths of an earlier call, which rounding on other hardware must not change.
    """
    try:
        groups = find_groups(model.eval(), images[:1], heads)
    except Exception as error:  # torch-pruning's own, for an operation that it cannot follow
        raise InputError(f"This model cannot be pruned: {error!r}. Choose another model.name.") from None
    if not groups:
        raise InputError("This model has no channel or head that can be removed. Choose another model.name.")
    operations, outputs = {}, {}

    def note(layer: Any, values: Tensor, output: Tensor) -> None:
        each = values if isinstance(layer, nn.ConvTranspose2d) else output
        operations[layer] = each.numel() * layer.weight[0].numel()
        if refit and refitting.can_refit(layer):
            outputs[layer] = refitting.sampled(layer, output)

    refitting.watch(model, images, [layer for layer in model.modules() if isinstance(layer, LAYERS)], note)
    if aim.ratio:
        scores, parameters = (
            rank(model, images, groups, surprise),
            sum(weight.numel() for weight in model.parameters()),
        )
        widths = widths_for_ratio(scores, parameters, operations, aim.ratio, aim.multiple)
    else:
        scores = {group: _filter_norms(group) for group in groups if not _is_transposed(group)}
        widths = _widths_for_threshold(scores, aim.threshold or 0, aim.multiple or TAO_MULTIPLE)
    widths |= dict(zip(widths, chosen, strict=False))
    kept: Kept = defaultdict(dict)
    for group, width in widths.items():
        dropped = scores[group].argsort(descending=True, stable=True)[width:]
        for member in group.members:
            everything = torch.ones(member.layer.weight.shape[member.axis], dtype=torch.bool)
            mask = kept[member.layer].setdefault(member.axis, everything)
            mask[member.places[torch.isin(member.units, dropped)]] = False
    _cut(kept)
    restate_widths(model)
    wanted = {layer: own[:, kept.get(layer, {}).get(0, slice(None))] for layer, own in outputs.items()}
    try:
        refitting.refit(model, images, wanted)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"This model does not run with fewer channels: {cause}.") from None
    return Pruned(list(widths.values()), kept)


def _cut(kept: Kept) -> None:
    for layer, masks in kept.items():
        outputs = masks.get(int(is_transposed(layer)))
        for name, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            part = tensor.detach()
            if part.ndim == 1 and outputs is not None:
                part = part[outputs]
            for axis, mask in masks.items() if part.ndim > 1 else ():
                part = part.index_select(axis, mask.nonzero()[:, 0])
            setattr(layer, name, nn.Parameter(part) if isinstance(tensor, nn.Parameter) else part)


def _is_transposed(group: Group) -> bool:
    return any(is_transposed(member.layer) for member in group.writers)


def _filter_norms(group: Group) -> Tensor:
    """TAO's score: a filter's norm over its layer's largest, and the highest where branches are added."""
    norms = [member.per_unit(member.squared_norms(), group.width).sqrt() for member in group.writers]
    return torch.stack([norm / norm.max().clamp(min=1e-30) for norm in norms]).amax(0)


def _widths_for_threshold(scores: dict[Group, Tensor], threshold: float, multiple: int) -> Widths:
    widths, lowest = {}, math.inf
    for group, values in scores.items():
        step = 1 if group.holds_bundles else multiple
        widths[group] = min(group.width, math.ceil(max(1, int((values > threshold).sum())) / step) * step)
        if narrower := (group.width - 1) // step * step:
            lowest = min(lowest, float(values.sort(descending=True).values[narrower]))
    if all(width == group.width for group, width in widths.items()):
        fix = (
            f"The first channels go above {lowest:.3f}. Raise it, or give --ratio"
            if lowest < 1
            else "Give --ratio"
        )
        raise InputError(f"A threshold of {threshold:g} removes nothing from this model. {fix}.")
    return widths
