import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from stoker.engine.learner import Learner

COLOURS = {"blue": (40, 60, 200), "green": (40, 200, 60), "red": (200, 40, 60)}
TINY = {
    "model.pretrained": False,
    "data.image_size": 32,
    "train.batch_size": 8,
    "train.steps": 6,
    "run.device": "cpu",
    "run.precision": "fp32",
    "run.workers": 0,
}
TINY_CNN = TINY | {"model.name": "test_resnet"}
TINY_VIT = TINY | {"model.name": "test_vit", "model.args": {"depth": 2}}
STOKER = [sys.executable, "-m", "stoker"]


def write_images(folder, per_class, seed):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = rng.normal(colour, 50, (*rng.integers(36, 70, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def words(keys):
    return [
        f"{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in keys.items()
    ]


def cli(*arguments, status=0, **options):
    result = subprocess.run(
        [*STOKER, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def records(run, split="train"):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def losses(run):
    return [line["loss"] for line in records(run)]


def last_state(run):
    return load_file(max((Path(run) / "checkpoints").glob("step-*")) / "state.safetensors")


def assert_same_run(one, other):
    assert records(one) == records(other)
    assert records(one, "val") == records(other, "val")
    torch.testing.assert_close(last_state(one), last_state(other), rtol=0, atol=0)
    best = [load_file(Path(run) / "model/model.safetensors") for run in (one, other)]
    torch.testing.assert_close(*best, rtol=0, atol=0)


@contextmanager
def before_step(action):
    """Calls action(number, passes) before each training step."""
    step = Learner.step

    def watched(self, position, passes):
        action(position.number, passes)
        return step(self, position, passes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "step", watched)
        yield


class Crash(Exception):
    pass


@contextmanager
def crash_at(step):
    def crash(number, _passes):
        if number == step:
            raise Crash

    with before_step(crash), pytest.raises(Crash):
        yield
