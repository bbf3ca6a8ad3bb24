"""Scores a model on a split. Each sample counts once, however the split is divided."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import nn

from stoker.engine.loading import ValidationPasses, load
from stoker.engine.plan import pass_size, worker_count
from stoker.errors import Fault, InputError
from stoker.hardware import Device
from stoker.tasks.protocol import Metrics, Samples, Task


def validate(
    task: Task, model: nn.Module, samples: Samples, device: Device, skip: Callable[[Fault], None]
) -> Metrics:
    model.eval()
    size = pass_size(task.spec)
    starts = range(0, len(samples), size)
    totals: dict[str, Any] = {}
    with closing(
        load(ValidationPasses(samples, size), starts, worker_count(task.spec, device), device)
    ) as batches:
        for batch in batches:
            for fault in batch.skipped:
                skip(fault)
            if batch.samples:
                with torch.no_grad(), device.autocast():
                    values = task.measure(model, batch.on(device.place))
                totals = {name: totals[name] + value if totals else value for name, value in values.items()}
    if not totals:
        raise InputError("No validation sample can be read any more. Restore the data, then try again.")
    return task.metrics(totals)


def numbers(metrics: Metrics) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
