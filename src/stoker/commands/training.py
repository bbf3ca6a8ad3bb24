"""Wires a task, the engine and a run folder together."""

import platform
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any

import torch

from stoker import wording
from stoker.commands.scan import earlier, require_clean
from stoker.engine.best import BestModel
from stoker.engine.checkpoints import Checkpoints, Progress
from stoker.engine.doubts import doubts
from stoker.engine.learner import Learner, count_parameters
from stoker.engine.loop import Loop
from stoker.engine.plan import Plan, device_for, make_plan
from stoker.errors import StokerError, Stopped
from stoker.events import Reporter, Sink, Status
from stoker.runs.display import LogFile, screen
from stoker.runs.folder import Origin, Run
from stoker.runs.records import Records
from stoker.runs.resuming import require_same_data
from stoker.runs.tensorboard import TensorBoard
from stoker.seeding import Stream, torch_seed
from stoker.spec import Spec
from stoker.tasks.protocol import Data
from stoker.tasks.registry import task_type


def train(run: Run, spec: Spec, given_keys: list[str], resuming: bool) -> None:
    """Nothing is written, or moved aside, before the data and the model have proved sound."""
    device = device_for(spec)
    task = task_type(spec.task)(spec, earlier(run) if resuming else None)
    data = task.prepare()
    require_clean(data, spec)
    identity = {
        name: {"samples": len(split), "fingerprint": split.fingerprint} for name, split in data.splits.items()
    }

    with ExitStack() as stack:
        display = stack.enter_context(closing(screen(spec.train.metric)))
        summary: dict[str, Any] = {"steps": 0, "best": None}
        checkpoints, checkpoint = Checkpoints(run.checkpoints_folder, spec.run.checkpoint_every), None
        if resuming:
            require_same_data(run, identity)
            summary = run.summary
            if summary["status"] == "finished":
                Reporter([display]).note(f"{run} is already finished. Pass --fresh to train it again.")
                return
            stack.enter_context(run.locked())
            checkpoint = checkpoints.latest(data.warnings.append)

        plan = make_plan(spec, data.splits, device)
        stack.enter_context(device.session())
        torch.manual_seed(torch_seed(spec.train.seed, Stream.INIT))
        learner = Learner(task, task.build_model(initial_weights=checkpoint is None), device)
        progress = checkpoint.progress if checkpoint else Progress()
        if checkpoint:
            learner.load_state(checkpoint.tensors)
            data.notes.append(f"Resuming after step {progress.step}.")
            del checkpoint

        if not resuming:
            if run.exists():
                data.notes.append(f"Moved the earlier run to {run.move_aside()}.")
            stack.enter_context(run.locked())
            run.write_origin(Origin(given_keys, spec.computed(), data.digests))
        run.write_spec(spec)
        summary.pop("error", None)
        summary |= {"task": spec.task, "status": "running", "data": identity} | count_parameters(
            learner.model
        )
        sinks: list[Sink] = [
            Records(run, summary | _environment(plan)),
            LogFile(spec.train.metric, run.log_file),
            TensorBoard(run.tensorboard_folder),
        ]
        report = Reporter([display, *(stack.enter_context(closing(sink)) for sink in sinks)])
        data.warnings += doubts(spec.train, plan, learner.model)
        _introduce(report, run, spec, data, plan, summary)
        best = BestModel(task, run.model_folder)
        _supervise(Loop(task, data.splits, plan, learner, best, checkpoints, report, progress), report)


def _supervise(loop: Loop, report: Reporter) -> None:
    try:
        loop.run()
    except (Stopped, KeyboardInterrupt):
        report(Status({"status": "stopped"}))
        raise
    except Exception as error:
        report(Status({"status": "failed", "error": f"{type(error).__name__}: {error}"}))
        if isinstance(error, torch.OutOfMemoryError):
            raise StokerError(
                f"Out of memory. Resume with a run.micro_batch below {loop.plan.micro_batch}."
            ) from error
        raise
    report(Status({"status": "finished"}))


def _introduce(
    report: Reporter, run: Run, spec: Spec, data: Data, plan: Plan, summary: dict[str, Any]
) -> None:
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
    report.note(f"Run    {run}")
    report.note(
        f"Model  {spec.model.name}: {summary['parameters']:,} parameters, "
        f"{summary['trainable_parameters']:,} trained"
    )
    report.note(f"Data   {sizes}")
    report.note(
        f"Plan   {wording.counted(plan.steps, 'step')} of {plan.order.batch_size} samples, "
        f"lr {spec.train.lr:g}, {spec.train.recipe} recipe, {plan.device.precision} on {plan.device.name}"
    )
    for note in data.notes:
        report.note(note)
    for warning in data.warnings:
        report.warn(warning)


def _environment(plan: Plan) -> dict[str, Any]:
    device = plan.device
    return {
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("stoker", "torch", "timm")},
        "hardware": {
            "system": platform.platform(),
            "device": device.name,
            "memory_bytes": device.total_memory(),
            "precision": device.precision,
            "processes": 1,
            "micro_batch": plan.micro_batch,
        },
    }
