"""From a command's arguments to a spec: files, runs, other tools' configs, and objects from Python."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.importers.recognising import convert
from stoker.runs.folder import Run
from stoker.runs.resuming import asked_again
from stoker.spec import SPLITS, UPLOAD_KEYS, Spec
from stoker.spec_loader import SpecFile, dotted, load_spec
from stoker.tasks import registry
from stoker.wording import printable


def asked_spec(source: Any, keys: dict[str, Any], model: Any = None, gpus: int | None = None) -> Spec:
    """`gpus` are those that another tool's config ran on."""
    if isinstance(source, type):
        source = registry.register(source)
    if isinstance(source, Mapping) or (isinstance(source, str) and registry.is_task(source)):
        base = dotted(source) if isinstance(source, Mapping) else {"task": source}
        own = {key: base.pop(key) for key in list(base) if _is_dataset(base[key])}
        task = keys.get("task", base.get("task"))
        return load_spec(base, with_own(task, own | keys, model, base))
    path = Path(source).expanduser()
    if path.is_dir():
        run = Run(path)
        asked = asked_again(run, with_own(run.summary.get("task"), keys, model, run.origin.settings))
        stored = dotted(SpecFile.read(run.spec_file).tree)
        for key in UPLOAD_KEYS:
            if stored.get(key) and key not in keys and not asked.run.trust:
                print(
                    f"Warning: This run's {key} is off, unless you give it again or pass --trust.",
                    file=sys.stderr,
                )
        return asked
    if path.is_file() and (conversion := convert(path, gpus)):
        for note in [
            f"{path} is a config of {conversion.tool}. `stoker import` shows its spec.",
            *conversion.notes,
        ]:
            print(printable(note), file=sys.stderr)
        return load_spec(conversion.keys | {"task": conversion.task}, keys)
    if model is None and not any(map(_is_dataset, keys.values())):
        return load_spec(path, keys)
    file = dotted(SpecFile.read(path).tree)
    return load_spec(path, with_own(file.get("task"), keys, model, file))


def with_own(task: Any, keys: dict[str, Any], model: Any, base: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, with files in place of Datasets and with the name of a module. `base` lies under them."""
    keys = dict(keys)
    found: dict[str, Any] = {}
    for split in SPLITS:
        if _is_dataset(dataset := keys.get(f"data.{split}")):
            from stoker.tasks.own_data import written

            del keys[f"data.{split}"]
            classes = (dict(base) | found | keys).get("data.classes")
            found |= written(dataset, split, registry.own_parts(str(task)).write_dataset, classes)
    if model is not None:
        from stoker.tasks.own_model import name_of

        found["model.name"] = name_of(model)
        if "model.name" in keys:
            raise InputError("Give either model.name or a module.")
        if "model.pretrained" not in base:
            found["model.pretrained"] = False  # nothing is known of its weights, so none is frozen
    return found | keys


def _is_dataset(value: Any) -> bool:
    """A list names sources, unless it holds samples."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], tuple | dict) and _is_sample(value[0])
    return (
        hasattr(value, "__getitem__")
        and not isinstance(value, str | bytes | os.PathLike | Mapping)
        and not hasattr(value, "shape")
    )


def _is_sample(item: tuple[Any, ...] | dict[str, Any]) -> bool:
    return (
        "image" in item if isinstance(item, dict) else len(item) == 2 and not isinstance(item[0], int | float)
    )
