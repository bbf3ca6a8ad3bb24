"""Scores, serves, times and exports the model of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from stoker.commands.scan import earlier, require_clean
from stoker.deploy.drafts import drafted
from stoker.deploy.latency import time_calls
from stoker.deploy.options import OnnxOptions, deepstream_files
from stoker.engine import shards
from stoker.engine.best import read_scores
from stoker.engine.checkpoints import find_latest
from stoker.engine.network import Network
from stoker.engine.team import Team
from stoker.engine.validation import validate
from stoker.errors import InputError
from stoker.events import Reporter
from stoker.hardware import Device, choose_device
from stoker.nn.pixels import normalize
from stoker.runs.display import screen
from stoker.runs.folder import Run
from stoker.spec import Spec
from stoker.spec_vision import VisionSpec
from stoker.tasks.protocol import Batch, Export, Metrics, Predictor, Samples, Task
from stoker.tasks.registry import task_type

EXPORT_SAMPLES = 8
CALIBRATION_IMAGES = 64
NOTABLE_LOSS = 0.02


def _spread(samples: Samples, count: int) -> Batch:
    indices = np.unique(np.linspace(0, len(samples) - 1, count).astype(int))
    return samples.batch(samples.units(indices, None), None)


class TrainedRun:
    def __init__(self, run: Run, spec: Spec) -> None:
        self._run, self._spec = run, spec
        self._task: Task = task_type(spec.task)(spec, earlier(run))
        self._report = Reporter([screen(spec.train.metric)])
        self._model = self._task.load_model(run.best_model())

    def evaluate(self, checkpoint: str) -> Metrics:
        step = self._load_last() if checkpoint == "last" else read_scores(self._run.best_model())["step"]
        return {"step": step} | self._validate(self._network, self._validation_samples)

    def scores(self) -> Metrics:
        """The best model's, which are on record unless the validation data is another. Empty without any."""
        if self._spec.data.val == []:
            return {}
        if self._validation_samples.fingerprint == self._began_with():
            return read_scores(self._run.best_model())
        return self.evaluate("best")

    def predictor(self) -> Predictor:
        return self._task.predictor(self._network.model, self._network.device, self._pass_size())

    def sizes(self) -> dict[str, int]:
        """Operations are those of one image, as the layers define them, with a multiply-add as two."""
        # The counter knows no fused attention on a CPU.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self._model.eval().requires_grad_(False)(self._noise(1))
        self._model.requires_grad_(True)  # or autocast would narrow the weights anew in each pass
        parameters = self._task.count_parameters(self._model)["parameters"]
        return {"parameters": parameters, "operations": counter.get_total_flops()}

    def latency(self, batch_size: int | None, count: int | None) -> dict[str, Any]:
        with self.inference(batch_size) as (call, setting):
            return time_calls(call, count) | setting

    @contextmanager
    def inference(self, batch_size: int | None) -> Iterator[tuple[Callable[[], None], dict[str, Any]]]:
        """An image network's forward pass, or else the scoring of validation samples."""
        network, size = self._network, batch_size or 1
        if isinstance(self._spec, VisionSpec):
            batch = Batch({"inputs": self._noise(size).to(network.device.place)}, size)
            use, timed = (lambda model, tensors: model(tensors["inputs"])), "a forward pass"
        else:
            batch, use, timed = _spread(self._validation_samples, size), self._task.measure, "validation"

        def call() -> None:
            use(network.model, tensors)
            if network.device.place.type != "cpu":
                torch.accelerator.synchronize()

        device, tensors = network.device, batch.on(network.device.place)
        runtime = f"torch, {device.precision} on {device.name}"
        with device.session(), network.evaluating(), device.autocast():
            yield call, {"batch_size": batch.samples, "runtime": runtime, "timed": timed}

    def export(
        self, format: str, out: Path, options: OnnxOptions | str | None, needs_samples: bool
    ) -> dict[str, Any]:
        """`options` are those of ONNX, or the dtype of a task's own format."""
        try:
            samples = self._validation_samples
        except InputError as error:
            if needs_samples:
                raise
            self._report.warn(
                f"The export is compared on noise. Give data.val=... to use real samples. {error}"
            )
            samples = None
        with drafted(out, is_folder=not self._spec.formats[format]) as draft:
            if isinstance(options, OnnxOptions):
                result = self._export_onnx(options, samples, draft)
            else:
                result = self._task.export(self._model, Export(format, options, out, draft, samples))
        if isinstance(options, OnnxOptions) and not options.deepstream and deepstream_files(out)[1].exists():
            self._report.warn(
                f"{deepstream_files(out)[1]} describes an earlier file. --deepstream writes it anew."
            )
        compared_on = "validation samples" if samples else "noise"
        return {"path": str(out), "format": format, "compared_on": compared_on} | result

    def _export_onnx(self, options: OnnxOptions, samples: Samples | None, draft: Path) -> dict[str, Any]:
        from stoker.deploy.onnx import export_onnx
        from stoker.tasks.vision import VisionTask

        task = self._task
        assert isinstance(task, VisionTask)
        example = self._noise(4)
        if samples:
            images = _spread(samples, EXPORT_SAMPLES).tensors["images"]
            example = normalize(images[:: max(1, len(images) // EXPORT_SAMPLES)], task.spec.data)

        exported, result = export_onnx(task, self._model, options, example, self._calibration, draft)
        if not samples:
            return result
        name = self._spec.train.metric
        if options.output == "ids" and name not in ("accuracy", "miou", "precision", "recall", "f1"):
            name = "accuracy"  # the others need the scores themselves
        own = self._validate(Network(task, exported, choose_device("cpu", "fp32"), Team()), samples)[name]
        original = self.scores()[name]
        if (original - own) * (1 if task.maximize[name] else -1) > NOTABLE_LOSS:
            self._report.warn(f"The file's {name} is {own:.4f}, and the run's {original:.4f}.")
        return result | {"metric": name, "file_metric": own, "run_metric": original}

    def _calibration(self) -> Iterator[Tensor]:
        """Training images, read as validation would, without augmentation."""
        spec = self._spec.model_copy(deep=True)
        assert isinstance(spec, VisionSpec)
        for key in (place.removeprefix("data.") for place in spec.places() if place.startswith("data.train")):
            setattr(spec.data, key.replace("train", "val"), getattr(spec.data, key))
        spec.data.limit, spec.data.skip_bad = CALIBRATION_IMAGES, True
        try:
            require_clean(data := type(self._task)(spec, earlier(self._run)).read_validation(), spec)
        except InputError as error:
            raise InputError(
                f"int8 is calibrated on the training data: give data.train=... {error}"
            ) from None
        samples = data.splits["val"]
        for unit in samples.units(np.arange(len(samples)), None):
            tiles = samples.batch([unit], None).tensors["images"]
            yield normalize(tiles[:: -(-len(tiles) * len(samples) // CALIBRATION_IMAGES)], spec.data)

    def _noise(self, count: int) -> Tensor:
        assert isinstance(self._spec, VisionSpec) and self._spec.data.image_size
        shape = count, *self._spec.data.image_size, 3
        pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator())
        return normalize(pixels.permute(0, 3, 1, 2), self._spec.data)

    @cached_property
    def _network(self) -> Network:
        return Network(self._task, self._model, self._device(), Team())

    def _validate(self, network: Network, samples: Samples) -> Metrics:
        with network.device.session():
            return validate(
                network, samples, self._pass_size(), lambda fault: self._report.warn(f"Skipped {fault}")
            )

    def _device(self) -> Device:
        device = choose_device(self._spec.run.device, self._spec.run.precision)
        for warning in device.warnings:
            self._report.warn(warning)
        return device

    def _pass_size(self) -> int:
        """By default what the run trained with, which is known to fit."""
        if (given := self._spec.run.micro_batch) != "auto":
            return given
        return self._run.summary.get("layout", {}).get("micro_batch") or self._spec.train.batch_size or 1

    def _load_last(self) -> int:
        team = Team()
        checkpoint = find_latest(self._run.checkpoints_folder, team, lambda _, text: self._report.warn(text))
        if checkpoint is None:
            raise InputError(
                f"{self._run} has no checkpoint. Leave out --checkpoint to score its best model."
            )
        tensors = self._model.state_dict()
        # The average, where there is one, replaces the weights. Frozen ones are the best model's own.
        for section in ("model", "average"):
            state = {f"{section}.{name}": shards.Piece(tensor, None) for name, tensor in tensors.items()}
            shards.read(state, checkpoint.folder, team)
        return checkpoint.progress.step

    def _began_with(self) -> str | None:
        return self._run.summary["data"].get("val", {}).get("fingerprint")

    @cached_property
    def _validation_samples(self) -> Samples:
        if self._spec.data.val == []:
            raise InputError(f"{self._run} was trained without validation data. Give data.val=...")
        data = self._task.read_validation()
        require_clean(data, self._spec)
        samples = data.splits["val"]
        if self._spec.data.val is None and samples.fingerprint != self._began_with():
            raise InputError(
                f"The samples that {self._run} held out cannot be told from those it trained on: "
                "its training data or data.limit has changed. Give data.val=..."
            )
        for warning in data.warnings:
            self._report.warn(warning)
        return samples
