"""The processes of a run, and what they tell each other outside the passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stoker.engine.watch import Pulse
from stoker.hardware import Device

Value = TypeVar("Value")

# The watch ends a hung run, and says where it hangs. torch's own timeouts would only get there first.
NO_TIMEOUT = timedelta(days=7)


@dataclass
class Team:
    """Every process calls the methods in the same order. By default it is one process on its own."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store: dist.Store | None = None
    launched: bool = False  # by stoker or by torchrun, which then answers a second Ctrl-C
    pulse: Pulse = field(default_factory=Pulse)
    talking: Any = None  # gloo groups, so that neither waits for a GPU's queue
    saving: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @contextmanager
    def connected(self, device: Device) -> Iterator[None]:
        if self.talking is not None:
            yield
            return
        is_own = not dist.is_initialized()
        if is_own:
            on_gpu = device.place.type == "cuda"
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=self.store if self.store and self.size > 1 else dist.HashStore(),
                rank=self.rank,
                world_size=self.size,
                timeout=NO_TIMEOUT,
                device_id=device.place if on_gpu else None,
            )
        self.talking, self.saving = (dist.new_group(backend="gloo", timeout=NO_TIMEOUT) for _ in range(2))
        in_step = self.size == 1
        try:
            yield
            in_step = True
        finally:
            # After a failure the others may be inside any collective, and closing would wait for them.
            if in_step:
                self.talking = self.saving = None
                if is_own:
                    dist.destroy_process_group()

    def gather(self, value: Value, group: Any = None) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group or self.talking)
        return values

    def from_leader(self, make: Callable[[], Value]) -> Value:
        values: list[Any] = [make() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, self.talking)
        return values[0]

    def add_up(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, dist.ReduceOp.SUM)

    def highest(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, dist.ReduceOp.MAX)

    def meet(self) -> None:
        self.add_up(0)

    def _reduce(self, numbers: tuple[float, ...], operation: Any) -> list[float]:
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(tensor, operation, self.talking)
        return tensor.tolist()
