"""Exports the model of a run, with the samples that the export is compared, calibrated and scored on."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.commands.scan import earlier, require_clean
from stoker.commands.using import TrainedRun, spread
from stoker.deploy.drafts import drafted
from stoker.deploy.graph import Inputs, rows
from stoker.deploy.onnx import export_onnx
from stoker.deploy.options import OnnxOptions, deepstream_files
from stoker.engine.network import Network
from stoker.engine.team import Team
from stoker.errors import InputError
from stoker.hardware import choose_device
from stoker.tasks.protocol import Batch, Export, Samples
from stoker.tasks.vision import VisionTask

EXPORT_SAMPLES = 8
CALIBRATION_IMAGES = 64
NOTABLE_LOSS = 0.02


def export(
    trained: TrainedRun, format: str, out: Path, options: OnnxOptions | str | None, needs_samples: bool
) -> dict[str, Any]:
    """`options` are those of ONNX, or the dtype of a task's own format."""
    try:
        samples = trained.validation_samples
    except InputError as error:
        if needs_samples:
            raise
        trained.report.warn(
            f"The export is compared on noise. Give data.val=... to use real samples. {error}"
        )
        samples = None
    with drafted(out, is_folder=not trained.spec.formats[format]) as draft:
        if isinstance(options, OnnxOptions):
            result = _export_onnx(trained, options, samples, draft)
        else:
            result = trained.task.export(trained.model, Export(format, options, out, draft, samples))
    if isinstance(options, OnnxOptions) and not options.deepstream and deepstream_files(out)[1].exists():
        trained.report.warn(
            f"{deepstream_files(out)[1]} describes an earlier file. --deepstream writes it anew."
        )
    compared_on = "validation samples" if samples else "noise"
    return {"path": str(out), "format": format, "compared_on": compared_on} | result


def _export_onnx(
    trained: TrainedRun, options: OnnxOptions, samples: Samples | None, draft: Path
) -> dict[str, Any]:
    task = trained.task
    assert isinstance(task, VisionTask)
    example = trained.noise(4)
    if samples:
        example = _some(task, spread(samples, EXPORT_SAMPLES), EXPORT_SAMPLES)

    exported, result = export_onnx(
        task, trained.model, options, example, partial(_calibration, trained), draft
    )
    if not samples:
        return result
    name = trained.spec.train.metric
    if options.output == "ids" and name not in ("accuracy", "miou", "precision", "recall", "f1"):
        name = "accuracy"  # the others need the scores themselves
    scores = trained.validate(Network(task, exported, choose_device("cpu", "fp32"), Team()), samples)
    name = name if name in scores else next(iter(scores))  # boxes have no loss
    own, original = scores[name], trained.scores()[name]
    if task.merit(name, original) - task.merit(name, own) > NOTABLE_LOSS:
        trained.report.warn(f"The file's {name} is {own:.4f}, and the run's {original:.4f}.")
    return result | {"metric": name, "file_metric": own, "run_metric": original}


def _some(task: VisionTask, batch: Batch, count: int) -> Inputs:
    """A tiled image is many inputs."""
    inputs = task.inputs(batch.tensors)
    return rows(inputs, slice(None, None, -(-len(inputs["images"]) // count)))


def _calibration(trained: TrainedRun) -> Iterator[Inputs]:
    """Training images, read as validation would, without augmentation."""
    spec = trained.spec.model_copy(deep=True)
    assert isinstance(trained.task, VisionTask)
    for key in (place.removeprefix("data.") for place in spec.places() if place.startswith("data.train")):
        setattr(spec.data, key.replace("train", "val"), getattr(spec.data, key))
    spec.data.limit, spec.data.skip_bad = CALIBRATION_IMAGES, True
    try:
        require_clean(
            data := type(trained.task)(spec, earlier(trained.run), trained.task.module).read_validation(),
            spec,
        )
    except InputError as error:
        raise InputError(f"int8 is calibrated on the training data: give data.train=... {error}") from None
    samples = data.splits["val"]
    for unit in samples.units(np.arange(len(samples)), None):
        yield _some(trained.task, samples.batch([unit], None), -(-CALIBRATION_IMAGES // len(samples)))
