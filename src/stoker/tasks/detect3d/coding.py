"""What both recipes share: objects are peaks of a heat map, and their boxes are read at those cells."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from stoker.tasks.detect3d.framing import Placement
from stoker.tasks.detect3d.kitti import Objects
from stoker.tasks.detect3d.spec import Detect3dSpec, class_key

STRIDE = 4


class Targets(NamedTuple):
    """Of one image. Each array of `rows` has a row for each cell where an object is read."""

    background: np.ndarray  # classes x height x width: how wrong a peak would be
    rows: dict[str, np.ndarray]  # with `cells`, `classes`, and `peaks`: its weight as a peak, or 0
    counts: dict[str, float]


class Decoded(NamedTuple):
    boxes: Tensor  # in the input's pixels
    solids: Tensor
    sureness: Tensor  # the factor of the peak's own score


def to_cells(pixels: np.ndarray) -> np.ndarray:
    """Cell n reaches from n to n + 1."""
    return (pixels + 0.5) / STRIDE


def to_pixels(cells: Tensor) -> Tensor:
    return cells * STRIDE - 0.5


class Coder(ABC):
    """Turns labels into targets and losses, and the network's values into boxes."""

    channels: ClassVar[int]

    def __init__(self, spec: Detect3dSpec) -> None:
        model, self.classes = spec.model, spec.data.classes
        assert model.size_priors and model.depth_prior and model.focal_prior and model.max_objects
        self._numbers = {class_key(name): number for number, name in enumerate(self.classes)}
        sizes = {class_key(name): size for name, size in model.size_priors.items()}
        self.sizes = np.array([sizes[key] for key in self._numbers])
        (self.depth, self.depth_spread), self.focal = model.depth_prior, model.focal_prior
        self.max_objects = model.max_objects

    def class_numbers(self, objects: Objects) -> np.ndarray:
        """-1 for other types."""
        return np.array([self._numbers.get(name, -1) for name in objects.types.tolist()], int)

    def empty_map(self, placement: Placement) -> np.ndarray:
        return np.zeros((len(self.classes), *(side // STRIDE for side in placement.size)), np.float32)

    @abstractmethod
    def encode(
        self, objects: Objects, camera: np.ndarray, placement: Placement, weights: np.ndarray
    ) -> Targets:
        """The objects and the camera are already those of the input. `weights` are by class."""

    @abstractmethod
    def losses(self, heat: Tensor, values: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the heat map's logits, and the values at the targets' cells."""

    @abstractmethod
    def decode(self, values: Tensor, cells: Tensor, sizes: Tensor, cameras: Tensor) -> Decoded:
        """Images x peaks x ...: `cells` are columns and rows, and `sizes` the priors of their classes."""


def add_bump(heat: np.ndarray, cell: np.ndarray, sigmas: np.ndarray, reach: np.ndarray) -> None:
    """A Gaussian around a cell, all in the order column, row."""
    starts, ends = np.maximum(cell - reach, 0), np.minimum(cell + reach + 1, heat.shape[::-1])
    across, down = (
        np.exp(-0.5 * ((np.arange(starts[axis], ends[axis]) - cell[axis]) / sigmas[axis]) ** 2)
        for axis in (0, 1)
    )
    part = heat[starts[1] : ends[1], starts[0] : ends[0]]
    np.maximum(part, np.outer(down, across), out=part)


def focal_loss(heat: Tensor, batch: dict[str, Tensor]) -> Tensor:
    peaks = heat[batch["owners"], batch["classes"], batch["cells"][:, 1], batch["cells"][:, 0]]
    missed = batch["peaks"] * (-peaks).sigmoid().square() * logsigmoid(peaks)
    false = batch["background"] * heat.sigmoid().square() * logsigmoid(-heat)
    return -(missed.sum() + false.sum())


def collate(targets: list[Targets]) -> tuple[dict[str, Tensor], dict[str, float]]:
    arrays = {name: np.concatenate([own.rows[name] for own in targets]) for name in targets[0].rows}
    arrays["owners"] = np.repeat(np.arange(len(targets)), [len(own.rows["cells"]) for own in targets])
    arrays["background"] = np.stack([own.background for own in targets])
    tensors = {
        name: torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False))
        for name, array in arrays.items()
    }
    return tensors, {name: float(sum(own.counts[name] for own in targets)) for name in targets[0].counts}
