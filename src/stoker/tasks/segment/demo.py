"""Draws small scenes of discs and squares, with their masks."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SIZE = (64, 96)
CLASSES = ("ground", "disc", "square")
COUNTS = {"train": 96, "val": 16, "new": 2}
TINTS = ((230, 120, 90), (90, 150, 230))


def draw_scene(size: tuple[int, int], rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    image, mask = (
        Image.fromarray(rng.integers(0, 110, (*size, 3), dtype=np.uint8)),
        Image.new("L", size[::-1]),
    )
    for number, (corners, tint) in enumerate(zip((40, 4), TINTS, strict=True), 1):
        y, x = (rng.uniform(0.15, 0.85, 2) * size).tolist()
        shape = (x, y, rng.uniform(0.15, 0.3) * min(size)), corners, rng.uniform(0, 90)
        ImageDraw.Draw(image).regular_polygon(*shape, tuple((tint + rng.integers(-25, 25, 3)).tolist()))
        ImageDraw.Draw(mask).regular_polygon(*shape, number)
    return image, mask


def write_scenes(folder: Path, count: int, seed: int, size: tuple[int, int] = SIZE) -> tuple[Path, Path]:
    rng, places = np.random.default_rng(seed), (folder / "images", folder / "masks")
    for number in range(count):
        for place, picture in zip(places, draw_scene(size, rng), strict=True):
            place.mkdir(parents=True, exist_ok=True)
            picture.save(place / f"{number:03d}.png")
    return places


def write_demo(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    places = {
        split: write_scenes(folder / split, count, seed) for seed, (split, count) in enumerate(COUNTS.items())
    }
    keys: dict[str, Any] = {
        "data.classes": list(CLASSES),
        "model.name": "resnet10t",
        "model.pretrained": False,
        "train.epochs": 4,
    }
    for split in ("train", "val"):
        keys[f"data.{split}"], keys[f"data.{split}_masks"] = places[split]
    return keys, [places["new"][0]]
