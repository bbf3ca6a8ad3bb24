"""Writes a Dataset that was given from Python as files of its task's own form, where the cache is."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from stoker.errors import InputError
from stoker.media.cache import cache_root
from stoker.media.encoded import BadFile
from stoker.media.images import from_array, to_rgb

SAMPLES_READ_TWICE = 16
FIX = "stoker resizes, augments and normalises by itself: take those transforms out of the Dataset"
# Takes the samples' names with their targets, and the folder that their images are put in. Returns the keys.
Writer = Callable[[Iterator[tuple[str, Any]], Path, str, Any], dict[str, Any]]


def written(dataset: Any, split: str, write: Writer, classes: Any) -> dict[str, Any]:
    """The spec's keys for it. The folder is named after its content, so the same call resumes."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, IterableDataset) or not len(dataset):
        raise InputError(f"data.{split} is empty, or has no length. Give a Dataset that can be indexed.")
    _require_steady(dataset, split)
    (root := cache_root() / "datasets").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=root) as name:
        (draft := Path(name, "draft") / "images").mkdir(parents=True)
        place = [0]
        try:
            keys = write(
                _saved(dataset, draft, place),
                draft.parent,
                split,
                classes or getattr(dataset, "classes", None),
            )
        except (BadFile, ValueError, TypeError, LookupError) as error:
            raise InputError(f"data.{split}, sample {place[0]}: {str(error).rstrip('.')}.") from None
        content = xxhash.xxh3_128()
        for path in sorted(path for path in draft.parent.rglob("*") if path.is_file()):
            content.update(path.name.encode() + path.read_bytes())
        folder = root / content.hexdigest()
        with suppress(OSError):  # an earlier call, or another process, has written the same
            draft.parent.rename(folder)
    return {key: folder / value if isinstance(value, Path) else value for key, value in keys.items()}


def _require_steady(dataset: Any, split: str) -> None:
    for index in range(min(len(dataset), SAMPLES_READ_TWICE)):
        once, again = (map(np.asarray, tree_leaves(dataset[index])) for _ in range(2))
        if not all(map(np.array_equal, once, again)):
            raise InputError(
                f"data.{split} gives sample {index} differently each time, and is read only once. {FIX}."
            )


def _saved(dataset: Any, folder: Path, place: list[int]) -> Iterator[tuple[str, Any]]:
    for place[0] in range(len(dataset)):
        sample, name = dataset[place[0]], f"{place[0]:08d}"
        if isinstance(sample, dict):
            sample = sample["image"], {key: value for key, value in sample.items() if key != "image"}
        image, target = sample
        _picture(image).save(folder / f"{name}.png", compress_level=1)
        yield name, target


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) in (1, 3, 4):
        image = image.permute(1, 2, 0)
    try:
        return from_array(np.asarray(image))
    except BadFile as error:
        raise BadFile(f"{error}. {FIX}") from None


def field(target: Any, *names: str) -> Any:
    """The target itself, or its entry of one of these names."""
    if not isinstance(target, dict):
        return target
    if not (found := [target[name] for name in names if name in target]):
        raise BadFile(f"it has no {' or '.join(names)}")
    return found[0]
