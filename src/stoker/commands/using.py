"""Scores, serves and times the model of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from stoker.commands.scan import earlier, require_clean
from stoker.deploy.latency import time_calls
from stoker.engine import shards
from stoker.engine.best import read_scores
from stoker.engine.checkpoints import find_latest
from stoker.engine.network import Network
from stoker.engine.team import Team
from stoker.engine.validation import validate
from stoker.errors import InputError
from stoker.events import Reporter
from stoker.hardware import Device, choose_device
from stoker.runs.display import screen
from stoker.runs.folder import Run
from stoker.spec import Spec
from stoker.tasks.protocol import Batch, Metrics, Predictor, Samples, Task
from stoker.tasks.registry import build_task
from stoker.tasks.vision import VisionTask


def spread(samples: Samples, count: int) -> Batch:
    indices = np.unique(np.linspace(0, len(samples) - 1, count).astype(int))
    return samples.batch(samples.units(indices, None), None)


class TrainedRun:
    def __init__(self, run: Run, spec: Spec, module: Any = None) -> None:
        self.run, self.spec = run, spec
        self.task: Task = build_task(spec, earlier(run), module)
        self.report = Reporter([screen(spec.train.metric)])
        self.model = self.task.load_model(run.best_model())

    def evaluate(self, checkpoint: str) -> Metrics:
        step = self._load_last() if checkpoint == "last" else read_scores(self.run.best_model())["step"]
        return {"step": step} | self.validate(self._network, self.validation_samples)

    def scores(self) -> Metrics:
        """The best model's, which are on record unless the data or its rules differ. Empty without any."""
        if self.spec.data.val == []:
            return {}
        then, now = self.run.read_spec({}).computed(), self.spec.computed()
        rules = set(self.spec.eval_keys) - {*Spec.eval_keys, *self.spec.places()}
        if self.validation_samples.fingerprint == self._began_with() and all(
            then[key] == now[key] for key in rules
        ):
            return read_scores(self.run.best_model())
        return self.evaluate("best")

    def predictor(self) -> Predictor:
        return self.task.predictor(self._network.model, self._network.device, self._pass_size())

    def sizes(self) -> dict[str, int]:
        """Operations are those of one image, as the layers define them, with a multiply-add as two."""
        assert isinstance(self.task, VisionTask)
        # The counter knows no fused attention on a CPU.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.task.deployed(self.model.eval().requires_grad_(False))(*self.noise(1).values())
        self.model.requires_grad_(True)  # or autocast would narrow the weights anew in each pass
        parameters = self.task.count_parameters(self.model)["parameters"]
        return {"parameters": parameters, "operations": counter.get_total_flops()}

    def latency(self, batch_size: int | None, count: int | None) -> dict[str, Any]:
        with self.inference(batch_size) as (call, setting):
            return time_calls(call, count) | setting

    @contextmanager
    def inference(self, batch_size: int | None) -> Iterator[tuple[Callable[[], None], dict[str, Any]]]:
        """An image network's forward pass, or else the scoring of validation samples."""
        network, size = self._network, batch_size or 1
        if isinstance(self.task, VisionTask):
            batch, deployed = Batch(self.noise(size), size), self.task.deployed(network.model)
            use, timed = (lambda _, tensors: deployed(*tensors.values())), "a forward pass"
        else:
            batch, use, timed = spread(self.validation_samples, size), self.task.measure, "validation"

        def call() -> None:
            use(network.model, tensors)
            if network.device.place.type != "cpu":
                torch.accelerator.synchronize()

        device, tensors = network.device, batch.on(network.device.place)
        runtime = f"torch, {device.precision} on {device.name}"
        with device.session(), network.evaluating(), device.autocast():
            yield call, {"batch_size": batch.samples, "runtime": runtime, "timed": timed}

    def noise(self, count: int) -> dict[str, Tensor]:
        assert isinstance(self.task, VisionTask)
        shape = count, *self.task.size, 3
        pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator())
        return self.task.inputs({"images": pixels.permute(0, 3, 1, 2)})

    @cached_property
    def _network(self) -> Network:
        return Network(self.task, self.model, self._device(), Team())

    def validate(self, network: Network, samples: Samples) -> Metrics:
        with network.device.session():
            return validate(
                network, samples, self._pass_size(), lambda fault: self.report.warn(f"Skipped {fault}")
            ).metrics

    def _device(self) -> Device:
        device = choose_device(self.spec.run.device, self.spec.run.precision)
        for warning in device.warnings:
            self.report.warn(warning)
        return device

    def _pass_size(self) -> int:
        """By default what the run trained with, which is known to fit."""
        if (given := self.spec.run.micro_batch) != "auto":
            return given
        return self.run.summary.get("layout", {}).get("micro_batch") or self.spec.train.batch_size or 1

    def _load_last(self) -> int:
        team = Team()
        checkpoint = find_latest(self.run.checkpoints_folder, team, lambda _, text: self.report.warn(text))
        if checkpoint is None:
            raise InputError(f"{self.run} has no checkpoint. Leave out --checkpoint to score its best model.")
        tensors = self.model.state_dict()
        # The average, where there is one, replaces the weights. Frozen ones are the best model's own.
        for section in ("model", "average"):
            state = {f"{section}.{name}": shards.Piece(tensor, None) for name, tensor in tensors.items()}
            shards.read(state, checkpoint.folder, team)
        return checkpoint.progress.step

    def _began_with(self) -> str | None:
        return self.run.summary["data"].get("val", {}).get("fingerprint")

    @cached_property
    def validation_samples(self) -> Samples:
        if self.spec.data.val == []:
            raise InputError(f"{self.run} was trained without validation data. Give data.val=...")
        data = self.task.read_validation()
        require_clean(data, self.spec)
        samples = data.splits["val"]
        if self.spec.data.val is None and samples.fingerprint != self._began_with():
            raise InputError(
                f"The samples that {self.run} held out cannot be told from those it trained on: "
                "its training data or data.limit has changed. Give data.val=..."
            )
        for warning in data.warnings:
            self.report.warn(warning)
        return samples
