"""An exponential moving average of a model's trained weights and its buffers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from stoker.engine.sharding import local
from stoker.engine.weights import frozen_names


class WeightAverage:
    """Each process averages its own part."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        state, frozen = model.state_dict() if decay else {}, set(frozen_names(model))
        self._live = {
            name: local(tensor)
            for name, tensor in state.items()
            if tensor.is_floating_point() and name not in frozen
        }
        self.tensors: dict[str, Tensor] = {
            name: tensor.to(torch.float32, copy=True) for name, tensor in self._live.items()
        }

    def update(self, step: int) -> None:
        if self._live:
            # A short memory at first, or the initial weights would outlast a short run.
            decay = min(self._decay, step / (step + 9))
            live = [tensor.float() for tensor in self._live.values()]
            torch._foreach_lerp_(list(self.tensors.values()), live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside this block."""
        own = {name: tensor.to("cpu", copy=True) for name, tensor in self._live.items()}
        for name, tensor in self._live.items():
            tensor.copy_(self.tensors[name])
        try:
            yield
        finally:
            for name, tensor in self._live.items():
                tensor.copy_(own[name])
