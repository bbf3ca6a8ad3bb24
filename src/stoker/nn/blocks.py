"""Finds the blocks that a network repeats."""

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The composite members of the model's lists. A stage that is mostly such a list gives its members."""
    found = []
    for child in model.children():
        inner = repeated_blocks(child)
        is_block = (
            isinstance(model, CONTAINERS)
            and not isinstance(child, CONTAINERS)
            and any(_size(part) for part in child.children())
            and sum(map(_size, inner)) <= _size(child) / 2
        )
        found += [child] if is_block else inner
    return found
