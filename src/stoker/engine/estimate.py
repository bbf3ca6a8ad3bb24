"""The memory and the time that a layout takes on some hardware."""

import math
import time
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from stoker.engine.footprint import Footprint
from stoker.engine.plan import Layout
from stoker.hardware import DTYPES, Device
from stoker.spec import TrainSection


class Speeds(NamedTuple):
    """Typical of a kind of device. They are fixed, so that a run gets the same plan each time it starts."""

    products: float  # operations a second in a large matrix product
    efficiency: float  # the share of that rate that a pass keeps up
    memory: float  # bytes a second
    call: float  # seconds for any one operation, forward and backward
    link: float  # bytes a second between processes
    host_update: float = 1e9  # parameters a second in the offloaded optimizers of a host
    host_link: float = 12e9


SPEEDS = {
    "cpu": Speeds(1e12, 0.6, 30e9, 30e-6, 1e9),
    "cuda": Speeds(125e12, 0.4, 600e9, 30e-6, 12e9),
    "mps": Speeds(5e12, 0.3, 200e9, 60e-6, 1e9),
}
# Python, torch and its libraries on a host; kernels' workspaces on a GPU.
PROGRAM_BYTES = {"cpu": 0.85e9, "cuda": 0.1e9, "mps": 0.3e9}
SHARED_BYTES = 0.2e9  # of that, what the processes of one host do not each count
HEAP_GAPS = 1.2
PINNING = 1.2  # torch rounds each pinned tensor up to a power of two
LIVE_ACTIVATIONS = 3  # of the widest kind, beside the kept ones
SHARDING_OVERHEAD = {"ddp": 1.0, "zero2": 1.1, "fsdp": 1.15}


@dataclass(frozen=True)
class Hardware:
    device: Device
    processes: int
    memory: float  # both are per process
    host_memory: float

    @property
    def kind(self) -> str:
        return self.device.place.type


class Memory(NamedTuple):
    """Of the first process, which needs the most."""

    device: int
    host: int  # beside a GPU


class Estimator:
    """`share` is the most samples that one process gets in a step."""

    def __init__(self, footprint: Footprint, train: TrainSection, hardware: Hardware, share: int) -> None:
        self.footprint, self.hardware, self.share = footprint, hardware, share
        shares_pages = hardware.kind == "cpu" and hardware.processes > 1
        self.program = PROGRAM_BYTES[hardware.kind] - SHARED_BYTES * shares_pages
        self._train, blocks = train, footprint.blocks
        self._parts = [*blocks, footprint.rest]
        # By the number of blocks that are recomputed.
        self._freed = [0, *accumulate(max(0, cost.kept - cost.entering) for cost in blocks)]
        self._freed_weights = [0, *accumulate(cost.kept_weights for cost in blocks)]
        self._revived = [0, *accumulate((cost.kept for cost in blocks), max)]
        self._repeated = [0, *accumulate(cost.forward for cost in blocks)]
        self._kept = sum(cost.kept for cost in self._parts)
        self._kept_weights = sum(cost.kept_weights for cost in self._parts)
        self._operations = sum(cost.forward + cost.backward for cost in self._parts)
        self._calls = sum(cost.calls for cost in self._parts)

    def passes(self, layout: Layout) -> int:
        return math.ceil(self.share / layout.micro_batch)

    def memory(self, layout: Layout, with_copy: bool = False) -> Memory:
        """`with_copy` counts the buffers that let a checkpoint be written in the background."""
        kind, processes = self.hardware.kind, self.hardware.processes
        state = gradients = offloaded = copies = best_model = 0.0
        for (shardable, trained, weight), count in self.footprint.weights.items():
            others = self._state_bytes(weight) * trained
            own = count / processes if shardable and layout.sharded else count
            if shardable and layout.offload == "optimizer" and kind == "cuda":
                offloaded += own * (weight + others + weight * trained)
            else:
                paged = others * (kind == "cuda" and self._train.optimizer.startswith("paged"))
                offloaded += own * paged
                state += own * (weight + others - paged)
                gradients += own * weight * trained
            copies += count / processes * (weight + others) * trained * with_copy
            best_model += 4 * count * (trained or self.footprint.saves_frozen)  # on its way to the disk

        samples, blocks = min(layout.micro_batch, self.share), layout.recompute
        per_sample = self._kept - self._freed[blocks] + self._revived[blocks]
        working = samples * (per_sample + LIVE_ACTIVATIONS * self.footprint.widest)
        if layout.sharded:
            working += self._gathered(layout)
        else:
            working += self._kept_weights - self._freed_weights[blocks]
        has_buckets, accumulates = processes > 1 and not layout.sharded, self.passes(layout) > 1
        state += gradients * has_buckets
        if accumulates:
            working += gradients
        elif not has_buckets:  # they grow as the activations go
            working = max(working, gradients) + min(working, gradients) / 4

        if kind == "cuda":
            host = PROGRAM_BYTES["cpu"] + (offloaded + copies) * PINNING + best_model * (not layout.sharded)
            return Memory(int(self.program + state + working), int(host))
        # The best model's copy is made between two steps.
        working = max(working * (1 if layout.sharded else HEAP_GAPS), best_model)
        return Memory(int(self.program + state + copies + working), 0)

    def step_seconds(self, layout: Layout, products: float | None = None) -> float:
        """`products` is the device's measured rate, in place of a typical one."""
        speeds, processes = SPEEDS[self.hardware.kind], self.hardware.processes
        passes, weights = self.passes(layout), self.footprint.weights
        total, trained = sum(weights.values()), sum(count for kind, count in weights.items() if kind.trained)
        operations = self.share * (self._operations + self._repeated[layout.recompute])
        seconds = operations / ((products or speeds.products) * speeds.efficiency)
        seconds += passes * (self._calls * speeds.call + (6 * total + 12 * trained) / speeds.memory)

        gathers = {"ddp": 0, "zero2": 1, "fsdp": 2 * passes}[layout.strategy]
        traffic = 4 * (gathers * total + trained * (passes if layout.sharded else 2))
        seconds += traffic * (processes - 1) / processes / speeds.link
        if layout.offload == "optimizer":
            seconds += traffic / speeds.host_link / processes + trained / speeds.host_update
        else:
            seconds += 32 * trained / speeds.memory
        return seconds * SHARDING_OVERHEAD[layout.strategy]

    def _gathered(self, layout: Layout) -> float:
        """The whole weights on the device, and the buffers that one block's collectives go through."""
        narrow, blocks = self.hardware.device.dtype.itemsize, self.footprint.block_weights
        total = sum(count for kind, count in self.footprint.weights.items() if kind.shardable)
        rest, largest = total - sum(blocks), max(blocks, default=0)
        whole = total if layout.strategy == "zero2" else rest + min(sum(blocks), 2 * largest)
        return whole * narrow + max(largest, rest) * (2 * narrow + 8)

    def _state_bytes(self, weight: int) -> int:
        """Of the optimizer's states and the average, for a trained weight of this many bytes."""
        train = self._train
        states = 4 if train.optimizer == "sgd" else 2 if train.optimizer.endswith("8bit") else 8
        if train.optimizer == "anyprecision":
            states = DTYPES[train.momentum_dtype].itemsize + DTYPES[train.variance_dtype].itemsize
            states += 2 * (train.kahan and weight == 2)
        return states + 4 * bool(train.average)


def matrix_product_rate(device: Device) -> float:
    size = 1024 if device.place.type == "cpu" else 8192
    matrix = torch.ones(size, size, dtype=device.dtype, device=device.place)
    fastest = float("inf")
    for _ in range(4):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * size**3 / fastest
