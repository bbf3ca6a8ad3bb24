"""How long a run is, and how its work is divided."""

import math
import sys
from dataclasses import dataclass

import torch

from stoker.engine.order import SampleOrder
from stoker.errors import InputError
from stoker.hardware import Device, choose_device
from stoker.spec import Spec
from stoker.tasks.protocol import Samples

MAX_STEPS_BETWEEN_VALIDATIONS = 2000
MAX_WORKERS = 8


@dataclass(frozen=True)
class Plan:
    device: Device
    order: SampleOrder
    steps: int
    eval_every: int
    micro_batch: int
    workers: int
    validation_samples: int

    def validates_at(self, step: int) -> bool:
        return self.validation_samples > 0 and (step % self.eval_every == 0 or step == self.steps)

    def validations_after(self, step: int) -> int:
        if self.validation_samples == 0 or step >= self.steps:
            return 0
        return math.ceil(self.steps / self.eval_every) - step // self.eval_every


def device_for(spec: Spec) -> Device:
    run = spec.run
    if run.processes not in ("auto", 1) or run.strategy in ("zero2", "fsdp") or run.offload == "optimizer":
        raise InputError(
            "This version trains in one process on one device. "
            "Leave run.processes, run.strategy and run.offload at auto."
        )
    return choose_device(run.device, run.precision)


def make_plan(spec: Spec, splits: dict[str, Samples], device: Device) -> Plan:
    """Also fills in the spec's keys that the task has left open."""
    train = spec.train
    assert train.batch_size
    order = SampleOrder(splits["train"].sources(), train.batch_size, train.seed)
    steps = train.steps or (train.epochs or 1) * order.steps_per_epoch
    held = len(splits.get("val", ()))
    # Whole epochs, and enough of them that validation stays a small part of the run.
    epochs_apart = max(1, math.ceil(held / order.epoch_size))
    eval_every = train.eval_every or min(epochs_apart * order.steps_per_epoch, MAX_STEPS_BETWEEN_VALIDATIONS)
    train.eval_every = eval_every
    train.fill(schedule="cosine", betas=(0.9, 0.999))
    if train.schedule in ("step", "exponential"):
        train.fill(decay_steps=math.ceil(steps / 3))
    is_narrow = train.optimizer == "anyprecision" and device.precision == "bf16"
    train.fill(weight_dtype="bf16" if is_narrow else "fp32")
    if train.weight_dtype == "bf16" and device.precision != "bf16":
        raise InputError(
            f"train.weight_dtype=bf16 cannot train in {device.precision}. Set run.precision=bf16."
        )
    return Plan(device, order, steps, eval_every, pass_size(spec), worker_count(spec, device), held)


def pass_size(spec: Spec) -> int:
    assert spec.train.batch_size
    wanted = spec.run.micro_batch
    return spec.train.batch_size if wanted == "auto" else min(wanted, spec.train.batch_size)


def worker_count(spec: Spec, device: Device) -> int:
    if spec.run.workers != "auto":
        return spec.run.workers
    if sys.platform != "linux":
        return 0  # a worker there runs the user's script again, unless that guards against it
    cores = torch.get_num_threads()
    # On the CPU, workers take cores from the model.
    return min(MAX_WORKERS, cores // 8 if device.place.type == "cpu" else cores - 1)
