"""Turns predicted classes into pictures."""

import colorsys

import numpy as np
from PIL import Image, ImageColor

from stoker.tasks.segment.classes import ClassMap

PANEL_HEIGHT = 256
GOLDEN = (5**0.5 - 1) / 2  # hues this far apart stay distinct for longest


def colours(classes: ClassMap) -> np.ndarray:
    """A class has its masks' colour, if it has one. The first is black."""
    chosen = []
    for number, (value, *_) in enumerate(classes.values.values()):
        own = colorsys.hsv_to_rgb(
            number * GOLDEN % 1, 0.85, 255 * (0, 1, 0.7)[number and 1 + number // 8 % 2]
        )
        chosen.append(ImageColor.getrgb(value) if value.startswith("#") else own)
    return np.array(chosen).round().astype(np.uint8)


def goes_by_position(classes: ClassMap) -> bool:
    """The labels of polygons are nothing that a pixel can hold."""
    return not all(own[0].isdecimal() or own[0].startswith("#") for own in classes.values.values())


def mask_picture(ids: np.ndarray, classes: ClassMap, has_palette: bool) -> Image.Image:
    """With the values of the training masks, or each class's position where those were polygons."""
    values = [own[0] for own in classes.values.values()]
    if goes_by_position(classes):
        values = list(map(str, range(len(values))))
    if not all(map(str.isdecimal, values)):
        table = [ImageColor.getrgb(value) if value.startswith("#") else [int(value)] * 3 for value in values]
        return Image.fromarray(np.array(table, np.uint8)[ids])
    numbers = np.array(list(map(int, values)))
    picture = Image.fromarray(numbers.astype(np.uint8 if numbers.max() < 256 else np.uint16)[ids])
    if picture.mode == "L" and has_palette:
        palette = np.zeros((256, 3), np.uint8)
        palette[numbers] = colours(classes)
        picture.putpalette(palette.tobytes())
    return picture


def side_by_side(image: Image.Image, masks: list[np.ndarray], classes: ClassMap) -> Image.Image:
    """The image, and then under each mask."""
    size = max(1, round(PANEL_HEIGHT * masks[0].shape[1] / masks[0].shape[0])), PANEL_HEIGHT
    image = image.resize(size, Image.Resampling.BILINEAR)
    small = (np.asarray(Image.fromarray(ids).resize(size, Image.Resampling.NEAREST)) for ids in masks)
    panels = [image, *(overlay(image, ids, classes) for ids in small)]
    return Image.fromarray(np.hstack([np.asarray(panel) for panel in panels]))


def overlay(image: Image.Image, ids: np.ndarray, classes: ClassMap) -> Image.Image:
    painted = Image.fromarray(ids)
    painted.putpalette(colours(classes).tobytes())
    return Image.blend(image, painted.convert("RGB"), 0.5)
