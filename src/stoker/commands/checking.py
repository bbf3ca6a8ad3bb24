"""Reads a spec's data, and plans its run for this machine or for one that the user describes."""

import math
from dataclasses import asdict
from typing import Any

import torch

from stoker.commands.launching import process_count
from stoker.commands.scan import empty_splits, own_hardware
from stoker.engine.checkpoints import AUTO_SECONDS
from stoker.engine.doubts import doubts
from stoker.engine.estimate import SPEEDS, Hardware, matrix_product_rate
from stoker.engine.optimizers import parameter_groups
from stoker.engine.pace import Workload
from stoker.engine.plan import make_plan
from stoker.engine.planner import planner_for
from stoker.engine.team import Team
from stoker.engine.weights import skeleton
from stoker.errors import DataError, InputError
from stoker.hardware import Device, choose_device
from stoker.spec import Spec
from stoker.tasks.protocol import Data, Task
from stoker.tasks.registry import build_task


def check(spec: Spec, gpus: int | None, gpu_memory: float | None, module: Any) -> dict[str, Any]:
    is_described = bool(gpus or gpu_memory)
    hardware = _described(spec, gpus, gpu_memory) if is_described else _present(spec)
    task = build_task(spec, module=module)
    result: dict[str, Any] = {
        "ok": False,
        "parameters": None,
        "trainable_parameters": None,
        "samples": {"train": 0, "val": 0},
        "plan": None,
        "faults": [],
        "warnings": [],
        "notes": [],
    }
    try:
        data = task.prepare()
    except DataError as error:
        return result | {"faults": [asdict(error.fault)]}
    model = skeleton(task)
    parameter_groups(model, task.layers(model), spec.train)  # refuses a pattern that matches nothing
    empty = empty_splits(data, spec)
    plan = None if empty else _plan(task, data, hardware, is_described)
    return (result | task.count_parameters(model) | data.findings) | {
        "ok": bool(plan and plan["fits"]) and (spec.data.skip_bad or not data.faults),
        "samples": result["samples"] | {name: len(split) for name, split in data.splits.items()},
        "plan": plan,
        "faults": [asdict(fault) for fault in empty + data.faults],
        "warnings": data.warnings,
        "notes": data.notes,
    }


def _present(spec: Spec) -> Hardware:
    count = process_count(spec.run)
    device = choose_device(spec.run.device, spec.run.precision, (0, count) if count > 1 else None)
    return own_hardware(spec, device, Team(size=count, local_size=count))


def _described(spec: Spec, gpus: int | None, gigabytes: float | None) -> Hardware:
    if gigabytes is None:
        if not torch.cuda.is_available():
            raise InputError("This machine has no GPU to go by. Add --gpu-memory, as in --gpu-memory 24.")
        gigabytes = choose_device("cuda").total_memory() / 1e9
    precision = "bf16" if spec.run.precision == "auto" else spec.run.precision
    name = f"GPUs of {gigabytes:g} GB, taken to reach {SPEEDS['cuda'].products / 1e12:g} TFLOP/s"
    device = Device(torch.device("cuda"), precision, name, [])
    count = gpus or (1 if spec.run.processes == "auto" else spec.run.processes)
    return Hardware(device, count, gigabytes * 1e9, math.inf)


def _plan(task: Task, data: Data, hardware: Hardware, is_described: bool) -> dict[str, Any]:
    spec, samples, device = task.spec, data.splits["train"], hardware.device
    plan = make_plan(spec, data.splits, device.precision)
    planner = planner_for(task, samples, plan, hardware)
    layout = planner.choose()
    data.warnings += doubts(spec.train, plan, planner, layout)

    rate = None if is_described else matrix_product_rate(device)
    if rate and hardware.kind == "cpu":
        rate /= hardware.processes  # they share the cores
    workload = Workload(plan, samples)
    steps = workload.after(0) + workload.validation * (plan.validations_after(0) + task.scores_untuned)
    seconds = steps * planner.estimator.step_seconds(layout, rate)
    every = spec.run.checkpoint_every
    saves_midway = seconds > AUTO_SECONDS if every == "auto" else every < plan.steps
    memory = planner.estimator.memory(layout, saves_midway and planner.has_room_for_a_copy(layout))
    # The system counts the pages of the cache that a process has read, though it can take them back.
    read = min(1, plan.steps * plan.order.batch_size / hardware.processes / len(samples))
    mapped = sum(split.mapped_bytes() * (read if split is samples else 1) for split in data.splits.values())
    fits = planner.fits(layout)
    return {
        "device": device.name,
        "precision": device.precision,
        "steps": plan.steps,
        "batch_size": plan.order.batch_size,
        "processes": hardware.processes,
        **layout._asdict(),
        "layout": layout.described(hardware.processes),
        "fits": fits,
        "reason": planner.reason(layout) if fits else planner.advice(layout),
        "memory_bytes": int(memory.device + mapped * (hardware.kind == "cpu")),
        "host_memory_bytes": memory.host,
        "device_memory_bytes": int(hardware.memory),
        "seconds": seconds,
    }
