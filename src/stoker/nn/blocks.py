"""Finds the blocks that a network repeats."""

from collections import Counter

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    counts = Counter(type(module) for module in model.modules())
    return _listed(model) or _recurring(model, counts)


def _is_composite(module: nn.Module) -> bool:
    return not isinstance(module, (*CONTAINERS, nn.ModuleDict)) and any(map(_size, module.children()))


def _recurring(model: nn.Module, counts: Counter[type[nn.Module]]) -> list[nn.Module]:
    """For a network without lists: the outermost parts of a kind that it has more than once."""
    found = []
    for child in model.children():
        found += [child] if _is_composite(child) and counts[type(child)] > 1 else _recurring(child, counts)
    return found


def _listed(model: nn.Module) -> list[nn.Module]:
    """The composite members of the model's lists. A stage that is mostly such a list gives its members."""
    found = []
    for child in model.children():
        inner = _listed(child)
        is_block = (
            isinstance(model, CONTAINERS)
            and _is_composite(child)
            and sum(map(_size, inner)) <= _size(child) / 2
        )
        found += [child] if is_block else inner
    return found
