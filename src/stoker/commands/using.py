"""Scores, serves and exports the model of a run."""

from pathlib import Path
from typing import Any

import numpy as np

from stoker.commands.scan import earlier, require_clean
from stoker.deploy.onnx import export_onnx
from stoker.engine.best import read_scores
from stoker.engine.checkpoints import Checkpoints
from stoker.engine.learner import place, section
from stoker.engine.plan import pass_size
from stoker.engine.validation import validate
from stoker.errors import InputError
from stoker.events import Reporter
from stoker.hardware import Device, choose_device
from stoker.runs.display import screen
from stoker.runs.folder import Run
from stoker.spec import Spec
from stoker.tasks.protocol import Metrics, Predictor, Samples, Task
from stoker.tasks.registry import task_type

EXPORT_SAMPLES = 8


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
            model = place(self._model, self._task, device)
            metrics = validate(
                self._task, model, samples, device, lambda fault: self._report.warn(f"Skipped {fault}")
            )
        return {"step": step} | metrics

    def predictor(self) -> Predictor:
        device = self._device()
        return self._task.predictor(place(self._model, self._task, device), device, pass_size(self._spec))

    def export(self, out: Path, needs_samples: bool) -> dict[str, Any]:
        try:
            samples = self._validation_samples()
            indices = np.unique(np.linspace(0, len(samples) - 1, EXPORT_SAMPLES).astype(int))
            batch = samples.batch(samples.units(indices, None), None).tensors
        except InputError as error:
            if needs_samples:
                raise
            self._report.warn(
                f"The export is compared on noise. Give data.val=... to use real samples. {error}"
            )
            batch = None
        result = export_onnx(self._task.graph(self._model, batch), out)
        return {
            "path": str(out),
            "format": "onnx",
            "compared_on": "validation samples" if batch else "noise",
        } | result

    def _device(self) -> Device:
        device = choose_device(self._spec.run.device, self._spec.run.precision)
        for warning in device.warnings:
            self._report.warn(warning)
        return device

    def _load_last(self) -> int:
        checkpoint = Checkpoints(self._run.checkpoints_folder).latest(self._report.warn)
        if checkpoint is None:
            raise InputError(
                f"{self._run} has no checkpoint. Leave out --checkpoint to score its best model."
            )
        self._model.load_state_dict(
            section(checkpoint.tensors, "model") | section(checkpoint.tensors, "average")
        )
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
