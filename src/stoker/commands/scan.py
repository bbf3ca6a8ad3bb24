"""What the data scan means for a command: `check` lists it, and the others stop at its faults."""

from dataclasses import asdict
from typing import Any

import torch

from stoker import wording
from stoker.engine.doubts import doubts
from stoker.engine.estimate import estimate
from stoker.engine.learner import count_parameters
from stoker.engine.optimizers import parameter_groups
from stoker.engine.plan import device_for, make_plan
from stoker.errors import DataError, Fault, InputError, list_faults
from stoker.files import whole_folder
from stoker.runs.folder import Run
from stoker.spec import Spec
from stoker.tasks.protocol import Data, Earlier
from stoker.tasks.registry import task_type


def earlier(run: Run) -> Earlier:
    return Earlier(whole_folder(run.model_folder), run.origin.digests)


def _empty_splits(data: Data, spec: Spec) -> list[Fault]:
    return [
        Fault(
            str((getattr(spec.data, name) or spec.data.train)[0]),
            "no sample can be used",
            f"Check data.{name}",
        )
        for name, split in data.splits.items()
        if len(split) == 0
    ]


def require_clean(data: Data, spec: Spec) -> None:
    count = wording.counted(len(data.faults), "sample")
    if empty := _empty_splits(data, spec):
        raise InputError(f"{empty[0]}\n{list_faults(data.faults)}".rstrip())
    if data.faults and not spec.data.skip_bad:
        raise InputError(
            f"{count} cannot be used:\n{list_faults(data.faults)}\n"
            "Set data.skip_bad=true to go on without them."
        )
    if data.faults:
        data.warnings.append(f"Leaving out {count}:\n{list_faults(data.faults)}")


def check(spec: Spec) -> dict[str, Any]:
    device = device_for(spec)
    task = task_type(spec.task)(spec)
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
    with torch.device("meta"):
        model = task.build_model(initial_weights=False)
    parameter_groups(model, task.layers(model), spec.train)  # refuses a pattern that matches nothing
    empty = _empty_splits(data, spec)
    result |= count_parameters(model) | {
        "ok": not empty and (spec.data.skip_bad or not data.faults),
        "samples": result["samples"] | {name: len(split) for name, split in data.splits.items()},
        "faults": [asdict(fault) for fault in empty + data.faults],
        "warnings": data.warnings,
        "notes": data.notes,
    }
    if not empty:
        plan = make_plan(spec, data.splits, device)
        data.warnings += doubts(spec.train, plan, model)
        result["plan"] = {
            "device": device.name,
            "precision": device.precision,
            "steps": plan.steps,
            "batch_size": plan.order.batch_size,
            "micro_batch": plan.micro_batch,
            "device_memory_bytes": device.total_memory(),
        } | estimate(task, model, data.splits["train"], plan)
        if result["plan"]["memory_bytes"] > device.total_memory():
            result["warnings"].append("This is unlikely to fit in memory. Lower run.micro_batch.")
    return result
