"""Turns steps into batches, in this process or ahead of time in workers."""

import math
import signal
import sys
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from stoker.engine.plan import Plan
from stoker.engine.signals import STOP_SIGNALS
from stoker.hardware import Device
from stoker.tasks.protocol import Batch, Samples, Step, Unit


def divide(units: Sequence[Unit], micro_batch: int) -> list[Sequence[Unit]]:
    """The fewest even passes of at most `micro_batch` samples. A unit is never split."""
    units_per_pass = max(1, micro_batch // max(len(unit.indices) for unit in units))
    parts = np.array_split(np.arange(len(units)), math.ceil(len(units) / units_per_pass))
    return [units[part[0] : part[-1] + 1] for part in parts]


class TrainingPasses(Dataset[list[Batch]]):
    """The passes of a step, by its number."""

    def __init__(self, samples: Samples, plan: Plan) -> None:
        self._samples, self._plan = samples, plan

    def __getitem__(self, number: int) -> list[Batch]:
        step = Step(number, self._plan.steps)
        units = self._samples.units(self._plan.order.indices(number), step)
        return [self._samples.batch(part, step) for part in divide(units, self._plan.micro_batch)]


class ValidationPasses(Dataset[Batch]):
    """The pass that starts at a sample."""

    def __init__(self, samples: Samples, size: int) -> None:
        self._samples, self._size = samples, size

    def __getitem__(self, start: int) -> Batch:
        indices = np.arange(start, min(start + self._size, len(self._samples)))
        return self._samples.batch(self._samples.units(indices, None), None)


def load(dataset: Dataset[Any], keys: range, workers: int, device: Device) -> Generator[Any, None, None]:
    workers = min(workers, len(keys) // 2)
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=device.place.type == "cuda",
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),  # or the loader would draw from the stream that dropout uses
    )
    batches = iter(loader)
    try:
        yield from batches
    finally:
        # Left to the collector, this would not happen while a traceback holds the iterator.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _ignore_stop_signals(_worker: int) -> None:
    """A scheduler signals every process of a job, and the run needs its workers until it is saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
