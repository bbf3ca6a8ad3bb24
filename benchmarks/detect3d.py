"""The figures of detect3d. `score` needs STOKER_TEST_DATA.

step     a smoke_dla34 step at 1280x384, beside the same model in a plain fp32 loop
scenes   the time that the default recipe takes to reach the AP at which SMOKE levels off, on rendered scenes
score    the whole `score` command on 3,769 frames
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from measure import measure
from runs import STOKER, print_table
from side_by_side import Peer, run_stoker

from stoker.tasks.detect3d.demo import write_scenes

PLAIN = Peer("plain_smoke.py")
ON_A_GPU = torch.cuda.is_available()
SMOKE = "model.name=smoke_dla34"
FROM_SCRATCH = ["model.pretrained=false", "run.processes=1"]
KITTI_SIZE, KITTI_VALIDATION_FRAMES, REFERENCE_RATE = (375, 1242), 3769, 21.9
SCENES = {"train": 3712, "val": 500}


def words(keys: dict) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


def step(folder: Path, _args: argparse.Namespace) -> None:
    """stoker's time includes its first steps and its data loading. The loop's includes neither."""
    batch, steps, plain_steps = (8, 400, 40) if ON_A_GPU else (2, 30, 6)
    keys = [*words(write_scenes(folder, {"train": 16}, KITTI_SIZE)), "data.val=none", SMOKE, *FROM_SCRATCH]
    own, spec = run_stoker("detect3d", [*keys, f"train.batch_size={batch}", f"train.steps={steps}"])
    rate, waited = (
        own.figures["samples_per_second"],
        own.figures["data_seconds"] / own.figures["step_seconds"],
    )
    rows = [["stoker", f"{rate:.2f}", "", f"{own.figures['peak_memory_bytes'] / 1e9:.1f}", f"{waited:.1%}"]]
    for name, tf32 in {"plain fp32": False}.items() | (
        {"plain, with TF32": True} if ON_A_GPU else {}
    ).items():
        plain = PLAIN.run(spec, {"steps": plain_steps, "tf32": tf32, "environment": {}})
        theirs, peak = batch / plain.figures["step_seconds"], plain.figures.get("gpu_bytes", plain.peak_bytes)
        rows.append([name, f"{theirs:.2f}", f"{rate / theirs:.2f}", f"{peak / 1e9:.1f}", ""])
    rows.append(["the reference run, for each V100", REFERENCE_RATE, "", "", ""])
    print_table([f"batch {batch}", "images a second", "stoker's ratio", "peak GB", "waiting for data"], rows)


def scenes(folder: Path, args: argparse.Namespace) -> None:
    """Each run of the default recipe is a whole command, with its own schedule."""
    keys = [
        *words(write_scenes(folder, SCENES)),
        "data.image_size=[64,192]",
        "train.batch_size=8",
        *FROM_SCRATCH,
        *args.keys,
    ]
    entrants = [[SMOKE, f"train.lr={args.smoke_lr}", f"train.epochs={args.smoke_epochs}"]]
    entrants += [[f"train.epochs={args.epochs}", f"train.seed={seed}"] for seed in args.seeds]
    rows = []
    for number, own in enumerate(entrants):
        result, _ = run_stoker("detect3d", [*keys, *own], run := folder / f"run-{number}")
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        curve = [f"{100 * line['car_3d_moderate']:.1f}" for line in lines if line["split"] == "val"]
        best = result.figures["best"]["car_3d_moderate"]
        rows.append([" ".join(own), f"{result.seconds:.0f}", f"{best:.1%}", " ".join(curve)])
    print_table(["", "seconds", "car_3d_moderate", "at each validation"], rows)


def score(folder: Path, _args: argparse.Namespace) -> None:
    source = Path(os.environ["STOKER_TEST_DATA"]).resolve() / "kitti-eval"
    for name in ("label_2", "results"):
        files = sorted((source / name).iterdir())
        (folder / name).mkdir()
        for number in range(KITTI_VALIDATION_FRAMES):
            shutil.copyfile(files[number % len(files)], folder / name / f"{number:06d}.txt")
    runs = [measure([*STOKER, "score", "detect3d", "label_2", "results"], folder, {}) for _ in range(3)]
    print_table(
        ["frames", "seconds"], [[KITTI_VALIDATION_FRAMES, ", ".join(f"{run.seconds:.2f}" for run in runs)]]
    )


def main() -> None:
    parts = {part.__name__: part for part in (step, scenes, score)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("keys", nargs="*", help="for every run of scenes")
    parser.add_argument("--smoke-lr", type=float, default=3e-4)
    parser.add_argument("--smoke-epochs", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[args.part](Path(folder), args)


if __name__ == "__main__":
    main()
