"""Turns steps into one process's batches, here or ahead of time in workers."""

import heapq
import math
import os
import signal
import sys
import time
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from stoker.engine.plan import Plan
from stoker.engine.signals import STOP_SIGNALS, exit_with
from stoker.hardware import Device
from stoker.tasks.protocol import Batch, Samples, Step, Unit

MORE_PASSES = 1.1  # after some number of them has not sufficed


class Share(NamedTuple):
    """One process's part of the work."""

    micro_batch: int
    rank: int = 0
    processes: int = 1


def _even_part(items: Any, number: int, parts: int) -> Any:
    size, longer = divmod(len(items), parts)
    start = number * size + min(number, longer)
    return items[start : start + size + (number < longer)]


def divide(units: Sequence[Unit], share: Share) -> list[Sequence[Unit]]:
    """The fewest even passes within the micro-batch, equally many for each process. No unit is split."""
    if units[0].size is not None:
        return _divide_by_size(units, share)
    passes = math.ceil(math.ceil(len(units) / share.processes) / _units_per_pass(units, share.micro_batch))
    own = _even_part(units, share.rank, share.processes)
    return [_even_part(own, number, passes) for number in range(passes)]


def _units_per_pass(units: Sequence[Unit], micro_batch: int) -> int:
    return max(1, micro_batch // max(len(unit.indices) for unit in units))


def total_size(units: Iterable[Unit]) -> float:
    return sum(unit.size or 0 for unit in units)


def _divide_by_size(units: Sequence[Unit], share: Share) -> list[Sequence[Unit]]:
    """Largest first, each unit joins the emptiest pass, so that the processes finish together."""
    largest_first = sorted(units, key=lambda unit: -(unit.size or 0))
    passes = math.ceil(total_size(units) / share.processes / share.micro_batch)
    while True:
        parts: list[list[Unit]] = [[] for _ in range(passes * share.processes)]
        loads = [(0.0, number) for number in range(len(parts))]
        for unit in largest_first:
            load, number = loads[0]
            parts[number].append(unit)
            heapq.heapreplace(loads, (load + (unit.size or 0), number))
        if max(loads)[0] <= share.micro_batch or len(parts) >= len(units):
            return list(parts[share.rank :: share.processes])
        passes = math.ceil(passes * MORE_PASSES)


def _batch_or_filler(
    samples: Samples, units: Sequence[Unit], spares: Iterable[Unit], step: Step | None
) -> Batch:
    """A process with nothing to do still joins the others' collectives, on a unit that counts for nothing."""
    batch = samples.batch(units, step) if units else Batch({}, 0)
    if batch.samples:
        return batch
    fillers = (samples.batch([unit], step) for unit in spares)
    filler = next((one for one in fillers if one.tensors), Batch({}, 0))
    return Batch(filler.tensors, 0, skipped=batch.skipped, facts=filler.facts)


class TrainingPasses(Dataset[list[Batch]]):
    """The passes of a step, by its number."""

    def __init__(self, samples: Samples, plan: Plan, share: Share) -> None:
        self._samples, self._plan, self._share = samples, plan, share

    def __getitem__(self, number: int) -> list[Batch]:
        step = Step(number, self._plan.steps)
        units = self._samples.units(self._plan.order.indices(number), step)
        spares = units if self._share.processes > 1 else []
        return [_batch_or_filler(self._samples, part, spares, step) for part in divide(units, self._share)]


class Feed:
    """A process's training passes, step after step.

    Start it before the model is built: a worker forked later would keep a copy of all that then changes.
    """

    def __init__(self, samples: Samples, plan: Plan, share: Share, workers: int, device: Device) -> None:
        self.samples, self.plan = samples, plan
        self._share, self._workers, self._device = share, workers, device
        self._loader: Generator[list[Batch], None, None] | None = None
        self._next = 0
        self.waited = 0.0  # for the latest step

    def start(self, step: int) -> None:
        self.close()
        passes, steps = TrainingPasses(self.samples, self.plan, self._share), range(step, self.plan.steps + 1)
        self._loader, self._next = load(passes, steps, self._workers, self._device), step

    def passes(self, step: int, micro_batch: int) -> list[Batch]:
        if (step, micro_batch) != (self._next, self._share.micro_batch):
            self._share = self._share._replace(micro_batch=micro_batch)
            self.start(step)
        assert self._loader
        self._next += 1
        began = time.monotonic()
        passes = next(self._loader)
        self.waited = time.monotonic() - began
        return passes

    def close(self) -> None:
        if self._loader:
            self._loader.close()


def largest_pass(samples: Samples, plan: Plan, micro_batch: int) -> Batch:
    step = Step(plan.steps, plan.steps)
    units = samples.units(samples.largest(plan.order.batch_size), step)
    count = _units_per_pass(units, micro_batch) if units[0].size is None else 1
    while units[0].size is not None and count < len(units) and total_size(units[:count]) < micro_batch:
        count += 1
    return _batch_or_filler(samples, units[:count], units, step)


class ValidationPasses(Dataset[Batch]):
    """The passes over a process's stretch of a split."""

    def __init__(self, samples: Samples, share: Share) -> None:
        self._samples, self._share = samples, share
        self._own = _even_part(range(len(samples)), share.rank, share.processes)
        self._by_size = None
        if samples.units(np.array([0]), None)[0].size is not None:
            self._by_size = divide(samples.units(np.arange(len(samples)), None), share)

    def __len__(self) -> int:
        if self._by_size:
            return len(self._by_size)
        return math.ceil(math.ceil(len(self._samples) / self._share.processes) / self._share.micro_batch)

    def __getitem__(self, number: int) -> Batch:
        samples, size = self._samples, self._share.micro_batch
        if self._by_size:
            units = self._by_size[number]
        else:
            indices = self._own[number * size : (number + 1) * size]
            units = samples.units(np.array(indices), None) if indices else []
        others = range(len(samples) if self._share.processes > 1 else 0)
        spares = (samples.units(np.array([index]), None)[0] for index in others)
        return _batch_or_filler(samples, units, spares, None)


def load(dataset: Dataset[Any], keys: range, workers: int, device: Device) -> Generator[Any, None, None]:
    """The workers start now, and end when the result is closed."""
    batches = _load(dataset, keys, min(workers, len(keys) // 2), device)
    next(batches)
    return batches


def _load(dataset: Dataset[Any], keys: range, workers: int, device: Device) -> Generator[Any, None, None]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=device.place.type == "cuda",
        worker_init_fn=partial(_start_worker, os.getpid()),
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        generator=torch.Generator(),  # or the loader would draw from the stream that dropout uses
    )
    batches = iter(loader)
    try:
        yield None
        yield from batches
    finally:
        # Left to the collector, this would not happen while a traceback holds the iterator.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _start_worker(parent: int, _worker: int) -> None:
    # A scheduler signals every process of a job, and the run needs its workers until it is saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with(parent)
