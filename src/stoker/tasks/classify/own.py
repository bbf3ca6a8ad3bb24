"""A module or a Dataset of the user's own."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from stoker.media.encoded import BadFile
from stoker.nn.backbones import Backbone
from stoker.tasks.classify.task import Classify
from stoker.tasks.own_data import field
from stoker.tasks.own_model import IMAGENET, OwnModel

USUAL_SIZE = (224, 224)
MOST_CLASSES = 1_000_000


class _OwnBackbone(Backbone):
    def __init__(self, task: OwnModel) -> None:
        self._task, self.name, self.size = task, task.spec.model.name, task.spec.data.image_size or USUAL_SIZE
        self.config, self.has_weights, self._options = dict(IMAGENET), True, {frozenset(): {}}

    def skeleton(self, **options: Any) -> nn.Module:
        return self._task.copy()

    def try_size(self, skeleton: nn.Module, size: tuple[int, int]) -> None:
        self._task.output(skeleton, size)


class WithOwnModel(OwnModel, Classify):
    def _find_backbone(self, name: str) -> Backbone:
        return _OwnBackbone(self)

    def expected_shape(self) -> tuple[int, ...]:
        return (len(self._classes),)


def write_dataset(
    samples: Iterator[tuple[str, Any]], folder: Path, split: str, classes: Any
) -> dict[str, Any]:
    """A label is a name, or a position among the classes."""
    highest = None
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "label"])
        for name, target in samples:
            label = np.asarray(field(target, "label", "labels")).item()
            if not isinstance(label, str):
                if label % 1 or not 0 <= label < len(classes or range(MOST_CLASSES)):
                    raise BadFile(f"its label {label} is no position among the classes")
                highest = max(highest or 0, int(label))
                label = classes[int(label)] if classes else int(label)
            table.writerow([f"images/{name}.png", label])
    keys: dict[str, Any] = {f"data.{split}": Path("labels.csv")}
    if split == "train" and highest is not None:  # so that outputs keep their positions, if one is never seen
        keys["data.classes"] = list(map(str, classes or range(highest + 1)))
    return keys
