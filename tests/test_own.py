import re
import shlex
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run, cli, crash_at, faults, losses
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

import stoker
from stoker.runs.folder import Run
from stoker.tasks.detect3d import demo as detect3d_demo
from stoker.tasks.detect3d.kitti import read_camera
from stoker.tasks.segment.demo import draw_scene

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
PYTHON, COMMANDS = (re.findall(rf"(?s)```{kind}\n(.*?)```", PAGE) for kind in ("python", "sh"))


def test_the_manuals_task_gets_resume_processes_and_a_report():
    assert len(PYTHON[0].splitlines()) < 60
    Path("prices.py").write_text(PYTHON[0])
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 4))
    np.savetxt(
        "houses.csv",
        np.column_stack([features, features @ [1, 2, 0, -1]]),
        delimiter=",",
        header="a,b,c,d,price",
        comments="",
    )
    train, evaluate = (shlex.split(line)[1:] for line in COMMANDS[0].splitlines())
    cli(*train, "run.precision=fp32", env=faults({"step": 9, "rank": 0, "do": "SIGTERM"}), status=143)
    assert "add task=prices:Prices or --trust" in cli("train", "runs/prices", status=2).stderr
    assert "Resuming after step 9" in cli("train", "runs/prices", "task=prices:Prices").stderr
    cli(*train, "run.precision=fp32", "run.processes=1", "run.dir=one")
    assert losses("runs/prices") == pytest.approx(losses("one"), abs=1e-4)
    best = Run("runs/prices").summary["best"]
    assert best["error"] < 0.3
    assert f"{best['error']:.4f}" in cli(*evaluate).stdout
    Path("prices.py").write_text("raise SystemExit('it ran')")
    assert "Best error" in Path(cli("report", "runs/prices").stdout.strip()).read_text()
    assert "it ran" not in cli("eval", "runs/prices", status=2).stderr


def test_the_manuals_module_and_dataset_train_on_two_processes_from_a_script(photos):
    script = PYTHON[1].replace('"train.epochs": 5', '"train.epochs": 2, "run.processes": 2')
    Path("script.py").write_text(script + "\nassert run.summary['hardware']['processes'] == 2")
    (photos / "val/red/0.png").replace("leaf.jpg")
    printed = subprocess.run(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert printed.strip() in ("blue", "green", "red")


def test_no_file_of_a_run_imports_code(trained):
    shutil.copytree(trained.path, "run")
    Path("run/planted.py").write_text("raise SystemExit('it ran')")
    Path("run/origin.json").write_text(
        trained.origin_file.read_text().replace('"classify"', '"run.planted:Task"')
    )
    assert stoker.train("run").summary["status"] == "finished"
    Path("run/summary.json").unlink()
    Path("run/stoker.yaml").write_text("task: planted:Task")
    with pytest.raises(stoker.InputError, match="--trust"):
        stoker.check("run/stoker.yaml")


class Flat(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Linear(64, classes)

    def forward(self, images):
        return self.out(self.norm(self.conv(images)).relu().view(len(images), -1))


def flat():
    torch.manual_seed(0)
    return Flat()


def test_a_module_resumes_exactly_and_ends_with_the_best_weights(photos):
    keys = TINY | {
        f"data.{split}": datasets.ImageFolder(photos / split, transforms.ToTensor())
        for split in ("train", "val")
    }
    keys |= {"train.lr": 0.01, "run.checkpoint_every": 2}
    whole = stoker.train("classify", keys, "run.dir=whole", model=(net := flat()))
    with crash_at(4):
        stoker.train("classify", keys, model=flat())
    assert_same_run(whole, stoker.train("classify", keys, model=flat()))
    assert not net.out.weight.equal(flat().out.weight)
    assert (
        stoker.eval(whole, {"data.val": keys["data.val"]}, model=Flat())["accuracy"]
        == whole.summary["best"]["accuracy"]
        == 1
    )
    assert stoker.export(whole, out="m.onnx", model=Flat())["file_metric"] == 1
    assert stoker.check("classify", keys, model=net)["parameters"] == sum(
        weight.numel() for weight in net.parameters()
    )
    for other in (None, Flat(4)):
        with pytest.raises(stoker.InputError, match="is a Flat from Python"):
            stoker.eval(whole, model=other)
    with pytest.raises(stoker.InputError, match=r"shape \(2, 4\)\. These classes need \(2, 3\)"):
        stoker.train("classify", keys, model=Flat(4))


@pytest.mark.parametrize(
    ("transform", "told"),
    [
        (transforms.RandomCrop(20), "differently each time"),
        (
            transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]),
            "sample 0: .* normalises by itself",
        ),
    ],
)
def test_transforms_that_would_be_frozen_or_doubled_are_refused(keys, photos, transform, told):
    with pytest.raises(stoker.InputError, match=told):
        stoker.train("classify", keys, {"data.train": datasets.ImageFolder(photos / "train", transform)})


def test_numbered_labels_keep_their_positions(keys):
    samples = [(np.full((8, 8), 9 * number, np.uint8), torch.tensor(number % 2 * 10)) for number in range(20)]
    run = stoker.train("classify", keys, {"data.train": samples, "data.val": None})
    assert stoker.load(run).classes == list(map(str, range(11)))


def test_a_segmenter_and_its_masks():
    rng = np.random.default_rng(0)
    pairs = [
        (image, torch.tensor(np.array(mask)).long())
        for image, mask in (draw_scene((32, 32), rng) for _ in range(12))
    ]
    pairs[0][1][:4] = -100
    net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
    run = stoker.train(
        "segment",
        TINY,
        {"data.train": pairs, "data.val": pairs, "train.steps": 40, "train.lr": 0.05},
        model=net,
    )
    assert run.summary["best"]["miou"] > 0.8
    assert run.summary["findings"]["pixel_shares"]["val"]["(ignored)"] == pytest.approx(4 / 32 / 12)
    assert (stoker.load(run, model=net)(pairs[1][0])["ids"] == pairs[1][1].numpy()).mean() > 0.9


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 16, 4, 4)

    def forward(self, images):
        return [fine := self.fine(images).relu(), self.coarse(fine)]


def test_a_backbone_and_its_frames():
    files = detect3d_demo.write_scenes(Path("kitti"), {"train": 6})
    frames = [
        {
            "image": Image.open(f"kitti/training/image_2/{frame}.png"),
            "calib": read_camera(Path(f"kitti/training/calib/{frame}.txt")),
            "objects": Path(f"kitti/training/label_2/{frame}.txt").read_text(),
        }
        for frame in files["data.train"].read_text().split()
    ]
    keys, net = TINY | {"data.image_size": [32, 96], "data.val": files["data.train"]}, Pyramid()
    from_files = stoker.train("detect3d", keys, files, model=deepcopy(net))
    run = stoker.train("detect3d", keys, {"data.train": frames}, model=net)
    assert losses(run) == losses(from_files)
    assert stoker.eval(run, model=Pyramid())["loss"] == pytest.approx(run.summary["best"]["loss"])
