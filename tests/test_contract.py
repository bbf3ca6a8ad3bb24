"""What the engine promises for every task, through the real command. A new task adds a line to CASES."""

import math
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from chat_helpers import TINY_CHAT, write_model, write_rows
from helpers import (
    TINY_CNN,
    TINY_DETECTOR,
    TINY_VIT,
    TINY_WHISPER,
    assert_same_run,
    faults,
    last_state,
    losses,
    records,
    train,
    write_images,
)
from safetensors.torch import load_file
from segment_helpers import TINY_UNET, scenes

from stoker.runs.folder import Run
from stoker.tasks.detect3d.demo import write_scenes as write_frames
from stoker.tasks.registry import TASKS
from stoker.tasks.segment.demo import write_scenes
from stoker.tasks.transcribe.demo import write_config, write_tunes

# Neither the batch nor the validation set divides among 2 or 3 processes, and an epoch ends on 2 samples.
RUN = {"train.batch_size": 5, "train.steps": 8, "train.eval_every": 4, "train.average": 0.5, "train.lr": 1e-3}


class Case(NamedTuple):
    smooth: dict  # no batch norm and no dropout
    noisy: dict  # both, and every random augmentation


def classify(folder):
    """12 training and 7 validation samples."""
    write_images(folder / "train", per_class=4, seed=0)
    write_images(folder / "val", per_class=3, seed=1)
    for name in ("red/0.png", "red/1.png"):
        (folder / "val" / name).unlink()
    data = {"data.train": folder / "train", "data.val": folder / "val", "data.test": folder / "val"}
    random = {"model.args": {"drop_rate": 0.2}, "model.drop_path": 0.2, "train.mixup": 0.5}
    return Case(
        TINY_VIT | data | {"train.class_weights": {"red": 4}, "train.randaugment": 9},
        TINY_CNN | data | random | {"train.randaugment": 9, "train.start_size": 0.5},
    )


def segment(folder):
    """12 training and 7 validation images. When tiled, one has more tiles than a call takes."""
    data = scenes(folder, size=(32, 48))
    write_scenes(folder / "val", 1, seed=2, size=(32, 144))
    data |= {
        "data.test": data["data.val"],
        "data.test_masks": data["data.val_masks"],
        "train.zoom": [0.7, 1.4],
    }
    normless = {"decoder_channels": [16, 16, 8, 8, 8], "decoder_use_norm": False}
    smooth = {"model.name": "test_convnext", "model.args": normless, "data.scale": 1}
    random = {"model.args": TINY_UNET["model.args"] | {"drop_path_rate": 0.2}, "train.flip_vertical": True}
    return Case(
        TINY_UNET | data | smooth | {"train.class_weights": "balanced", "train.l2": 1e-4},
        TINY_UNET | data | random | {"data.image_size": 64, "train.start_size": 0.5},
    )


def detect3d(folder):
    """12 training and 7 validation frames, one of them empty."""
    data = write_frames(folder, {"train": 12, "val": 7})
    (folder / "training/label_2/000003.txt").write_text("")
    keys = TINY_DETECTOR | data | {"data.test": data["data.val"], "train.class_weights": "balanced"}
    return Case(
        # Its L1 losses have kinks, so at Adam's usual pace a rounding soon grows into another run.
        keys
        | {
            "model.name": "test_convnext",
            "model.norm": "group",
            "data.image_size": [64, 128],
            "train.eps": 1,
        },
        keys | {"model.args": {"drop_path_rate": 0.2}, "data.image_size": [64, 128], "train.start_size": 0.5},
    )


def chat(folder):
    """12 training and 7 validation samples, of different lengths."""
    data = {
        "data.train": write_rows(folder / "train.jsonl", 12),
        "data.val": write_rows(folder / "val.jsonl", 7, seed=1),
    }
    keys = TINY_CHAT | data | {"data.test": data["data.val"], "model.name": write_model(folder / "base")}
    return Case(
        keys | {"model.new_tokens": ["apple", "river"]},
        keys | {"model.quantize": "nf4", "model.lora.dropout": 0.2},
    )


def transcribe(folder):
    """12 training and 7 validation clips, one or two to a window."""
    data = {
        "data.train": write_tunes(folder / "train", 12, seed=0),
        "data.val": write_tunes(folder / "val", 7, seed=1),
    }
    keys = TINY_WHISPER | data | {"data.test": data["data.val"], "train.spec_augment": 0.1}
    return Case(
        keys | {"model.name": write_config(folder / "smooth")},
        keys | {"model.name": write_config(folder / "noisy", dropout=0.1, attention_dropout=0.1)},
    )


CASES = {
    "classify": classify,
    "segment": segment,
    "detect3d": detect3d,
    "chat": chat,
    "transcribe": transcribe,
}

LAYOUTS = {
    "micro-1": "run.micro_batch=1",
    "micro-3-recomputed": "run.micro_batch=3 run.recompute=9",
    "offload": "run.offload=optimizer run.micro_batch=2",
    "2-ddp": "run.processes=2 run.strategy=ddp",
    "2-zero2": "run.processes=2 run.strategy=zero2 run.micro_batch=2",
    "2-fsdp-offload": "run.processes=2 run.strategy=fsdp run.offload=optimizer",
    "3-ddp-micro-1": "run.processes=3 run.strategy=ddp run.micro_batch=1",
    "3-zero2-offload": "run.processes=3 run.strategy=zero2 run.offload=optimizer",
    "3-fsdp-recomputed": "run.processes=3 run.strategy=fsdp run.micro_batch=1 run.recompute=1",
}


def scores(run, split):
    """A perplexity is compared as its logarithm, like the loss that it comes from."""
    return [
        {name: math.log(value) if name == "perplexity" else value for name, value in line.items()}
        for line in records(run, split)
    ]


class Contract:
    def __init__(self, task, folder):
        self.task, self.case, self.reference = task, CASES[task](folder), folder / "reference"
        self.train("smooth", f"run.dir={self.reference}")

    def train(self, kind, settings, stop_after=None, warm=True):
        stop = {"env": faults({"step": stop_after, "rank": 0, "do": "SIGTERM"}), "status": 143}
        keys = getattr(self.case, kind) | RUN | {"run.dir": "run"}
        return train(keys, *settings.split(), task=self.task, warm=warm, **(stop if stop_after else {}))

    def assert_like_the_reference(self):
        assert losses("run") == pytest.approx(losses(self.reference), abs=1e-5, rel=1e-6)
        for split in ("val", "test"):
            expected = scores(self.reference, split)
            for line, wanted in zip(scores("run", split), expected, strict=True):
                assert line["loss"] == pytest.approx(wanted["loss"], abs=1e-5, rel=1e-6)
                # Among thousands of pixels, rounding tips a tied one.
                assert line == pytest.approx(
                    wanted, abs=1e-3 if "miou" in line else max(1e-5, 1e-6 * line["loss"])
                )
            assert expected[0]["samples"] == 7
        # Adam turns the rounding of a gradient that should be zero into a whole step.
        loose = {"rtol": 0, "atol": 2e-3}
        torch.testing.assert_close(last_state("run"), last_state(self.reference), **loose)
        models = [load_file(next(Path(run).glob("model/*.safetensors"))) for run in ("run", self.reference)]
        torch.testing.assert_close(*models, **loose)


@pytest.fixture(scope="module", params=TASKS)
def contract(request, tmp_path_factory):
    return Contract(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize(
    "layout", ["run.processes=1", "run.processes=3 run.strategy=ddp", "run.processes=2 run.strategy=fsdp"]
)
def test_resume_is_bit_for_bit_with_any_workers(contract, layout):
    # A process of its own also hashes strings in its own way.
    contract.train("noisy", f"{layout} run.dir=whole", warm="strategy" in layout)
    contract.train("noisy", f"{layout} run.workers=2", stop_after=3)
    assert Run("run").summary["steps"] == 3
    assert "Resuming after step 3" in contract.train("noisy", f"{layout} run.workers=1").stderr
    assert_same_run("whole", "run")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_computes_the_same(contract, layout):
    contract.train("smooth", LAYOUTS[layout])
    summary = Run("run").summary
    used = summary["layout"] | summary["hardware"]
    asked = dict(word.removeprefix("run.").split("=") for word in LAYOUTS[layout].split())
    assert all(str(used[key]) == value for key, value in asked.items() if key != "recompute")
    contract.assert_like_the_reference()


def test_a_run_resumes_under_other_layouts(contract):
    journey = ["2-zero2", "3-fsdp-recomputed", "micro-1", "3-ddp-micro-1", "2-fsdp-offload"]
    for step, layout in enumerate(journey, 2):
        contract.train("smooth", LAYOUTS[layout], stop_after=step)
    assert "Resuming after step 6" in contract.train("smooth", "run.processes=1").stderr
    contract.assert_like_the_reference()
