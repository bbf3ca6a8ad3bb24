"""Paints the shapes of one image, each as the tool that wrote it would. Later ones lie on top."""

import base64
import json
import math
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from stoker.media.encoded import BadFile
from stoker.media.images import decode
from stoker.tasks.segment.polygons import BACKGROUND

MAX_PIXELS = 178_000_000
LINE_WIDTH, POINT_RADIUS = 10, 5  # LabelMe's


def draw(content: bytes) -> tuple[np.ndarray, list[str]]:
    """Each pixel's position in the list of labels."""
    try:
        sides, shapes = json.loads(content)
        height, width = map(float, sides)
        if not (height > 0 and width > 0 and height * width <= MAX_PIXELS):
            raise BadFile(f"its size is given as {width:g}x{height:g}")
        size, labels = (int(height), int(width)), {BACKGROUND: 0}
        canvas = Image.new("I", size[::-1])
        for label, kind, shape in _merged(shapes):
            number = labels.setdefault(label, len(labels))
            if kind == "coco":
                canvas.paste(number, mask=Image.fromarray(_coco(shape, size)))
            else:
                _labelme(canvas, number, kind, shape)
    except (ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
        raise BadFile(f"a shape cannot be drawn ({error})") from None
    return np.asarray(canvas), list(labels)


def _merged(shapes: list[Any]) -> list[Any]:
    """Each COCO shape costs a pass over the whole image, so polygons of one label in a row become one."""
    merged: list[Any] = []
    for label, kind, shape in shapes:
        if not shape:
            raise BadFile(f"an annotation of {label} has no segmentation")
        if merged and merged[-1][0] == label and isinstance(shape, list) and isinstance(merged[-1][2], list):
            merged[-1][2] += shape
        else:
            merged.append([label, kind, shape])
    return merged


def _points(numbers: Any, size: tuple[int, int]) -> np.ndarray:
    points = np.array(numbers, float).reshape(-1, 2)
    if not (np.abs(points) <= 3 * max(size)).all():
        raise BadFile("a shape lies far outside the image")
    return points


def _coco(shape: Any, size: tuple[int, int]) -> np.ndarray:
    if isinstance(shape, dict):
        if tuple(shape["size"]) != size:
            raise BadFile("a run-length mask has another size than its image")
        if isinstance(runs := shape["counts"], list):
            return np.repeat(np.arange(len(runs)) % 2 == 1, _whole(runs, size)).reshape(size[::-1]).T
        encoded = {"size": list(size), "counts": runs}
    else:
        parts = [_points(part, size) for part in shape]
        if not (outlines := [part.ravel().tolist() for part in parts if len(part) >= 3]):
            return np.zeros(size, bool)
        encoded = coco.merge(coco.frPyObjects(outlines, *size))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return coco.decode(encoded).astype(bool)


def _whole(runs: list[int], size: tuple[int, int]) -> list[int]:
    if min(runs) < 0 or sum(runs) != size[0] * size[1]:
        raise BadFile("a run-length mask does not add up to its image")
    return runs


def _labelme(canvas: Image.Image, number: int, kind: str, shape: Any) -> None:
    pen, points = ImageDraw.Draw(canvas), [(x, y) for x, y in _points(shape["points"], canvas.size).tolist()]
    (left, top), (right, bottom) = np.min(points, 0).tolist(), np.max(points, 0).tolist()
    if kind == "rectangle":
        pen.rectangle((left, top, right, bottom), number)
    elif kind in ("circle", "point"):
        pen.circle(points[0], math.dist(*points) if kind == "circle" else POINT_RADIUS, number)
    elif kind in ("line", "linestrip"):
        pen.line(points, number, LINE_WIDTH)
    elif kind == "mask":
        patch = np.asarray(decode(base64.b64decode(shape["mask"])).convert("L")) > 0
        canvas.paste(number, (int(left), int(top)), Image.fromarray(patch))
    elif kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, number)
    else:
        raise BadFile(f"it has a shape of the unknown type {kind}")
