"""How long a run is, and how its work is divided."""

import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

from stoker import wording
from stoker.engine.order import SampleOrder
from stoker.errors import InputError
from stoker.hardware import Device, core_count
from stoker.spec import Spec
from stoker.tasks.protocol import Samples

MAX_STEPS_BETWEEN_VALIDATIONS = 2000
MAX_WORKERS = 8


@dataclass(frozen=True)
class Plan:
    """The steps of a run, which are the same on any hardware."""

    order: SampleOrder
    steps: int
    eval_every: int
    validation_samples: int

    def validates_at(self, step: int) -> bool:
        return self.validation_samples > 0 and (step % self.eval_every == 0 or step == self.steps)

    def validations_after(self, step: int) -> int:
        if self.validation_samples == 0 or step >= self.steps:
            return 0
        return math.ceil(self.steps / self.eval_every) - step // self.eval_every


class Layout(NamedTuple):
    """How a step is laid out on the hardware."""

    strategy: str
    offload: str
    micro_batch: int
    recompute: int

    @property
    def sharded(self) -> bool:
        return self.strategy != "ddp"

    def described(self, processes: int) -> str:
        parts = [
            "1 process" if processes == 1 else f"{processes} processes",
            self.strategy if processes > 1 or self.sharded else "",
            "optimizer offloaded" if self.offload == "optimizer" else "",
            f"{wording.counted(self.micro_batch, 'sample')} a pass",
            f"{wording.counted(self.recompute, 'block')} recomputed" if self.recompute else "",
        ]
        return ", ".join(part for part in parts if part)


def make_plan(spec: Spec, splits: dict[str, Samples], precision: str) -> Plan:
    """Also fills in the spec's keys that the task has left open."""
    train = spec.train
    assert train.batch_size
    order = SampleOrder(splits["train"].sources(), train.batch_size, train.seed, splits["train"].shards())
    steps = train.steps or (train.epochs or 1) * order.steps_per_epoch
    held = len(splits.get("val", ()))
    # Whole epochs, and enough of them that validation stays a small part of the run.
    epochs_apart = max(1, math.ceil(held / order.epoch_size))
    eval_every = train.eval_every or min(epochs_apart * order.steps_per_epoch, MAX_STEPS_BETWEEN_VALIDATIONS)
    train.eval_every = eval_every
    train.fill(schedule="cosine", betas=(0.9, 0.999))
    if train.schedule in ("step", "exponential"):
        train.fill(decay_steps=math.ceil(steps / 3))
    is_narrow = train.optimizer == "anyprecision" and precision == "bf16"
    train.fill(weight_dtype="bf16" if is_narrow else "fp32")
    if train.weight_dtype == "bf16" and precision != "bf16":
        raise InputError(f"train.weight_dtype=bf16 cannot train in {precision}. Set run.precision=bf16.")
    return Plan(order, steps, eval_every, held)


def worker_count(spec: Spec, device: Device, local_processes: int) -> int:
    if spec.run.workers != "auto":
        return spec.run.workers
    if sys.platform != "linux":
        return 0  # a worker there runs the user's script again, unless that guards against it
    cores = max(1, core_count() // local_processes)
    # On the CPU, workers take cores from the model.
    return min(MAX_WORKERS, cores // 16 if device.place.type == "cpu" else cores - 1)
