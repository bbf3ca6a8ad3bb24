"""The one place where image files become pixels."""

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from stoker.media.encoded import BadFile

# Pillow would also open PostScript, by running it.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
# HEIC cannot be read, and is listed so that such photos are reported instead of passed over.
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .tif .tiff .gif .ppm .pgm .pbm .avif .jp2 .heic .heif".split()  # noqa: SIM905
)


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def decode(content: bytes, least_side: int | None = None) -> Image.Image:
    """Upright RGB. With `least_side`, a JPEG may come out smaller, which is much faster."""
    with opened(content) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        return to_rgb(image)


def decode_sized(
    content: bytes, least_side: Callable[[tuple[int, int]], int | None]
) -> tuple[Image.Image, tuple[int, int]]:
    """Also the upright height and width of the whole image, which `least_side` goes by."""
    with opened(content) as image:
        size = None
        if image.format in ("JPEG", "MPO"):
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = image.size if is_turned else (image.height, image.width)
    decoded = decode(content, size and least_side(size))
    return decoded, size or (decoded.height, decoded.width)


@contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
    """Whatever fails inside raises BadFile."""
    try:
        yield Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        raise BadFile("not an image in a known format" if content else "the file is empty") from None
    except (BadFile, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders fails with errors of its own
        raise BadFile(f"the image cannot be decoded: {str(error).rstrip('.')}") from None


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        return _narrow(image).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary; viewers show white there.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_array(array: np.ndarray) -> Image.Image:
    """Height by width, with or without 1, 3 or 4 channels last: uint8, or floats from 0 to 1."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise BadFile(f"an array of shape {array.shape} is not height x width x channels")
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    if array.dtype != np.uint8:
        raise BadFile(f"an array of {array.dtype} is neither uint8 nor floats from 0 to 1")
    return to_rgb(Image.fromarray(array))


def _narrow(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip all values above 255 to white."""
    values, top = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise BadFile(f"its values run from {values.min()} to {values.max()}, outside 0 to {top}")
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))


@dataclass(frozen=True)
class Shrink:
    """Keeps the whole picture, with its shorter side no longer than needed."""

    side: int

    def __call__(self, content: bytes) -> np.ndarray:
        image = decode(content, self.side)
        if (scale := self.side / min(image.size)) < 1:
            size = round(image.width * scale), round(image.height * scale)
            image = image.resize(size, Image.Resampling.BILINEAR)
        return np.asarray(image)


@dataclass(frozen=True)
class CenterCrop:
    """Resizes to cover `size / crop`, then keeps the middle: timm's and torchvision's pixels exactly."""

    size: tuple[int, int]
    crop: float

    def __call__(self, content: bytes) -> np.ndarray:
        return self.fit(decode(content))

    def fit(self, image: Image.Image) -> np.ndarray:
        height, width = self.size
        cover_height, cover_width = math.floor(height / self.crop), math.floor(width / self.crop)
        to_pixels = int if height == width else round  # as those two round
        if image.width * cover_height <= image.height * cover_width:
            resized = cover_width, to_pixels(cover_width * image.height / image.width)
        else:
            resized = to_pixels(cover_height * image.width / image.height), cover_height
        left, top = round((resized[0] - width) / 2), round((resized[1] - height) / 2)
        box = left, top, left + width, top + height
        if resized[0] * resized[1] > 64 * height * width:
            # A thin strip would be blown up to gigabytes, only to be cropped.
            x, y = image.width / resized[0], image.height / resized[1]
            source = box[0] * x, box[1] * y, box[2] * x, box[3] * y
            return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, source))
        return np.asarray(image.resize(resized, Image.Resampling.BILINEAR).crop(box))


# Pillow still refuses twice this warning's size, which is the stated limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
