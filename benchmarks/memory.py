"""Compares the memory that `stoker check` estimates with the peak of a run's largest process."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import torch
from measure import measure
from runs import STOKER, print_table, shapes, summary

LARGE = "model.name=vit_relpos_152m train.batch_size=4"
ON_THE_CPU = [
    *(f"{LARGE} run.strategy=fsdp run.processes={count}" for count in (1, 2, 3, 4)),
    f"{LARGE} run.strategy=zero2 run.processes=2",
    f"{LARGE} run.strategy=ddp run.processes=2",
    f"{LARGE} run.checkpoint_every=1",
    "model.name=resnet18 train.batch_size=32",
    "model.name=resnet50 train.batch_size=32",
    "model.name=resnet50 train.batch_size=32 run.recompute=16",
    "model.name=vit_small_patch16_224 train.batch_size=32 run.precision=fp32",
    "model.name=convnext_tiny train.batch_size=32 run.micro_batch=16",
    # The estimate's constants were chosen without these.
    "model.name=efficientnet_b0 train.batch_size=32",
    "model.name=swin_tiny_patch4_window7_224 train.batch_size=16 train.optimizer=sgd",
    "model.name=vit_base_patch16_224 train.batch_size=6 run.processes=3 run.strategy=fsdp train.average=0.9",
    "model.name=resnet34 train.batch_size=32 run.processes=2",
]
ON_A_GPU = [
    "model.name=vit_relpos_152m train.batch_size=64",
    "model.name=vit_relpos_152m train.batch_size=64 run.recompute=12",
    "model.name=vit_relpos_152m train.batch_size=64 run.micro_batch=8 run.offload=optimizer",
    "model.name=resnet50 train.batch_size=128",
    "model.name=convnext_tiny train.batch_size=128 run.micro_batch=64",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="each a string of keys")
    cases = parser.parse_args().cases or (ON_A_GPU if torch.cuda.is_available() else ON_THE_CPU)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data, cache = shapes(folder), {"STOKER_CACHE": f"{folder}/cache"}
        for case in cases:
            keys = [
                *data,
                "data.limit=128",
                "data.val=none",
                "train.steps=4",
                "run.processes=1",
                *case.split(),
            ]
            plan = json.loads(measure([*STOKER, "check", *keys, "--json"], folder, cache).output)["plan"]
            measure([*STOKER, "train", *keys, "run.dir=run"], folder, cache)
            estimate, peak = plan["memory_bytes"], summary(folder / "run")["peak_memory_bytes"]
            shutil.rmtree(folder / "run")
            rows.append(
                [f"`{case}`", f"{peak / 1e9:.2f}", f"{estimate / 1e9:.2f}", f"{estimate / peak - 1:+.0%}"]
            )
    print_table(["keys", "peak GB", "estimated GB", "error"], rows)


if __name__ == "__main__":
    main()
