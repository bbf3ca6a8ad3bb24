from pathlib import Path

import numpy as np
from helpers import TINY
from PIL import Image

from stoker.spec_loader import load_spec, parse_overrides
from stoker.tasks.segment.demo import write_scenes
from stoker.tasks.segment.task import Segment

SIZE = (40, 56)
TINY_UNET = TINY | {
    "model.name": "test_resnet",
    "model.args": {"decoder_channels": [32, 32, 16, 16, 8]},
    "train.batch_size": 4,
}


def scenes(folder, train=12, val=7, size=SIZE):
    keys = {}
    for seed, (split, count) in enumerate({"train": train, "val": val}.items()):
        keys[f"data.{split}"], keys[f"data.{split}_masks"] = write_scenes(
            Path(folder) / split, count, seed, size
        )
    return keys


def prepared(*keys):
    task = Segment(load_spec("segment", parse_overrides([TINY_UNET, *keys])))
    return task, task.prepare()


def labels_of(split):
    """Every pixel's class, image after image."""
    return split.batch(split.units(np.arange(len(split)), None), None).tensors["labels"].numpy()


def masks_in(folder):
    return [np.array(Image.open(path)) for path in sorted(Path(folder).glob("*.png"))]


def rewrite(folder, convert, suffix=".png"):
    for path in sorted(Path(folder).glob("*.png")):
        picture = convert(np.array(Image.open(path)))
        path.unlink()
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
            path.with_suffix(suffix)
        )
