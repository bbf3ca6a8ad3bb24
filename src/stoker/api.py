"""One function per command. Overrides are `key=value` strings, or mappings of dotted keys."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.commands import launching, pruning
from stoker.commands.asking import asked_spec, with_own
from stoker.deploy.options import OnnxOptions, deepstream_files, require_batch
from stoker.errors import InputError
from stoker.files import to_json
from stoker.importers import recognising
from stoker.runs.folder import Run
from stoker.runs.resuming import Job, permissions
from stoker.runs.trackers import require_clients
from stoker.spec_loader import Override, parse_overrides
from stoker.spec_schema import json_schema
from stoker.spec_vision import VisionSpec
from stoker.tasks.registry import own_parts, scorer, spec_type, task_type

if TYPE_CHECKING:
    from stoker.commands.using import TrainedRun
    from stoker.tasks.protocol import Predictor

PathLike = str | os.PathLike[str]
SpecSource = PathLike | Mapping[str, Any] | type
Module = Any  # a torch.nn.Module, which must not be imported yet


def train(
    spec: SpecSource, *overrides: Override, fresh: bool = False, model: Module = None, gpus: int | None = None
) -> Run:
    """Trains from a task, a spec, a run folder or another tool's config. The same call again resumes.

    `model` is a module of your own, which ends with the best weights. `gpus` are as in `import_config`.
    """
    asked = asked_spec(spec, parse_overrides(overrides), model, _gpu_count(gpus))
    run = Run(asked.run.dir) if asked.run.dir else Run.named_after(asked)
    run.require_usable(free=launching.is_first_process())
    if Path(asked.model.name).is_relative_to(run.path.resolve()):
        raise InputError(f"{run} cannot start from its own model. Choose another run.dir.")
    require_clients(asked)
    launching.launch(Job.of(run, asked, fresh, model))
    if model is not None:
        from stoker.tasks.own_model import load_best

        load_best(model, run.best_model(), own_parts(asked.task).WithOwnModel.prefix)
    return run


def check(
    spec: SpecSource,
    *overrides: Override,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    model: Module = None,
) -> dict[str, Any]:
    """Reads all the data and sizes the run, without starting it. `ok` says whether it could start.

    `gpus` and `gpu_memory`, in GB each, describe other hardware to plan for.
    """
    if (gpus is not None and gpus < 1) or (gpu_memory is not None and not 0 < gpu_memory < math.inf):
        raise InputError("--gpus and --gpu-memory are above 0, as in --gpus 4 --gpu-memory 24.")
    asked = asked_spec(spec, parse_overrides(overrides), model, gpus)

    from stoker.commands import checking

    return checking.check(asked, gpus, gpu_memory, model)


def eval(
    run: PathLike, *overrides: Override, checkpoint: str = "best", model: Module = None
) -> dict[str, Any]:
    """The metrics of the run's best model, or its `last`, on its validation data or on `data.val=...`."""
    if checkpoint not in ("best", "last"):
        raise InputError(f"--checkpoint is best or last, not {checkpoint}.")
    return _open(run, parse_overrides(overrides), model).evaluate(checkpoint)


def load(run: PathLike, *overrides: Override, model: Module = None, **options: Any) -> "Predictor":
    """The run's best model, ready to be called on one input or a list of them.

    `options` are the task's own, such as a chat model's `temperature`.
    """
    predictor = _open(run, parse_overrides(overrides), model).predictor()
    predictor.configure(**options)
    return predictor


def predict(run: PathLike, *inputs: Any, out: PathLike | None = None, **options: Any) -> list[dict[str, Any]]:
    """One result per input. `out` is a folder that also gets them as `predictions.jsonl`."""
    with copied_to(out) as copied:
        predictor = load(run, **options)
        if out:
            predictor.write_to(Path(out).expanduser())
        each = (item for given in inputs for item in (given if predictor.is_several(given) else [given]))
        return list(map(copied, predictor.predict_all(each)))


def score(task: str, truth: PathLike, predicted: PathLike, *overrides: Override) -> dict[str, Any]:
    """The task's metrics for predictions that any tool wrote."""
    keys, known = parse_overrides(overrides), spec_type(task).score_keys
    for key in keys:
        if ".".join(key.split(".")[:2]) not in known:
            raise InputError(f"score {task} does not take {key}. It takes {', '.join(known) or 'no keys'}.")
    return scorer(task)(Path(truth), Path(predicted), keys)


def prune(
    run: PathLike,
    *overrides: Override,
    out: PathLike,
    ratio: float | None = None,
    threshold: float | None = None,
    fresh: bool = False,
) -> dict[str, Any]:
    """Removes channels, retrains into the run `out`, and compares the two. The same call again resumes."""
    if (ratio is None) == (threshold is None):
        raise InputError("Give either --ratio, the share of the parameters to remove, or --threshold.")
    original, keys = Run(run), parse_overrides(overrides)
    aim = {"model.prune.ratio": ratio, "model.prune.threshold": threshold, "run.dir": Path(out)}
    base = pruning.retraining_keys(original, keys)
    if (base | keys)["data.val"] is None:  # refuses data of which another part would be held out
        _open(
            original, {key: keys[key] for key in keys if key.startswith("data.train")}, reads_training=True
        ).scores()
    pruned = train(base, keys, aim, fresh=fresh)
    if not launching.is_first_process():
        return {}
    result = pruning.comparison(original, pruned, keys)
    with pruned.locked():
        pruned.write_summary(pruned.summary | {"pruning": result})
    return {"run": str(pruned)} | result


def latency(
    model: PathLike, *overrides: Override, batch_size: int | None = None, calls: int | None = None
) -> dict[str, Any]:
    """The time of one inference by a run's model or an ONNX file, after a warm-up."""
    require_batch(batch_size)
    if calls is not None and calls < 1:
        raise InputError("--calls is 1 or more.")
    path, keys = Path(model).expanduser(), parse_overrides(overrides)
    if path.is_dir():
        return _open(path, keys).latency(batch_size, calls)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a run folder or an ONNX file.")
    if keys:
        raise InputError(f"{next(iter(keys))} is a key of a run, and {path} is a file.")

    from stoker.deploy.latency import of_file

    return of_file(path, batch_size, calls)


def export(
    run: PathLike,
    *overrides: Override,
    format: str | None = None,
    out: PathLike,
    dtype: str | None = None,
    force: bool = False,
    model: Module = None,
    **onnx_options: Any,
) -> dict[str, Any]:
    """Writes the best model for another runtime, after comparing the two on validation samples.

    An ONNX file also takes `opset`, `batch_size`, `output` and `deepstream`.
    """
    keys = parse_overrides(overrides)
    spec = Run(run).read_spec(permissions(keys))
    if not (formats := spec.formats):
        raise InputError(
            f"{spec.task} has no format to export to. Its weights are in {Run(run).model_folder}."
        )
    if (format := (format or next(iter(formats))).lower()) not in formats:
        raise InputError(f"There is no format {format} for this run. The formats are: {', '.join(formats)}.")
    path, suffix = Path(out).expanduser(), formats[format]
    if suffix and path.suffix.lower() != suffix:
        raise InputError(f"--out names the file to write, which ends in {suffix}: {path} does not.")
    if path.resolve().is_relative_to(Run(run).model_folder.resolve()):
        raise InputError(f"{path} is the run's own model. Choose another --out.")
    options = (
        OnnxOptions(spec.outputs, dtype or "fp32", **onnx_options) if isinstance(spec, VisionSpec) else dtype
    )
    if onnx_options and format != "onnx":
        raise InputError(f"--{next(iter(onnx_options)).replace('_', '-')} is for ONNX files.")
    for place in (path, *(deepstream_files(path) if onnx_options.get("deepstream") else ())):
        is_replaceable = place.is_file() if suffix else place.is_dir()
        is_empty_folder = not suffix and place.is_dir() and not any(place.iterdir())
        if place.exists() and not (is_empty_folder or (force and is_replaceable)):
            raise InputError(
                f"{place} exists. Choose another --out{', or pass --force' if is_replaceable else ''}."
            )
    trained = _open(run, keys, model, reads_training=True)

    from stoker.commands import exporting

    return exporting.export(trained, format, path, options, needs_samples=_names_validation_data(keys))


def import_config(file: PathLike, gpus: int | None = None) -> str:
    """Another trainer's config as a spec, in YAML with comments. `gpus` make its batch a global one."""
    path = Path(file).expanduser()
    if (conversion := recognising.convert(path, _gpu_count(gpus))) is None:
        raise recognising.unknown(path)
    return conversion.text()


def report(*runs: PathLike, out: PathLike | None = None) -> Path:
    """Writes one HTML file: by default a single run's own, or `comparison.html`."""
    from stoker.reporting.writing import write_report

    folders = list(map(Run, runs))
    path = Path(out or (folders[0].report_file if len(folders) == 1 else "comparison.html")).expanduser()
    write_report(folders, path)
    return path


def push(
    run: PathLike,
    repository: str,
    *overrides: Override,
    public: bool = False,
    exports: Sequence[str] = (),
    model: Module = None,
) -> str:
    """Uploads the best model, its card, its curves and these formats' `exports`. Returns the address."""
    source, keys = Run(run), parse_overrides(overrides)
    spec = source.read_spec(permissions(keys) | {"run.push_to": repository})
    source.best_model()

    from stoker.deploy import hub

    with hub.staging(source) as folder:
        for format in map(str.lower, [exports] if isinstance(exports, str) else exports):
            suffix = spec.formats.get(format)
            export(
                run,
                keys,
                format=format,
                out=folder / "exports" / (f"model{suffix}" if suffix else format),
                model=model,
            )
        return hub.upload(folder, repository, hub.stage(source, spec, repository, folder), public)


def schema(task: str | None = None) -> dict[str, Any]:
    """A JSON Schema of spec files, for editors."""
    return json_schema(task)


def demo(task: str = "classify", folder: PathLike = "runs/demo") -> tuple[Run, list[dict[str, Any]]]:
    """Generates data, trains, validates and predicts, offline. Returns the run and the predictions."""
    keys, inputs = task_type(task).write_demo(Path(folder) / f"{task}-data")
    run = train(task, keys, {"run.dir": Path(folder) / task})
    return run, predict(run, inputs)


@contextmanager
def copied_to(out: PathLike | None) -> Iterator[Callable[[dict[str, Any]], dict[str, Any]]]:
    """Yields a function that passes a prediction on, and adds it to `predictions.jsonl` in this folder."""
    if out is None:
        yield lambda result: result
        return
    path = Path(out).expanduser() / "predictions.jsonl"
    if path.exists():
        raise InputError(f"{path} exists. Choose another --out.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise InputError(f"{out} cannot be a folder: {error.strerror}. Choose another --out.") from None

    def copied(result: dict[str, Any]) -> dict[str, Any]:
        print(to_json(result), file=file)
        return result

    try:
        with file:
            yield copied
    finally:
        if path.stat().st_size == 0:
            path.unlink()


def _gpu_count(gpus: int | None) -> int | None:
    if gpus is not None and gpus < 1:
        raise InputError("--gpus is 1 or more.")
    return gpus


def _names_validation_data(keys: Mapping[str, Any]) -> bool:
    return any(key.split(".")[:2] == ["data", "val"] for key in keys)


def _open(
    path: PathLike, keys: dict[str, Any], model: Module = None, reads_training: bool = False
) -> "TrainedRun":
    run = Run(path)
    keys = with_own(run.summary.get("task"), keys, None, run.origin.settings)
    # The device that trained a model says nothing of the one that uses it.
    anew: dict[str, Any] = {"run.device": None, "run.workers": None}
    if _names_validation_data(keys):
        anew["data.limit"] = None
    spec = run.read_spec(anew | keys)
    known = [
        *spec.eval_keys,
        *(key for key in spec.places() if reads_training and key.startswith("data.train")),
    ]
    for key in keys:
        if key != "task" and not key.startswith("run.") and ".".join(key.split(".")[:2]) not in known:
            raise InputError(f"{key} is settled by training. Here you can set run.* and {', '.join(known)}.")
    run.best_model()

    from stoker.commands.using import TrainedRun

    return TrainedRun(run, spec, model)
