"""The one place where a mask's file becomes numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from stoker.media.encoded import BadFile
from stoker.media.images import opened
from stoker.media.store import Described, Medium
from stoker.tasks.segment.framing import Frame
from stoker.tasks.segment.spec import colour_value

MASKS = Medium("masks", np.uint8, 1, 4)
MAX_VALUES = 256
JPEG_TINT = 24  # how far compression moves a grey's channels apart


class Contents(NamedTuple):
    """A mask is stored as positions in these lists, which lets its classes change without a new scan."""

    size: tuple[int, int]
    values: list[str]
    pixels: list[int]
    colours: list[str] | None = None  # of a palette's values
    is_lossy: bool = False
    is_drawn: bool = False


@dataclass(frozen=True)
class ReadMask:
    """Without a frame, at the mask's own size."""

    is_drawn: bool
    frame: Frame | None = None

    def __call__(self, content: bytes) -> Described:
        if self.is_drawn:
            from stoker.tasks.segment.drawing import draw

            numbers, labels = draw(content)
            codes, contents = _coded(numbers, labels.__getitem__)
            contents = contents._replace(is_drawn=True)
        else:
            with opened(content) as image:
                codes, contents = _raster(ImageOps.exif_transpose(image), image.format in ("JPEG", "MPO"))
        if self.frame:
            size = self.frame.size_of(contents.size)[::-1]
            codes = np.asarray(Image.fromarray(codes).resize(size, Image.Resampling.NEAREST))
        return Described(codes[..., None], contents)


def _raster(image: Image.Image, is_lossy: bool) -> tuple[np.ndarray, Contents]:
    if image.mode == "P":
        palette = np.array(image.getpalette() or [], int).reshape(-1, 3).tolist() + [[0] * 3] * MAX_VALUES
        codes, contents = _coded(np.asarray(image), str)
        colours = [colour_value(*palette[int(value)]) for value in contents.values]
        return codes, contents._replace(colours=colours)
    if image.mode.startswith("I") or image.mode in ("L", "F"):
        codes, contents = _coded(np.asarray(image), lambda value: f"{value:.9g}")
        return codes, contents._replace(is_lossy=is_lossy)
    pixels = np.array(image.convert("RGBA"))
    if is_lossy and np.ptp(pixels[..., :3], axis=2).max() <= JPEG_TINT:
        return _raster(image.convert("L"), is_lossy)
    if image.has_transparency_data and (alpha := pixels[..., 3]).min() == 0:
        pixels[alpha == 0] = 0
        if not pixels[..., :3].any():  # painted in black on nothing
            return _coded(alpha, str)
    packed = pixels.view("<u4")[..., 0] & 0xFFFFFF
    codes, contents = _coded(packed, lambda value: colour_value(*value.to_bytes(3, "little")))
    return codes, contents._replace(is_lossy=is_lossy)


def _coded(numbers: np.ndarray, name: Callable[[int], str]) -> tuple[np.ndarray, Contents]:
    # Masks are mostly long runs, so sorting the runs is far less work than sorting the pixels.
    flat = numbers.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, of_run = np.unique(flat[starts], return_inverse=True)
    if len(distinct) > MAX_VALUES:
        raise BadFile(f"it holds {len(distinct):,} different values, like a photo or a blurred mask")
    lengths = np.diff(starts, append=len(flat))
    pixels = np.bincount(of_run, lengths).astype(np.int64).tolist()
    codes = np.repeat(of_run.astype(np.uint8), lengths).reshape(numbers.shape)
    return codes, Contents((len(codes), numbers.shape[1]), list(map(name, distinct.tolist())), pixels)
