"""Scores, serves and exports the model of a run."""

from pathlib import Path
from typing import Any

import numpy as np

from stoker.commands.scan import earlier, require_clean
from stoker.deploy.drafts import drafted
from stoker.deploy.onnx import export_onnx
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
from stoker.tasks.protocol import Export, Metrics, Predictor, Samples, Task
from stoker.tasks.registry import task_type

EXPORT_SAMPLES = 8


def _spread(samples: Samples) -> dict[str, Any]:
    indices = np.unique(np.linspace(0, len(samples) - 1, EXPORT_SAMPLES).astype(int))
    return samples.batch(samples.units(indices, None), None).tensors


class TrainedRun:
    def __init__(self, run: Run, spec: Spec) -> None:
        self._run, self._spec = run, spec
        self._task: Task = task_type(spec.task)(spec, earlier(run))
        self._report = Reporter([screen(spec.train.metric)])
        self._model = self._task.load_model(run.best_model())

    def evaluate(self, checkpoint: str) -> Metrics:
        step = self._load_last() if checkpoint == "last" else read_scores(self._run.best_model())["step"]
        samples, device = self._validation_samples(), self._device()
        with device.session():
            network = Network(self._task, self._model, device, Team())
            metrics = validate(
                network, samples, self._pass_size(), lambda fault: self._report.warn(f"Skipped {fault}")
            )
        return {"step": step} | metrics

    def predictor(self) -> Predictor:
        device = self._device()
        network = Network(self._task, self._model, device, Team())
        return self._task.predictor(network.model, device, self._pass_size())

    def export(self, format: str, out: Path, dtype: str | None, needs_samples: bool) -> dict[str, Any]:
        if format == "onnx" and dtype:
            raise InputError("An ONNX file is written in fp32. Leave out --dtype.")
        try:
            samples = self._validation_samples()
        except InputError as error:
            if needs_samples:
                raise
            self._report.warn(
                f"The export is compared on noise. Give data.val=... to use real samples. {error}"
            )
            samples = None
        with drafted(out, is_folder=not self._spec.formats[format]) as draft:
            if format == "onnx":
                result = export_onnx(
                    self._task.graph(self._model, _spread(samples) if samples else None), draft
                )
            else:
                result = self._task.export(self._model, Export(format, dtype, out, draft, samples))
        compared_on = "validation samples" if samples else "noise"
        return {"path": str(out), "format": format, "compared_on": compared_on} | result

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

    def _validation_samples(self) -> Samples:
        if self._spec.data.val == []:
            raise InputError(f"{self._run} was trained without validation data. Give data.val=...")
        data = self._task.read_validation()
        require_clean(data, self._spec)
        samples = data.splits["val"]
        began_with = self._run.summary["data"].get("val", {}).get("fingerprint")
        if self._spec.data.val is None and samples.fingerprint != began_with:
            raise InputError(
                f"The samples that {self._run} held out cannot be told from those it trained on: "
                "its training data or data.limit has changed. Give data.val=..."
            )
        for warning in data.warnings:
            self._report.warn(warning)
        return samples
