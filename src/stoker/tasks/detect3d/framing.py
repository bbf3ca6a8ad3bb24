"""Puts an image into the network's input, and keeps its camera and its labels true."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from stoker.media.images import decode
from stoker.media.store import Described
from stoker.tasks.detect3d import geometry
from stoker.tasks.detect3d.kitti import ALPHA, BOX, SOLID, Objects
from stoker.tasks.detect3d.spec import Detect3dTrain

Size = tuple[int, int]
HEADROOM = 1.5  # images are kept up to this much larger than the input, for zooming in
MOST_OFF_CENTRE = 0.07  # of the width
OFF_CENTRE = "the camera's centre is far from the image's. Unless that is a crop, P2 is for another size"


def is_off_centre(camera: np.ndarray, width: int) -> bool:
    return abs(camera[0, 2] / width - 0.5) > MOST_OFF_CENTRE


def fitted(original: Size, size: Size, zoom: float = 1) -> Size:
    """The largest size of the original's shape within `size`."""
    scale = zoom * min(size[0] / original[0], size[1] / original[1])
    return max(1, round(original[0] * scale)), max(1, round(original[1] * scale))


@dataclass(frozen=True)
class Keep:
    """The pixels that are cached, with the upright image's own size."""

    size: Size

    def __call__(self, content: bytes) -> Described:
        image = decode(content)
        return Described(np.asarray(self.fit(image)), (image.height, image.width))

    def fit(self, image: Image.Image) -> Image.Image:
        height, width = fitted((image.height, image.width), self.size, HEADROOM)
        return image.resize((width, height), Image.Resampling.BILINEAR) if width < image.width else image


class Placement(NamedTuple):
    """An image of size `original`, resized to `scaled`, perhaps mirrored, and put at a `corner`."""

    original: Size
    scaled: Size
    size: Size
    corner: tuple[int, int] = (0, 0)
    is_mirrored: bool = False
    is_reframed: bool = False

    @classmethod
    def plain(cls, original: Size, size: Size) -> "Placement":
        return cls(original, fitted(original, size), size)

    @classmethod
    def random(
        cls, original: Size, size: Size, train: Detect3dTrain, rng: np.random.Generator
    ) -> "Placement":
        assert train.zoom and train.shift is not None and train.reframe is not None
        plain = cls.plain(original, size)._replace(is_mirrored=train.flip and rng.random() < 0.5)
        if rng.random() >= train.reframe:
            return plain
        scaled = fitted(original, size, math.exp(rng.uniform(*np.log(sorted(train.zoom)))))
        moved = np.subtract(plain.scaled, scaled) / 2 + rng.uniform(-train.shift, train.shift, 2) * scaled
        top, left = np.rint(moved).astype(int).tolist()
        return plain._replace(scaled=scaled, corner=(top, left), is_reframed=True)

    @property
    def matrix(self) -> np.ndarray:
        """From the original's pixels to the input's. A pixel's coordinates are those of its centre."""
        (down, across), (top, left) = np.divide(self.scaled, self.original), self.corner
        if self.is_mirrored:
            across, left = -across, left + self.scaled[1]
        return np.array([[across, 0, left + (across - 1) / 2], [0, down, top + (down - 1) / 2], [0, 0, 1]])

    @property
    def shown(self) -> np.ndarray:
        """The left, top, right and bottom of the part of the input that the image covers, ends excluded."""
        ends = np.cumsum([self.corner, self.scaled], 0)
        return np.clip(ends, 0, self.size)[:, ::-1].ravel()

    def camera(self, camera: np.ndarray) -> np.ndarray:
        """A mirrored picture shows a mirrored world, so x changes its sign too."""
        return self.matrix @ camera * (-1 if self.is_mirrored else 1, 1, 1, 1)

    def objects(self, objects: Objects) -> Objects:
        values = objects.values.copy()
        values[:, BOX] = _moved(values[:, BOX], self.matrix)
        if self.is_mirrored:
            values[:, SOLID] = geometry.mirrored(values[:, SOLID])
            values[:, ALPHA] = geometry.wrapped(math.pi - values[:, ALPHA])
        return Objects(objects.types, values)

    def restored(self, boxes: np.ndarray) -> np.ndarray:
        """2D boxes of the input, in the original."""
        return geometry.clipped(_moved(boxes, np.linalg.inv(self.matrix)), *self.original)

    def pixels(self, image: Image.Image, tones: list[int] | None = None) -> np.ndarray:
        """`image` may be a smaller copy of the original. `tones` map each colour's levels."""
        canvas, (left, top, right, bottom) = Image.new("RGB", self.size[::-1]), self.shown.tolist()
        if left < right and top < bottom:
            shares = (np.array([[left, top], [right, bottom]]) - self.corner[::-1]) / self.scaled[::-1]
            if self.is_mirrored:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            source = tuple((shares * image.size).ravel().tolist())
            part = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, source)
            canvas.paste(part.point(tones) if tones else part, (left, top))
        return np.array(canvas)


def _moved(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    ends = boxes.reshape(-1, 2, 2) * np.diag(matrix)[:2] + matrix[:2, 2]
    return np.sort(ends, 1).reshape(-1, 4)


def random_tones(strength: float, rng: np.random.Generator) -> list[int] | None:
    """Other brightness, contrast and tint."""
    if not strength:
        return None
    brightness, contrast = 1 + rng.uniform(-strength, strength, 2)
    gains = brightness * (1 + rng.uniform(-strength, strength, (3, 1)) / 3)
    return (
        np.rint(((np.arange(256) - 110) * contrast + 110) * gains).clip(0, 255).astype(int).ravel().tolist()
    )
