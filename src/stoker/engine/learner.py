"""A model with all that changes as it trains, and one optimizer step on it."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.engine.averaging import WeightAverage
from stoker.engine.optimizers import build_optimizer, narrow_weights, parameter_groups
from stoker.engine.schedule import rate_factor
from stoker.hardware import Device
from stoker.seeding import Stream, torch_seed
from stoker.tasks.protocol import Batch, Step, Task


class Update(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    samples: int
    applied: bool


def count_parameters(model: nn.Module) -> dict[str, int]:
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "trainable_parameters": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
    }


def place(model: nn.Module, task: Task, device: Device) -> nn.Module:
    model.to(device.place)
    task.tune(model, device)
    return model


class Learner:
    def __init__(self, task: Task, model: nn.Module, device: Device) -> None:
        self._task, self._train, self._device = task, task.spec.train, device
        narrow_weights(model, self._train)
        self.model = place(model, task, device)
        layers = task.layers(model)
        self._optimizer = build_optimizer(parameter_groups(model, layers, self._train), self._train)
        self._scaler = torch.amp.GradScaler(device.place.type, enabled=device.precision == "fp16")
        self.average = WeightAverage(model, self._train.average)

        self._trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        self._frozen_norms = [norm for norm in self._norms if norm.affine and not norm.weight.requires_grad]
        self._statistics = [buffer for norm in self._norms for buffer in norm.buffers()]

    def step(self, step: Step, passes: list[Batch]) -> Update:
        """One update from all the passes. If it would not be finite, the model is left as it was."""
        factor = rate_factor(self._train, step)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        torch.manual_seed(torch_seed(self._train.seed, Stream.DROPOUT, step.number))
        lr = (self._train.lr or 0) * factor

        passes = [batch for batch in passes if batch.samples]
        if not passes:
            return Update(math.nan, lr, math.nan, 0, applied=False)
        statistics = [buffer.clone() for buffer in self._statistics]
        loss = self._accumulate(passes)
        self._scaler.unscale_(self._optimizer)
        gradients = [weight.grad for weight in self._trainable.values() if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients).float()

        loss_value, norm_value = torch.stack([loss, norm]).tolist()
        applied = math.isfinite(loss_value) and math.isfinite(norm_value)
        if applied:
            if 0 < self._train.clip < norm_value:
                nn.utils.clip_grads_with_norm_(self._trainable.values(), self._train.clip, norm)
            self._optimizer.step()
            self.average.update(step.number)
        else:
            for buffer, before in zip(self._statistics, statistics, strict=True):
                buffer.copy_(before)
        self._scaler.update()
        self._optimizer.zero_grad()
        return Update(loss_value, lr, norm_value, sum(batch.samples for batch in passes), applied)

    def _accumulate(self, passes: list[Batch]) -> Tensor:
        counts: Counter[str] = Counter()
        for batch in passes:
            counts.update(batch.counts)
        total = torch.zeros((), device=self._device.place)
        for batch in passes:
            self.model.train()
            # One sample has no statistics worth using.
            for norm in self._norms if batch.samples == 1 else self._frozen_norms:
                norm.eval()
            with self._device.autocast():
                terms = self._task.loss(self.model, batch.on(self._device.place))
            loss = torch.stack([term / (counts[name] or 1) for name, term in terms.items()]).sum()
            self._scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def state(self) -> dict[str, Tensor]:
        """Every tensor goes by its parameter's name, so the state outlives any grouping or layout."""
        state = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        state |= {f"average.{name}": tensor for name, tensor in self.average.tensors.items()}
        for name, weight in self._trainable.items():
            for key, tensor in self._optimizer.state.get(weight, {}).items():
                state[f"optimizer.{name}.{key}"] = tensor
        if scaler := self._scaler.state_dict():
            state["scaler.scale"] = torch.tensor(scaler["scale"])
            state["scaler.clean_steps"] = torch.tensor(scaler["_growth_tracker"])
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict(section(state, "model"))
        for name, tensor in self.average.tensors.items():
            tensor.copy_(state[f"average.{name}"])
        # Optimizer.load_state_dict would cast each state to its parameter's type.
        for path, tensor in section(state, "optimizer").items():
            name, _, key = path.rpartition(".")
            weight = self._trainable[name]
            if key == "step":
                restored = tensor.to(weight.device if tensor.is_floating_point() else "cpu", copy=True)
            else:  # fused kernels need their parameter's layout
                restored = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)
            self._optimizer.state[weight][key] = restored
        if self._scaler.is_enabled() and (saved := section(state, "scaler")):
            position = {"scale": float(saved["scale"]), "_growth_tracker": int(saved["clean_steps"])}
            self._scaler.load_state_dict(self._scaler.state_dict() | position)


def section(state: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    prefix = f"{name}."
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
