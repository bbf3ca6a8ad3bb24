"""A module or a Dataset of the user's own."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stoker.errors import InputError
from stoker.media.encoded import BadFile
from stoker.tasks.own_data import field
from stoker.tasks.own_model import IMAGENET, OwnModel
from stoker.tasks.segment.classes import IGNORED
from stoker.tasks.segment.networks import Architecture
from stoker.tasks.segment.task import Segment


class WithOwnModel(OwnModel, Segment):
    @cached_property
    def _architecture(self) -> Architecture:
        return Architecture("", None, {"img_size": self.size})  # nothing shows that it takes other sizes

    def _fill_from_model(self) -> None:
        if self.spec.model.decoder or self.spec.model.freeze_blocks:
            raise InputError("A module of your own takes no model.decoder and no model.freeze_blocks.")
        self.take_from(True, IMAGENET)
        if "lr_groups" not in self.spec.train.model_fields_set:
            self.spec.train.lr_groups = {}  # the default names a head that it does not have

    def _try_model(self) -> bool:
        return self.has_batch_norm()

    def expected_shape(self) -> tuple[int, ...]:
        return len(self._classes), *self.size


def write_dataset(
    samples: Iterator[tuple[str, Any]], folder: Path, split: str, classes: Any
) -> dict[str, Any]:
    """A mask is a picture, or an array of ids in which negative ones are ignored."""
    (folder / "masks").mkdir()
    for name, target in samples:
        if not isinstance(mask := field(target, "mask", "label", "annotation"), Image.Image):
            ids = np.asarray(mask)
            ids = ids[0] if ids.ndim == 3 and len(ids) == 1 else ids
            if ids.ndim != 2 or ids.max() > IGNORED or np.any(ids % 1):
                raise BadFile(f"its mask is not height x width whole numbers of up to {IGNORED}")
            mask = Image.fromarray(np.where(ids < 0, IGNORED, ids).astype(np.uint8))
        mask.save(folder / f"masks/{name}.png")
    keys: dict[str, Any] = {f"data.{split}": Path("images"), f"data.{split}_masks": Path("masks")}
    return keys | ({"data.classes": classes} if split == "train" and classes else {})
