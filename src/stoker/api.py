"""One function per command. Overrides are `key=value` strings, or mappings of dotted keys."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.commands import launching
from stoker.errors import InputError
from stoker.files import to_json, write_text
from stoker.runs.folder import Run
from stoker.runs.resuming import Job, asked_again
from stoker.spec import Spec
from stoker.spec_loader import Override, load_spec, parse_overrides
from stoker.tasks.registry import TASKS, task_type

if TYPE_CHECKING:
    from stoker.commands.using import TrainedRun
    from stoker.tasks.protocol import Predictor

PathLike = str | os.PathLike[str]
SpecSource = PathLike | Mapping[str, Any]


def train(spec: SpecSource, *overrides: Override, fresh: bool = False) -> Run:
    """Trains from a task's name, a spec file, a mapping or a run folder. The same call again resumes."""
    asked = _read_spec(spec, overrides)
    run = Run(asked.run.dir) if asked.run.dir else Run.named_after(asked)
    run.require_usable(free=launching.is_first_process())
    if Path(asked.model.name).is_relative_to(run.path.resolve()):
        raise InputError(f"{run} cannot start from its own model. Choose another run.dir.")
    launching.launch(Job.of(run, asked, fresh))
    return run


def check(
    spec: SpecSource, *overrides: Override, gpus: int | None = None, gpu_memory: float | None = None
) -> dict[str, Any]:
    """Reads all the data and sizes the run, without starting it. `ok` says whether it could start.

    `gpus` and `gpu_memory`, in GB each, describe other hardware to plan for.
    """
    asked = _read_spec(spec, overrides)
    if (gpus is not None and gpus < 1) or (gpu_memory is not None and not 0 < gpu_memory < math.inf):
        raise InputError("--gpus and --gpu-memory are above 0, as in --gpus 4 --gpu-memory 24.")

    from stoker.commands import checking

    return checking.check(asked, gpus, gpu_memory)


def eval(run: PathLike, *overrides: Override, checkpoint: str = "best") -> dict[str, Any]:
    """The metrics of the run's best model, or its `last`, on its validation data or on `data.val=...`."""
    if checkpoint not in ("best", "last"):
        raise InputError(f"--checkpoint is best or last, not {checkpoint}.")
    return _open(run, parse_overrides(overrides)).evaluate(checkpoint)


def load(run: PathLike, *overrides: Override) -> "Predictor":
    """The run's best model, ready to be called on one input or a list of them."""
    return _open(run, parse_overrides(overrides)).predictor()


def predict(run: PathLike, *inputs: Any, out: PathLike | None = None) -> list[dict[str, Any]]:
    """One result per input. `out` is a folder that also gets them as `predictions.jsonl`."""
    from stoker.tasks.protocol import is_several

    file = predictions_file(out)
    results = load(run).predict_all(
        item for given in inputs for item in (given if is_several(given) else [given])
    )
    if file:
        write_text(file, "".join(to_json(result) + "\n" for result in results))
    return results


def score(task: str, truth: PathLike, predicted: PathLike) -> dict[str, Any]:
    """The task's metrics for predictions that any tool wrote."""
    return task_type(task).score(Path(truth), Path(predicted))


def export(
    run: PathLike, *overrides: Override, format: str = "onnx", out: PathLike, force: bool = False
) -> dict[str, Any]:
    """Writes the best model for another runtime, after comparing the two on validation samples."""
    if format.lower() != "onnx":
        raise InputError(f"There is no format {format}. The formats are: onnx.")
    path, keys = Path(out).expanduser(), parse_overrides(overrides)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out names the file to write, which ends in .onnx: {path} does not.")
    if path.is_dir() or (path.exists() and not force):
        raise InputError(
            f"{path} exists. Choose another --out{'' if path.is_dir() else ', or pass --force'}."
        )
    return _open(run, keys).export(path, needs_samples=_names_validation_data(keys))


def demo(task: str = "classify", folder: PathLike = "runs/demo") -> tuple[Run, list[dict[str, Any]]]:
    """Generates data, trains, validates and predicts, offline. Returns the run and the predictions."""
    keys, inputs = task_type(task).write_demo(Path(folder) / f"{task}-data")
    run = train(task, keys, {"run.dir": Path(folder) / task})
    return run, predict(run, inputs)


def predictions_file(out: PathLike | None) -> Path | None:
    if out is None:
        return None
    file = Path(out).expanduser() / "predictions.jsonl"
    if file.exists():
        raise InputError(f"{file} exists. Choose another --out.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out} cannot be a folder: {error.strerror}. Choose another --out.") from None
    return file


def _read_spec(source: SpecSource, overrides: tuple[Override, ...]) -> Spec:
    keys = parse_overrides(overrides)
    if isinstance(source, Mapping) or source in TASKS:
        return load_spec(source if isinstance(source, Mapping) else str(source), keys)
    path = Path(source).expanduser()
    return asked_again(Run(path), keys) if path.is_dir() else load_spec(path, keys)


def _names_validation_data(keys: Mapping[str, Any]) -> bool:
    return any(key.split(".")[:2] == ["data", "val"] for key in keys)


def _open(path: PathLike, keys: dict[str, Any]) -> "TrainedRun":
    run = Run(path)
    # The device that trained a model says nothing of the one that uses it.
    anew: dict[str, Any] = {"run.device": None, "run.workers": None}
    if _names_validation_data(keys):
        anew["data.limit"] = None
    spec = run.read_spec(anew | keys)
    for key in keys:
        if not key.startswith("run.") and ".".join(key.split(".")[:2]) not in spec.eval_keys:
            raise InputError(
                f"{key} is settled by training. Here you can set run.* and {', '.join(spec.eval_keys)}."
            )
    run.best_model()

    from stoker.commands.using import TrainedRun

    return TrainedRun(run, spec)
