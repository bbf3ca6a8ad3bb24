"""Replays a whole pass as one CUDA graph, where launching its kernels takes longer than running them."""

import gc
import random
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stoker.tasks.protocol import Batch

Pass = Callable[[dict[str, Tensor], dict[str, Any]], Tensor]

KEPT = 3  # an epoch has two batch sizes, and the image size may be changing
MAX_CAPTURES = 32  # beyond this, shapes vary too much for it to pay


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tensors: dict[str, Tensor]
    divisors: dict[str, Tensor]
    loss: Tensor
    gradients: list[Tensor | None]


class Graphs:
    """A shape runs as usual the first time, which picks its kernels and shows if it can be replayed."""

    def __init__(self, run: Pass, model: nn.Module, place: torch.device) -> None:
        self._run, self._place = run, place
        self._trainable = [weight for weight in model.parameters() if weight.requires_grad]
        self._replayable: dict[Hashable, bool] = {}
        self._captured: dict[Hashable, _Captured] = {}
        self._captures = 0
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(place)

    def __call__(self, batch: Batch, divisors: dict[str, float]) -> Tensor:
        """For a step's only pass: it sets the gradients, where a usual pass adds to them."""
        key = tuple((name, tensor.shape) for name, tensor in batch.tensors.items())
        if key not in self._replayable:
            return self._try(key, batch, divisors)
        if key not in self._captured:
            if not self._replayable[key] or self._captures >= MAX_CAPTURES:
                return self._run(batch.on(self._place), divisors)
            self._captured[key] = self._capture(batch, divisors)
        captured = self._captured[key] = self._captured.pop(key)
        if len(self._captured) > KEPT:
            del self._captured[next(iter(self._captured))]
        for name, tensor in batch.tensors.items():
            captured.tensors[name].copy_(tensor, non_blocking=True)
        for name, divisor in divisors.items():
            captured.divisors[name].fill_(divisor)
        captured.graph.replay()
        for parameter, gradient in zip(self._trainable, captured.gradients, strict=True):
            parameter.grad = gradient
        return captured.loss

    def _try(self, key: Hashable, batch: Batch, divisors: dict[str, float]) -> Tensor:
        """A graph would freeze whatever the host reads back, and whatever chance the host decides."""
        tensors, mode = batch.on(self._place), torch.cuda.get_sync_debug_mode()
        python_state, torch_state = random.getstate(), torch.get_rng_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._run(tensors, divisors)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        draws = random.getstate() != python_state or not torch.equal(torch.get_rng_state(), torch_state)
        self._replayable[key] = not (waits or draws)
        return loss

    def _capture(self, batch: Batch, divisors: dict[str, float]) -> _Captured:
        self._captures += 1
        gc.collect()  # an earlier run's tensors must not be freed in the middle of it
        graph, tensors = torch.cuda.CUDAGraph(), batch.on(self._place)
        factors = {name: torch.zeros((), device=self._place) for name in divisors}
        # Other threads go on pinning batches and writing checkpoints.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            loss = self._run(tensors, factors)
        return _Captured(graph, tensors, factors, loss, [weight.grad for weight in self._trainable])
