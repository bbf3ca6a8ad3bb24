"""A model on one process's device, and its passes under a layout."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from stoker.engine.batchnorm import SharedStatistics, batch_norms, is_frozen
from stoker.engine.plan import Layout
from stoker.engine.sharding import materialize, shard
from stoker.engine.team import Team
from stoker.hardware import Device
from stoker.tasks.protocol import Batch, Task

Use = Callable[[nn.Module, dict[str, Tensor]], Any]


class Caller(nn.Module):
    """Lets a task use its model as it likes, inside the one call that DDP and FSDP hook into."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, use: Use, tensors: dict[str, Tensor]) -> Any:
        return use(self.model, tensors)


def recomputable(task: Task, model: nn.Module) -> list[nn.Module]:
    return [
        block for block in task.blocks(model) if any(weight.requires_grad for weight in block.parameters())
    ]


class Network:
    """Without a layout, the model only evaluates. Its parameters may be on the meta device, to be filled."""

    def __init__(
        self, task: Task, model: nn.Module, device: Device, team: Team, layout: Layout | None = None
    ) -> None:
        self.task, self.model, self.device, self.team = task, model, device, team
        self._caller: Any = Caller(model)
        self._strategy = layout.strategy if layout else None
        task.tune(model, device)
        if layout and layout.sharded:
            shard(self._caller, task.blocks(model), layout, device, team)
        else:
            materialize(model, device.place)
        is_replicated = self._strategy == "ddp" and team.size > 1
        self._trainer: Any = _replicated(model, device) if is_replicated else self._caller
        self._norms = batch_norms(model)
        self._frozen_norms = [norm for norm in self._norms if is_frozen(norm)]
        trained_norms = [norm for norm in self._norms if not is_frozen(norm)]
        self._shared = SharedStatistics(trained_norms) if team.size > 1 else None
        self.statistics = [buffer for norm in trained_norms for buffer in norm.buffers()]
        self._mode: str | None = None
        self._blocks = recomputable(task, model) if layout else []
        self._recomputed = 0
        self.recompute(layout.recompute if layout else 0)

    def recompute(self, count: int) -> None:
        """Makes the first blocks keep only their input, and run again in the backward pass."""
        for block in self._blocks[self._recomputed : count]:
            contexts = partial(_recompute_contexts, block)
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
        for block in self._blocks[count : self._recomputed]:
            block.forward = block.forward.args[0]  # type: ignore[attr-defined]
        self._recomputed = count

    def backward(self, batch: Batch, divisors: dict[str, float], together: int, is_last: bool) -> Tensor:
        """Adds one pass's gradients, as their mean over the processes, and returns its part of the loss.

        `together` counts the pass's samples on all processes. A term without a divisor counts for nothing.
        """
        self.team.pulse.beat()
        # One sample has no statistics worth using.
        self._set_mode("alone" if together == 1 else "train")
        if self._shared:
            self._shared.counts = batch.samples > 0
        if self._strategy == "zero2":
            self._caller.set_reshard_after_backward(is_last)
        with nullcontext() if is_last or self._trainer is self._caller else self._trainer.no_sync():
            with self.device.autocast():
                terms = self._trainer(self.task.loss, batch.on(self.device.place))
            own = divisors if batch.samples else {}
            loss = torch.stack([term / own.get(name, math.inf) for name, term in terms.items()]).sum()
            loss.backward()
        return loss.detach()

    def share_whole_gradients(self) -> None:
        """FSDP leaves the parameters that it does not shard to its caller."""
        if self.team.size == 1 or self._strategy == "ddp":
            return
        whole = [w for w in self.model.parameters() if w.requires_grad and not isinstance(w, DTensor)]
        used = self.team.highest(*(weight.grad is not None for weight in whole))
        whole = [weight for weight, is_used in zip(whole, used, strict=True) if is_used]
        if whole:
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in whole]
            flat = torch.cat([gradient.float().flatten() for gradient in gradients]).div_(self.team.size)
            dist.all_reduce(flat)
            parts = flat.split([weight.numel() for weight in whole])
            for weight, gradient, part in zip(whole, gradients, parts, strict=True):
                weight.grad = gradient.copy_(part.view(weight.shape))

    def agree_on_buffers(self) -> None:
        """Gives all ranks the first one's. Those of batch norm are equal already."""
        if self.team.size > 1:
            shared = {id(buffer) for norm in self._norms for buffer in norm.buffers()}
            for tensor in self.model.state_dict(keep_vars=True).values():
                if not isinstance(tensor, nn.Parameter) and id(tensor) not in shared:
                    dist.broadcast(tensor, 0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._set_mode("eval")
        try:
            with torch.no_grad():
                yield
        finally:
            self.reshard()

    def evaluate(self, use: Use, batch: Batch) -> Any:
        with self.device.autocast():
            result = self._caller(use, batch.on(self.device.place))
        self.team.pulse.beat()
        return result

    def reshard(self) -> None:
        """Drops the gathered weights, which only a backward pass would."""
        for module in self._caller.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _set_mode(self, mode: str) -> None:
        if mode != self._mode:
            self._mode = mode
            self.model.train(mode != "eval")
            for norm in self._norms if mode == "alone" else self._frozen_norms:
                norm.eval()


def _replicated(model: nn.Module, device: Device) -> DistributedDataParallel:
    """Looking for unused parameters also fixes the buckets, so sums keep their order after a resume."""
    caller = Caller(model)
    caller.unused = nn.Parameter(torch.zeros(1, device=device.place))  # or DDP complains of looking in vain
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 has only this name
        return DistributedDataParallel(
            caller, broadcast_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
        )


def _recompute_contexts(
    block: nn.Module,
) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    return nullcontext(), _statistics_kept(block)


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    buffers = [buffer for norm in batch_norms(block) for buffer in norm.buffers()]
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.data.copy_(value)  # past autograd, which holds these but does not read them
