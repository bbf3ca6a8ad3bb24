"""Renders shaded boxes on a ground plane, seen by varied cameras, as a KITTI folder."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from stoker.tasks.detect3d import geometry, overlaps
from stoker.tasks.detect3d.kitti import objects_text

SIZE = (128, 384)
FOCAL_SHARE, FOCAL_SPREAD, CENTRE_SPREAD = 0.75, 0.02, 0.03  # of the width; the spreads go either way
# Height, width and length, and how often each is drawn.
KINDS = {
    "Car": ((1.53, 1.63, 3.88), 0.7),
    "Pedestrian": ((1.76, 0.66, 0.84), 0.15),
    "Cyclist": ((1.74, 0.6, 1.76), 0.15),
}
SIZE_SPREAD, DEPTHS, MOST_OBJECTS = 0.02, (6, 18), 5
# The corners of the front, the back, the two sides and the top, and how bright each is.
FACES = (
    ((0, 1, 5, 4), 1.0),
    ((2, 3, 7, 6), 0.35),
    ((1, 2, 6, 5), 0.65),
    ((3, 0, 4, 7), 0.65),
    ((4, 5, 6, 7), 0.85),
)
NOSE_SHARE, OVERSAMPLING = 0.2, 4
COUNTS = {"train": 192, "val": 24}


def draw_camera(size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    height, width = size
    focal = FOCAL_SHARE * width * (1 + rng.uniform(-FOCAL_SPREAD, FOCAL_SPREAD))
    x, y = np.array([width / 2, 0.42 * height]) * (1 + rng.uniform(-CENTRE_SPREAD, CENTRE_SPREAD, 2))
    return np.array([[focal, 0, x, focal * rng.uniform(-0.1, 0.1)], [0, focal, y, 0], [0, 0, 1, 0]])


def draw_solids(rng: np.random.Generator) -> tuple[list[str], np.ndarray]:
    """Farthest first, and clear of one another."""
    names: list[str] = []
    ground, solids = rng.uniform(1.6, 1.75), np.zeros((0, 7))
    for z in np.sort(rng.uniform(*DEPTHS, rng.integers(2, MOST_OBJECTS + 1)))[::-1]:
        name = str(rng.choice(list(KINDS), p=[share for _, share in KINDS.values()]))
        size = KINDS[name][0] * (1 + rng.uniform(-SIZE_SPREAD, SIZE_SPREAD, 3))
        x, yaw = z * rng.uniform(-0.6, 0.6), rng.uniform(-np.pi, np.pi)
        if np.all(np.hypot(solids[:, 3] - x, solids[:, 5] - z) > (solids[:, 2] + size[2]) / 2 + 0.5):
            names, solids = [*names, name], np.vstack([solids, [*size, x, ground, z, yaw]])
    return names, solids


def render(
    solids: np.ndarray, camera: np.ndarray, size: tuple[int, int], rng: np.random.Generator
) -> tuple[Image.Image, np.ndarray]:
    """Also the share of each solid that others hide."""
    large = size[1] * OVERSAMPLING, size[0] * OVERSAMPLING
    picture, owners = (
        Image.new("RGB", large, tuple(rng.integers(150, 230, 3).tolist())),
        Image.new("L", large),
    )
    pen, marker, whole = ImageDraw.Draw(picture), ImageDraw.Draw(owners), []
    horizon = (camera[1, 2] + 0.5) * OVERSAMPLING
    pen.rectangle((0, horizon, *large), tuple((rng.integers(20, 50) + rng.integers(0, 15, 3)).tolist()))
    for number, (solid, points) in enumerate(zip(solids, geometry.corners(solids), strict=True), 1):
        # A bright nose shows which way a box faces, also from its side.
        nose = points + (1 - NOSE_SHARE) * (points[[0, 1, 1, 0, 4, 5, 5, 4]] - points)
        pixels, tint = (
            (geometry.projected(np.stack([points, nose]), camera)[0] + 0.5) * OVERSAMPLING,
            rng.integers(150, 256, 3),
        )
        for face, light in FACES:
            middle = points[list(face)].mean(0)
            if (middle - geometry.centres(solid)) @ middle < 0:
                outline, tip = (own[list(face)].ravel().tolist() for own in pixels)
                pen.polygon(outline, tuple((tint * light).astype(int).tolist()))
                marker.polygon(outline, number)
                if 0 in face or 5 in face:
                    pen.polygon(tip, tuple((tint * (2 + light) / 3).astype(int).tolist()))
        whole.append(owners.histogram()[number])
    pixels = np.asarray(picture.reduce(OVERSAMPLING)) + rng.normal(0, 2, (*size, 3))
    seen = np.array(owners.histogram()[1 : len(solids) + 1])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), 1 - overlaps.ratio(seen, np.array(whole))


def write_frame(root: Path, number: int, size: tuple[int, int]) -> str:
    """A frame is a function of its number."""
    rng, frame = np.random.default_rng(number), f"{number:06d}"
    camera, (names, solids) = draw_camera(size, rng), draw_solids(rng)
    picture, hidden = render(solids, camera, size, rng)
    whole = geometry.outlines(solids, camera)
    boxes = geometry.clipped(whole, *size)
    truncated = 1 - overlaps.area(boxes) / overlaps.area(whole)
    occluded, alphas = np.digitize(hidden, (0.1, 0.5, 0.9)), geometry.alphas(solids)
    values = np.column_stack([truncated, occluded, alphas, boxes, solids, np.zeros(len(solids))])
    for folder in ("image_2", "label_2", "calib"):
        (root / "training" / folder).mkdir(parents=True, exist_ok=True)
    picture.save(root / f"training/image_2/{frame}.png", compress_level=1)
    (root / f"training/label_2/{frame}.txt").write_text(objects_text(names, values, has_scores=False))
    (root / f"training/calib/{frame}.txt").write_text(f"P2: {' '.join(map(str, camera.ravel()))}\n")
    return frame


def write_scenes(root: Path, counts: dict[str, int], size: tuple[int, int] = SIZE) -> dict[str, Any]:
    """Returns the spec's keys for these splits."""
    keys, first = {}, 0
    (root / "ImageSets").mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        frames = [write_frame(root, number, size) for number in range(first, first + count)]
        first += count
        keys[f"data.{split}"] = root / f"ImageSets/{split}.txt"
        keys[f"data.{split}"].write_text("\n".join(frames) + "\n")
    return keys


def write_demo(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    keys = write_scenes(folder, COUNTS) | {
        "data.image_size": [64, 192],
        "data.min_iou": {"Car": 0.5},
        "model.name": "resnet10t",
        "model.pretrained": False,
        "train.epochs": 12,
        "train.eval_every": 72,
    }
    return keys, [folder / f"training/image_2/{write_frame(folder, sum(COUNTS.values()), SIZE)}.png"]
