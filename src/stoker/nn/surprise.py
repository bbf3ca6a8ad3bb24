"""Losses that need no labels. Their squared gradients say how much a network's outputs depend on a value."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

Surprise = Callable[[Tensor, torch.Generator], Tensor]


def class_surprise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """At classes that are drawn from the network's own odds."""
    noise = torch.empty(logits.shape).exponential_(generator=generator).log_()
    return cross_entropy(logits, (logits.detach() - noise).max(1).indices, reduction="sum")
