"""Brings up a learner, with the model's initial weights or from a checkpoint."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.engine import shards
from stoker.engine.checkpoints import Checkpoint
from stoker.engine.learner import Learner
from stoker.engine.network import Network
from stoker.engine.optimizers import narrow_weights
from stoker.engine.plan import Layout
from stoker.engine.team import Team
from stoker.engine.weights import Weights, digest, fill, frozen_names, skeleton, spilled
from stoker.errors import InputError
from stoker.hardware import Device
from stoker.seeding import Stream, torch_seed
from stoker.tasks.protocol import Task

Base = dict[str, Any] | None


def begin(task: Task, device: Device, team: Team, layout: Layout) -> tuple[Learner, Base]:
    """Also returns what tells the frozen weights again, which checkpoints leave out."""
    with team.pulse.resting():  # this may download
        if layout.sharded:
            model = skeleton(task)
            weights = spilled(lambda: _build(task, initial_weights=True)) if team.leads else {}
        else:
            model = _build(task, initial_weights=True)
            weights = model.state_dict()
        frozen = frozen_names(model)
        own = {"name": task.spec.model.name, "revision": task.revision}
        base = team.gather(own | {"checksum": digest(weights, model, frozen) if team.leads else None})[0]
    unfilled = dict.fromkeys([*model.state_dict(), *_empty_buffers(model)] if layout.sharded else [])
    network = Network(task, model, device, team, layout)
    fill(network, weights, unfilled)
    del weights
    return Learner(network), base if frozen else None


def resume(task: Task, device: Device, team: Team, layout: Layout, checkpoint: Checkpoint) -> Learner:
    base = checkpoint.progress.base
    with team.pulse.resting():
        model = skeleton(task)
        left_out, empty = frozen_names(model) if base else [], _empty_buffers(model)
        weights: Weights = {}
        if base and team.leads:
            weights = _frozen_weights(task, model, base)
        elif empty and team.leads:
            weights = spilled(lambda: _build(task, initial_weights=False))
        team.meet()
    network = Network(task, model, device, team, layout)
    fill(network, weights, [*left_out, *empty])
    del weights
    learner = Learner(network)
    with team.pulse.resting():
        _require_whole(checkpoint.folder, shards.read(learner.state(), checkpoint.folder, team), left_out)
        team.meet()
    return learner


def _empty_buffers(model: nn.Module) -> list[str]:
    """Those of a skeleton that were made on their module's device."""
    return [name for name, buffer in model.named_buffers() if buffer.is_meta]


def _require_whole(checkpoint: Path, missing: set[str], left_out: list[str]) -> None:
    """An optimizer's state may be missing: that of a weight which never had a gradient, say."""
    absent = {name for name in missing if name.startswith("model.")} - {f"model.{name}" for name in left_out}
    if absent:
        raise InputError(
            f"{checkpoint} does not fit the model: it has no {min(absent)}. "
            "Use the versions of the libraries that summary.json names."
        )


def _build(task: Task, initial_weights: bool) -> nn.Module:
    torch.manual_seed(torch_seed(task.spec.train.seed, Stream.INIT))
    model = task.build_model(initial_weights)
    narrow_weights(model, task.spec.train)
    return model


def _frozen_weights(task: Task, model: nn.Module, base: dict[str, Any]) -> Weights:
    """From the run's own best model if it has one, so that it outlives its base."""
    names = frozen_names(model)
    if best := task.earlier.model:
        with suppress(InputError):
            if digest(weights := spilled(lambda: task.load_model(best)), model, names) == base["checksum"]:
                return weights
    task.revision = base["revision"]
    weights = spilled(lambda: _build(task, initial_weights=True))
    if (found := digest(weights, model, names)) != base["checksum"]:
        raise InputError(
            f"The weights of {base['name']} are not those that the run began with: their checksum is "
            f"{found}, not {base['checksum']}. Checkpoints leave frozen weights out. "
            "Restore that model, or pass --fresh."
        )
    return weights
