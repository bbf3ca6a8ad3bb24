"""Finds the channels and heads of a network that can be removed, and what goes with each."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch_pruning
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch_pruning.ops import OPTYPE

# Layers that mix their channels, or that lay them out in a way that the graph cannot follow.
RIGID = (OPTYPE.LN, OPTYPE.PARAMETER, OPTYPE.SPLIT, OPTYPE.UNBIND, OPTYPE.MHA)
CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
LAYERS = (*CONVOLUTIONS, nn.Linear)


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight's second axis holds the outputs."""
    return isinstance(layer, nn.ConvTranspose2d) and layer.groups == 1


class Member(NamedTuple):
    """Some of one layer's outputs or inputs: `places[i]` belongs to the group's unit `units[i]`."""

    layer: Any
    is_output: bool
    places: Tensor
    units: Tensor

    @property
    def axis(self) -> int:
        return int(self.is_output == is_transposed(self.layer))

    def per_unit(self, values: Tensor, width: int) -> Tensor:
        """Adds up a value that each of the layer's outputs or inputs has."""
        return torch.zeros(width).index_add_(0, self.units, values[self.places].float())

    def squared_norms(self) -> Tensor:
        return self.layer.weight.detach().transpose(0, self.axis).flatten(1).square().sum(1)


@dataclass(eq=False)
class Group:
    """Channels, or heads, that several layers share."""

    width: int
    members: list[Member]
    holds_bundles: bool = False  # heads, or the groups of a norm

    @property
    def writers(self) -> list[Member]:
        return [member for member in self.members if member.is_output and isinstance(member.layer, LAYERS)]

    @property
    def readers(self) -> list[Member]:
        return [member for member in self.members if not member.is_output]


def find_groups(model: nn.Module, example: Tensor, heads: list[nn.Module]) -> list[Group]:
    """`heads` give the network's results, and keep all their outputs."""
    attentions = [module for module in model.modules() if _is_attention(module)]
    inside = {layer for module in attentions for layer in module.modules() if isinstance(layer, LAYERS)}
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        graph = torch_pruning.DependencyGraph().build_dependency(model, example, verbose=False)
        found = [_group(graph, items) for items in graph.get_all_groups([*heads, *inside])]
    return [group for group in found if group] + [
        group for module in attentions for group in _head_groups(module)
    ]


def _is_attention(module: nn.Module) -> bool:
    name = type(module).__name__
    return hasattr(module, "num_heads") and ("Attention" in name or "Attn" in name)


def _group(graph: Any, items: Any) -> Group | None:
    members = []
    for item in items:
        layer, kind = item.dep.target.module, item.dep.target.type
        if kind in RIGID:
            return None
        if not isinstance(layer, nn.Module) or not list(layer.parameters(recurse=False)):
            continue
        is_depthwise = (
            isinstance(layer, CONVOLUTIONS) and 1 < layer.groups == layer.in_channels == layer.out_channels
        )
        is_known = isinstance(layer, LAYERS) and getattr(layer, "groups", 1) == 1
        if not (is_known or is_depthwise or isinstance(layer, _BatchNorm) or type(layer) is nn.GroupNorm):
            return None
        is_output = not is_known or graph.is_out_channel_pruning_fn(item.dep.handler)
        member = Member(layer, is_output, torch.tensor(item.idxs), torch.tensor(item.root_idxs))
        if (
            len(member.places) != len(member.units)
            or member.places.max() >= member.layer.weight.shape[member.axis]
        ):
            return None
        members.append(member)
    group = Group(len(items[0].idxs), members)
    return _in_whole_bundles(group) if group.readers else None


def _in_whole_bundles(group: Group) -> Group | None:
    """A norm's group goes whole or not at all, so that the others keep their statistics."""
    norms = [member for member in group.members if isinstance(member.layer, nn.GroupNorm)]
    size = math.lcm(*(norm.layer.num_channels // norm.layer.num_groups for norm in norms))
    if size == 1:
        return group
    if group.width % size or not all(norm.places.equal(norm.units) for norm in norms):
        return None
    members = [member._replace(units=member.units // size) for member in group.members]
    return Group(group.width // size, members, holds_bundles=True)


def _head_groups(module: nn.Module) -> Iterator[Group]:
    if type(module) is Attention and type(module.norm) is nn.Identity and not getattr(module, "gate", None):
        places = torch.arange(3 * module.attn_dim)
        heads = places % module.attn_dim // module.head_dim
        mixed = slice(module.attn_dim)
        members = [
            Member(module.qkv, True, places, heads),
            Member(module.proj, False, places[mixed], heads[mixed]),
        ]
        yield Group(module.num_heads, members, holds_bundles=True)
