"""Picks the fastest layout that fits, and says why, or what would fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from stoker import wording
from stoker.engine.estimate import Estimator, Hardware
from stoker.engine.footprint import Footprint, trace
from stoker.engine.loading import largest_pass, total_size
from stoker.engine.plan import Layout, Plan
from stoker.engine.weights import skeleton
from stoker.errors import InputError
from stoker.spec import BITSANDBYTES_OPTIMIZERS, Spec
from stoker.tasks.protocol import Samples, Step, Task

HEADROOM = 0.88  # of the memory, a plan takes no more if another does
NEARLY = 1.03  # a saving below this is not worth a slower plan
SHRINKING = 0.75  # after running out, what the next plan takes of the last
TRACED_SAMPLES = 4
PINS = ("strategy", "offload", "micro_batch", "recompute")


def planner_for(task: Task, samples: Samples, plan: Plan, hardware: Hardware) -> "Planner":
    units = samples.units(samples.largest(plan.order.batch_size), Step(plan.steps, plan.steps))
    if units[0].size is None:
        count, unit = len(units), max(len(unit.indices) for unit in units)
        batch = largest_pass(samples, plan, TRACED_SAMPLES)
    else:  # all is counted in units of the largest size
        count, unit = math.ceil(total_size(units)), 1
        batch = replace(largest_pass(samples, plan, 1), samples=1)
    footprint = trace(task, skeleton(task), batch, hardware.device)
    return Planner(
        task.spec,
        footprint,
        hardware,
        count,
        unit,
        samples.ample_on_a_cpu if hardware.kind == "cpu" else None,
    )


def _thrift(layout: Layout) -> tuple[int, ...]:
    sharding = ("ddp", "zero2", "fsdp").index(layout.strategy)
    return sharding, layout.offload == "optimizer", -layout.micro_batch, layout.recompute


class Planner:
    def __init__(
        self,
        spec: Spec,
        footprint: Footprint,
        hardware: Hardware,
        units: int,
        unit: int,
        ample: int | None = None,
    ) -> None:
        self._spec, self.footprint, self.hardware = spec, footprint, hardware
        self._units, self._unit, self._ample = units, unit, ample
        self.estimator = Estimator(
            footprint, spec.train, hardware, math.ceil(units / hardware.processes) * unit
        )
        run = spec.run
        if hardware.kind == "mps" and (run.offload == "optimizer" or run.strategy in ("zero2", "fsdp")):
            raise InputError(
                "An Apple GPU cannot shard or offload. Leave run.strategy and run.offload at auto."
            )

    def choose(self) -> Layout:
        """If nothing fits, the smallest."""
        layouts = self._layouts()
        room = max(HEADROOM * self.hardware.memory, NEARLY * min(map(self._need, layouts)))
        if roomy := [layout for layout in layouts if self._need(layout) <= room and self.fits(layout)]:
            return min(roomy, key=self._preference)
        return min(layouts, key=lambda one: (not self.fits(one), self._need(one), self._preference(one)))

    def smaller(self, layout: Layout) -> Layout | None:
        """What to try after this layout has run out of memory. It gives up something, and regains nothing."""
        leaner = [
            other
            for other in self._layouts(shrinking=True)
            if other != layout
            and all(new >= old for new, old in zip(_thrift(other), _thrift(layout), strict=True))
            and self.estimator.memory(other).host <= self.hardware.host_memory
        ]
        fixed = self.estimator.program
        target = fixed + (self._need(layout) - fixed) * SHRINKING
        enough = [other for other in leaner if self._need(other) <= target and not self.footprint.unknown]
        # The estimate has been wrong once, so this is worth a try even where it promises little.
        half = min(layout.micro_batch - 1, math.ceil(layout.micro_batch / 2))
        halved = [other for other in leaner if other[:2] == layout[:2] and other.micro_batch <= half]
        if options := enough or halved:
            return min(options, key=self._preference)
        return min(leaner, key=self._need, default=None)

    def fits(self, layout: Layout, tolerance: float = 1.0) -> bool:
        device, host = self.estimator.memory(layout)
        return device <= tolerance * self.hardware.memory and host <= tolerance * self.hardware.host_memory

    def has_room_for_a_copy(self, layout: Layout) -> bool:
        """Without it, training waits until each checkpoint is written."""
        device, host = self.estimator.memory(layout, with_copy=True)
        if self.hardware.kind == "cuda":
            return host <= HEADROOM * self.hardware.host_memory
        return device <= HEADROOM * self.hardware.memory

    def reason(self, layout: Layout) -> str:
        pinned = [f"run.{key}" for key in PINS if getattr(self._spec.run, key) != "auto"]
        given = f", with {' and '.join(pinned)} as given" if pinned else ""
        fastest = min(self._layouts(), key=self._preference)
        text = f"It is the fastest plan{given}."
        if layout != fastest:
            other, need = fastest.described(self.hardware.processes), wording.gigabytes(self._need(fastest))
            text = f"It is the fastest that fits{given}. The fastest of all ({other}) needs {need}."
            if layout.recompute and self.footprint.trains_batch_norm:
                text += " Recomputing comes before smaller passes, which batch norm would notice."
        if self._spec.run.strategy == "ddp" and layout.sharded:
            text += " Offloading divides the optimizer's state, which turns ddp into zero2."
        if not self.has_room_for_a_copy(layout):
            text += " The host has no room for a copy of the state, so training waits for each save."
        if self.footprint.unknown:
            text += f" The activations could not be sized: {self.footprint.unknown}"
        return text

    def advice(self, layout: Layout, ran_out: bool = False) -> str:
        """What would fit, where this smallest layout does not."""
        hardware, (device, host) = self.hardware, self.estimator.memory(layout)
        verdict = f"needs {wording.gigabytes(device)} of {wording.gigabytes(hardware.memory)}"
        if ran_out:
            verdict = f"ran out of its {wording.gigabytes(hardware.memory)}"
            # Evidently the estimate is too low, or something else holds memory.
            hardware = replace(hardware, memory=min(hardware.memory, device * SHRINKING))
        elif host > hardware.host_memory:
            verdict = (
                f"needs {wording.gigabytes(host)} of the host's {wording.gigabytes(hardware.host_memory)}"
            )
        ways = ["more memory" if ran_out else "that much memory"]
        free = self._spec.model_copy(
            update={"run": self._spec.run.model_copy(update=dict.fromkeys(PINS, "auto"))}
        )
        for processes in (hardware.processes * 2**doubling for doubling in range(7)):
            other = Planner(
                free,
                self.footprint,
                replace(hardware, processes=processes),
                self._units,
                self._unit,
                self._ample,
            )
            if other.fits(choice := other.choose()):
                keys = " ".join(f"run.{key}={value}" for key, value in choice._asdict().items())
                same = processes == hardware.processes
                ways.append(keys if same else f"{processes} processes with this much memory each ({keys})")
                break
        return (
            f"Nothing fits in memory: the smallest plan ({layout.described(hardware.processes)}) {verdict}. "
            f"What would fit: {'; '.join(ways)}; or a smaller model or input."
        )

    def _need(self, layout: Layout) -> int:
        return self.estimator.memory(layout).device

    def _preference(self, layout: Layout) -> tuple[bool, int, float, int]:
        notices = self.footprint.trains_batch_norm
        splits = (layout.offload == "optimizer", self.estimator.passes(layout)) if notices else (False, 0)
        return *splits, self.estimator.step_seconds(layout), layout.recompute

    def _layouts(self, shrinking: bool = False) -> list[Layout]:
        """While shrinking, a given micro-batch is an upper limit, and a given recomputation a lower one."""
        run, share, blocks = self._spec.run, self.estimator.share, len(self.footprint.blocks)
        units = share // self._unit
        sizes = sorted({math.ceil(units / passes) * self._unit for passes in range(1, units + 1)})
        if self.footprint.trains_batch_norm and self.hardware.processes == 1:
            sizes = [size for size in sizes if size > 1] or sizes
        if run.micro_batch == "auto" and self._ample:
            sizes = sorted({min(size, self._ample) for size in sizes})
        if run.micro_batch != "auto":
            given = min(run.micro_batch, share)
            sizes = [given, *(size for size in sizes if shrinking and size < given)]
        least = 0 if run.recompute == "auto" else min(run.recompute, blocks)
        counts = range(least, (blocks if shrinking or run.recompute == "auto" else least) + 1)
        return [
            Layout(strategy, offload, size, count)
            for (strategy, offload), size, count in product(dict.fromkeys(self._placements()), sizes, counts)
        ]

    def _placements(self) -> Iterator[tuple[str, str]]:
        run, hardware = self._spec.run, self.hardware
        if self._spec.train.optimizer in BITSANDBYTES_OPTIMIZERS:
            yield "ddp", "none"
            return
        offloads = ["none", "optimizer"] if hardware.kind == "cuda" else ["none"]
        for offload in offloads if run.offload == "auto" else [run.offload]:
            if run.strategy == "auto":
                yield from [("ddp", offload)] if offload == "none" else []
                if offload == "optimizer" or hardware.processes > 1:
                    yield from [("zero2", offload), ("fsdp", offload)]
            elif run.strategy != "ddp" or offload == "none":
                yield run.strategy, offload
            elif run.offload == "optimizer":
                yield "zero2", offload
