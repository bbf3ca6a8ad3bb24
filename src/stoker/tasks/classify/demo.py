"""Draws a small set of shapes to classify."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SIDE = 48
SHAPES = {"circle": 40, "square": 4, "triangle": 3}  # and their corners
COUNTS = {"train": 200, "val": 40, "new": 1}


def draw_shape(corners: int, rng: np.random.Generator) -> Image.Image:
    image = Image.fromarray(rng.integers(0, 90, (SIDE, SIDE, 3), dtype=np.uint8))
    x, y = (SIDE / 2 + rng.uniform(-4, 4, 2)).tolist()
    colour = tuple(rng.integers(130, 256, 3).tolist())
    ImageDraw.Draw(image).regular_polygon((x, y, rng.uniform(13, 18)), corners, rng.uniform(-15, 15), colour)
    return image


def write_demo(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    rng = np.random.default_rng(0)
    for split, count in COUNTS.items():
        for shape, corners in SHAPES.items():
            (folder / split / shape).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                draw_shape(corners, rng).save(folder / split / shape / f"{number:03d}.png")
    keys = {
        "data.train": folder / "train",
        "data.val": folder / "val",
        "data.image_size": SIDE,
        "model.name": "resnet10t",
        "model.pretrained": False,
        "train.crop_area": 0.8,
        "train.epochs": 5,
    }
    return keys, [folder / "new"]
