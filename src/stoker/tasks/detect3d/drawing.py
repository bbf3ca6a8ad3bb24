"""Draws 3D boxes on their image, beside a view from above."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from stoker.tasks.detect3d import geometry
from stoker.tasks.detect3d.kitti import SCORE, SOLID, Objects
from stoker.tasks.detect3d.spec import class_key

COLOURS = ((60, 220, 90), (255, 90, 70), (70, 170, 255), (255, 200, 40), (220, 110, 255), (40, 225, 220))
TRUTH, GRID, PAPER = (255, 255, 255), (75, 80, 90), (25, 28, 34)
LEAST_HEIGHT, MOST_HEIGHT = 256, 720
MIN_SCORE = 0.2
RING_METRES = (2, 5, 10, 20, 50, 100, 1000)


class Drawn(NamedTuple):
    solid: np.ndarray
    colour: tuple[int, int, int]
    caption: str = ""


def sure_boxes(found: Objects, classes: list[str], min_score: float = MIN_SCORE) -> list[Drawn]:
    numbers = map(list(map(class_key, classes)).index, found.types)
    return [
        Drawn(row[SOLID], COLOURS[number % len(COLOURS)], f"{classes[number]} {row[SCORE]:.2f}")
        for number, row in zip(numbers, found.values, strict=True)
        if row[SCORE] >= min_score
    ]


def picture(image: Image.Image, camera: np.ndarray, boxes: Sequence[Drawn]) -> Image.Image:
    """`camera` is that of `image`. A cross marks the front of each box."""
    height = min(max(image.height, LEAST_HEIGHT), MOST_HEIGHT)
    scale = min(height / image.height, 4 * MOST_HEIGHT / image.width)
    view = image.resize([max(1, round(side * scale)) for side in image.size], Image.Resampling.BILINEAR)
    pen, bound = ImageDraw.Draw(view), 8 * max(view.size)
    for solid, colour, caption in sorted(boxes, key=lambda box: -box.solid[5]):
        edges = (geometry.visible_edges(solid[None], camera)[0] + 0.5) * scale
        front, depths = geometry.projected(geometry.corners(solid)[[0, 5, 1, 4]], camera)
        cross = (front.reshape(2, 2, 2) + 0.5) * scale if depths.min() > geometry.NEAR else []
        for width, lines in ((2, edges), (1, cross)):
            for line in (line for line in lines if np.abs(line).max() < bound):
                pen.line(line.ravel().tolist(), colour, width)
        if caption and np.isfinite(edges).any():
            left, top = np.nanmin(edges, (0, 1)).clip((0, 13), view.size).tolist()
            pen.text((left, top - 13), caption, colour, stroke_width=1, stroke_fill=PAPER)
    whole = Image.new("RGB", (view.width + height, height), PAPER)
    whole.paste(view)
    whole.paste(_from_above(boxes, camera, image.width, height), (view.width, 0))
    return whole


def _from_above(boxes: Sequence[Drawn], camera: np.ndarray, image_width: int, side: int) -> Image.Image:
    farthest = 1.1 * max([10, *(max(box.solid[5], 2 * abs(box.solid[3])) + 3 for box in boxes)])
    view, scale = Image.new("RGB", (side, side), PAPER), side / farthest
    pen = ImageDraw.Draw(view)

    def placed(points: np.ndarray) -> list[float]:
        return (points * (scale, -scale) + (side / 2, side)).ravel().tolist()

    apart = next((metres for metres in RING_METRES if 6 * metres > farthest), farthest)
    for metres in np.arange(apart, farthest, apart):
        pen.circle((side / 2, side), metres * scale, outline=GRID)
        pen.text((side / 2 + 2, side - metres * scale), f"{metres:g} m", GRID)
    for column in (0, image_width):
        pen.line(placed(np.array([[0, 0], [(column - camera[0, 2]) / camera[0, 0], 1]]) * farthest), GRID)
    for solid, colour, _ in boxes:
        footprint = geometry.corners(solid)[:4, ::2]
        pen.polygon(placed(footprint), outline=colour)
        pen.line(placed(np.stack([footprint.mean(0), footprint[:2].mean(0)])), colour)
    return view
