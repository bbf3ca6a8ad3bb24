"""A network with all that changes as it trains, and one optimizer step on it."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stoker.engine.averaging import WeightAverage
from stoker.engine.network import Network
from stoker.engine.optimizers import LossScale, allocate_state, build_optimizer, parameter_groups
from stoker.engine.schedule import rate_factor
from stoker.engine.sharding import local
from stoker.engine.shards import Piece
from stoker.errors import Fault
from stoker.seeding import Stream, torch_seed
from stoker.tasks.protocol import Batch, Step


class Update(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    samples: int
    applied: bool
    faults: list[Fault]


class Learner:
    """The optimizer works on plain tensors: this process's part of each weight, wherever that lies."""

    def __init__(self, network: Network) -> None:
        self.network, self.model = network, network.model
        self._train, self._team = network.task.spec.train, network.team
        self._trainable = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self._parts = {weight: local(weight) for weight in self._trainable.values()}
        groups = parameter_groups(self.model, network.task.layers(self.model), self._train)
        for group in groups:
            group["params"] = [self._parts[weight] for weight in group["params"]]
        self._optimizer = build_optimizer(groups, self._train)
        allocate_state(self._optimizer)
        self._scale = LossScale(enabled=network.device.precision == "fp16")
        self.average = WeightAverage(self.model, self._train.average)
        self.is_torn = False  # by an error in the middle of an update

    def step(self, step: Step, passes: list[Batch]) -> Update:
        """One update from all processes' passes. If it would not be finite, the model is left as it was."""
        factor = rate_factor(self._train, step)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        lr = (self._train.lr or 0) * factor
        # Other ranks get other masks, or a step's samples would share theirs.
        position = (step.number, self._team.rank) if self._team.rank else (step.number,)
        torch.manual_seed(torch_seed(self._train.seed, Stream.DROPOUT, *position))

        sizes, counts, faults = self._count(passes)
        if not any(sizes):
            return Update(math.nan, lr, math.nan, 0, False, faults)
        statistics, applied = _copies(self.network.statistics), False
        try:
            scale = self._scale.value
            divisors = {name: (count or 1) / scale for name, count in counts.items()}
            # Applied only at the end, because fp16 would overflow sooner on more processes.
            correction = self._team.size / scale
            own_loss = self._accumulate(passes, sizes, divisors)
            if self._train.l1 or self._train.l2:
                own_loss = own_loss + scale * self._penalize(1 / correction).to(own_loss)
            loss, norm = self._measure(own_loss)
            loss, norm = loss / scale, norm * correction
            if math.isfinite(loss) and math.isfinite(norm):
                clip = self._train.clip
                # In fp32, as torch's own clipping rounds it.
                clipping = float(clip / (torch.tensor(norm) + 1e-6)) if 0 < clip < norm else 1
                self._apply(clipping * correction, step.number)
                applied = True
            self._scale.update(applied)
        finally:
            self._clear(None if applied else statistics)
        return Update(loss, lr, norm, sum(sizes), applied, faults)

    def probe(self, batch: Batch, accumulates: bool) -> None:
        """Takes the memory of a step on this batch, and leaves no trace."""
        statistics, passes = _copies(self.network.statistics), [batch] * (1 + accumulates)
        try:
            self._accumulate(passes, [batch.samples * self._team.size] * len(passes), {})
        finally:
            self._clear(statistics)

    def _count(self, passes: list[Batch]) -> tuple[list[int], Counter[str], list[Fault]]:
        """Over all processes: each pass's samples, each loss term's denominator, and what was unreadable."""
        sizes, counts, faults = [0] * len(passes), Counter[str](), []
        for accounts in self._team.gather([(batch.samples, batch.counts, batch.skipped) for batch in passes]):
            for number, (samples, own_counts, skipped) in enumerate(accounts):
                sizes[number] += samples
                counts.update(own_counts)
                faults += skipped
        return sizes, counts, faults

    def _accumulate(self, passes: list[Batch], sizes: list[int], divisors: dict[str, float]) -> Tensor:
        work = [(batch, size) for batch, size in zip(passes, sizes, strict=True) if size]
        losses = [
            self.network.backward(batch, divisors, size, is_last=number == len(work))
            for number, (batch, size) in enumerate(work, 1)
        ]
        self.network.share_whole_gradients()
        return torch.stack(losses).sum()

    def _penalize(self, gradient_scale: float) -> Tensor:
        """Adds the gradients of the L1 and L2 penalties, and returns this process's part of them."""
        l1, l2, own = self._train.l1, self._train.l2, torch.zeros(())
        for weight, part in self._parts.items():
            if weight.ndim > 1 and weight.grad is not None:
                local(weight.grad).add_(part.sign().mul_(l1).add_(part, alpha=l2), alpha=gradient_scale)
                if isinstance(weight, DTensor) or self._team.leads:
                    own = own + l1 * part.float().abs().sum() + l2 / 2 * part.float().square().sum()
        return own

    def _measure(self, loss: Tensor) -> tuple[float, float]:
        """The step's loss and gradient norm, the same on every process."""
        own = []
        for weight, part in self._parts.items():
            if weight.grad is not None:
                part.grad = local(weight.grad)
                if isinstance(weight, DTensor) or self._team.leads:
                    own.append(part.grad)
        norm = nn.utils.get_total_norm(own).to(loss)
        own_loss, own_norm = torch.stack([loss, norm]).tolist()
        total, squares = self._team.add_up(own_loss, own_norm**2)
        return total, math.sqrt(squares)

    def _apply(self, factor: float, step: int) -> None:
        self.is_torn = True
        if factor != 1:
            gradients = [part.grad for part in self._parts.values() if part.grad is not None]
            torch._foreach_mul_(gradients, factor)
        self._optimizer.step()
        self.average.update(step)
        self.is_torn = False

    def _clear(self, statistics: list[Tensor] | None) -> None:
        for weight, part in self._parts.items():
            weight.grad = part.grad = None
        if statistics:
            torch._foreach_copy_(self.network.statistics, statistics)

    def state(self) -> dict[str, Piece]:
        """The live tensors, by their parameter's name, so the state outlives any grouping or layout."""
        tensors = self.model.state_dict()
        state = {f"model.{name}": Piece.of(tensor, local(tensor)) for name, tensor in tensors.items()}
        for name, part in self.average.tensors.items():
            state[f"average.{name}"] = Piece.of(tensors[name], part)
        for name, weight in self._trainable.items():
            for key, part in self._optimizer.state[self._parts[weight]].items():
                state[f"optimizer.{name}.{key}"] = Piece.of(part if key == "step" else weight, part)
        return state | {f"scaler.{key}": Piece(tensor, None) for key, tensor in self._scale.state.items()}


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies
