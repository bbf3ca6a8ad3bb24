import json
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from warm import run_warm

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
TINY_WHISPER = {"model.pretrained": False, "run.device": "cpu", "run.precision": "fp32", "run.workers": 0}
TINY_DETECTOR = TINY | {"model.name": "test_resnet", "data.image_size": [32, 96]}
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


def cli(*arguments, status=0, crashes=False, warm=False, **options):
    words = list(map(str, arguments))
    if warm:
        result = run_warm(words, **options)
    else:
        result = subprocess.run([*STOKER, *words], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stderr
    assert ("Traceback" in result.stderr) == crashes, result.stderr
    return result


def faults(*planned, **environment):
    """An environment in which each process of a command meets these faults. See faults/sitecustomize.py."""
    paths = [str(Path(__file__).with_name("faults")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "FAULTS": json.dumps(planned)} | environment


def train(keys, *more, task="classify", **options):
    """The real command."""
    return cli("train", task, *words(keys), *more, **options)


def survivors(folder):
    """The processes, other than this one, that work in this folder."""
    others = (process for process in psutil.process_iter(["cwd"]) if process.pid != os.getpid())
    return [process for process in others if process.info["cwd"] == str(folder)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def records(run, split="train"):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def losses(run):
    return [line["loss"] for line in records(run)]


def last_state(run):
    """The newest checkpoint's tensors, joined from all its files without stoker."""
    rows = defaultdict(dict)
    for file in max((Path(run) / "checkpoints").glob("step-*")).glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            for name, place in json.loads(opened.metadata()["DCP_SHARDING_INFO"]).items():
                rows[name][tuple(place["saved_offsets"])] = opened.get_tensor(name)
    return {
        name: parts[()] if () in parts else torch.cat([parts[start] for start in sorted(parts)])
        for name, parts in rows.items()
    }


def assert_same_run(one, other):
    assert records(one) == records(other)
    assert records(one, "val") == records(other, "val")
    torch.testing.assert_close(last_state(one), last_state(other), rtol=0, atol=0)
    best = [load_file(next(Path(run).glob("model/*.safetensors"))) for run in (one, other)]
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
