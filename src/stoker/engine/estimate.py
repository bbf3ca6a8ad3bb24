"""Estimates a run's memory and time from shapes alone: the model lives on the meta device."""

import time
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from stoker.engine.loading import divide
from stoker.engine.pace import Workload
from stoker.engine.plan import Plan
from stoker.hardware import DTYPES, Device
from stoker.spec import TrainSection
from stoker.tasks.protocol import Samples, Step, Task

# The share of its matrix-product rate that a device keeps up over a whole step.
EFFICIENCY = {"cpu": 0.6, "cuda": 0.3, "mps": 0.3}
# The backward pass holds gradients beside the saved activations, and allocators leave gaps.
ACTIVATION_OVERHEAD = 1.5


def estimate(task: Task, model: nn.Module, samples: Samples, plan: Plan) -> dict[str, Any]:
    device = plan.device
    # The first batch is a full one, and the last step is the costliest.
    step = Step(plan.steps, plan.steps)
    batch = samples.batch(divide(samples.units(plan.order.indices(1), step), plan.micro_batch)[0], step)
    state = sum(_bytes_per_element(weight, task.spec.train) * weight.numel() for weight in model.parameters())
    weights = {id(weight.untyped_storage()) for weight in model.parameters()}
    saved = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in weights:
            # Autocast does not act on the meta device, so everything here is fp32.
            narrowing = 4 // device.dtype.itemsize if tensor.is_floating_point() else 1
            saved[id(storage)] = storage, storage.nbytes() // narrowing
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
            terms = task.loss(model.train(batch.samples > 1), batch.on(torch.device("meta")))
        torch.stack(list(terms.values())).sum().backward()
    step_flops = counter.get_total_flops() * plan.order.batch_size / max(1, batch.samples)

    workload = Workload(plan, samples)
    steps = workload.after(0) + workload.validation * plan.validations_after(0)
    rate = _matrix_product_rate(device) * EFFICIENCY[device.place.type]
    program = psutil.Process().memory_info().rss if device.place.type == "cpu" else 0
    activations = ACTIVATION_OVERHEAD * sum(size for _, size in saved.values())
    return {"memory_bytes": int(program + state + activations), "seconds": step_flops * steps / rate}


def _bytes_per_element(weight: Tensor, train: TrainSection) -> int:
    """For the weight, its gradient, the optimizer's states and the average."""
    average = 4 if train.average else 0
    if not weight.requires_grad:
        return weight.element_size() + average
    states = 4 if train.optimizer == "sgd" else 8
    if train.optimizer == "anyprecision":
        states = DTYPES[train.momentum_dtype].itemsize + DTYPES[train.variance_dtype].itemsize
        if train.weight_dtype == "bf16":
            return 4 + states + 2 * train.kahan + average
    return 8 + states + average


def _matrix_product_rate(device: Device) -> float:
    size = 1024 if device.place.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=device.dtype, device=device.place)
    fastest = float("inf")
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * size**3 / fastest
