"""A backbone or a Dataset of the user's own."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.tasks.detect3d.kitti import as_camera
from stoker.tasks.detect3d.networks import Architecture
from stoker.tasks.detect3d.task import Detect3d
from stoker.tasks.own_data import field
from stoker.tasks.own_model import IMAGENET, OwnModel


class WithOwnModel(OwnModel, Detect3d):
    """The module gives a list of maps. The neck and the heads are the default recipe's."""

    prefix = "backbone."

    @cached_property
    def _architecture(self) -> Architecture:
        return Architecture("", {"img_size": self.size}, norm=self.spec.model.norm or "batch")

    @cached_property
    def _maps(self) -> tuple[list[int], list[int]]:
        assert self.module is not None
        maps = self.output(deepcopy(self.module).cpu(), self.size)
        if not (
            isinstance(maps, list | tuple)
            and maps
            and all(isinstance(own, Tensor) and own.ndim == 4 for own in maps)
        ):
            raise InputError(
                "For detect3d, your module is a backbone: it gives a list of maps, from fine to coarse."
            )
        return [round(self.size[1] / own.shape[3]) for own in maps], [own.shape[1] for own in maps]

    def network(self) -> nn.Module:
        return self._architecture.around(self.copy(), *self._maps, len(self.spec.data.classes))

    def layers(self, model: Any) -> list[list[str]]:
        own = [[self.prefix + name for name in names] for names in super().layers(model.backbone)]
        return [*own, [name for name, _ in model.named_parameters() if not name.startswith(self.prefix)]]

    def speed_up(self, model: Any, device: Device) -> None:
        super().speed_up(model.backbone, device)

    def _fill_from_backbone(self) -> None:
        self.take_from(True, IMAGENET)

    def _try_model(self) -> bool:
        return self.has_batch_norm()


def write_dataset(
    samples: Iterator[tuple[str, Any]], folder: Path, split: str, classes: Any
) -> dict[str, Any]:
    """A target has a `calib` matrix and `objects`: rows of a KITTI label, as text or as lists."""
    for name in ("calib", "labels"):
        (folder / name).mkdir()
    for name, target in samples:
        camera, objects = as_camera(field(target, "calib")), field(target, "objects")
        (folder / f"calib/{name}.txt").write_text(f"P2: {' '.join(map(str, camera.ravel()))}\n")
        rows = objects.splitlines() if isinstance(objects, str) else objects
        lines = (
            row if isinstance(row, str) else " ".join([row[0], *(str(float(one)) for one in row[1:])])
            for row in rows
        )
        (folder / f"labels/{name}.txt").write_text("\n".join(lines), encoding="utf-8")
    return {f"data.{split}": Path()} | ({"data.classes": classes} if split == "train" and classes else {})
