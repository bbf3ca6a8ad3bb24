"""Runs stoker and Lightning + segmentation-models-pytorch side by side, each as a whole command.

All have the same model, final size, batch and epochs, validate after each epoch, and save the best model.
"""

import argparse
import json
import os
import tempfile
from itertools import product
from pathlib import Path
from statistics import mean

from runs import print_table
from side_by_side import HUGE_PAGES, KEPT_HEAP, Peer, Result, cells, run_stoker

LIGHTNING = Peer("lightning_smp.py")
START = {"workers": 0, "environment": KEPT_HEAP}
CHANGES = [{"workers": 1}, {"environment": KEPT_HEAP | HUGE_PAGES}, {"environment": HUGE_PAGES}]
RECIPES = {
    "plain": ["train.recipe=plain"],
    "fast": [],
    "resize-only": ["train.freeze_early=0"],
    "freeze-only": ["train.start_size=1"],
    "rates-only": [
        *("train.recipe=plain", "train.lr=3e-3", "train.lr_groups.segmentation_head=3e-2"),
        *("train.schedule=linear", "train.betas=[0.8,0.95]"),
    ],
}


def set_keys(name: str, data: Path) -> list[str]:
    keys = ["data.image_size=[288,384]", "train.batch_size=4", "run.processes=1"]
    for split in ("train", "val"):
        images, masks = data / "segment" / split, data / "segment" / f"{split}annot"
        if name == "weeds":
            images, masks = (data / "segment-colour" / split / part for part in ("images", "annotations"))
        keys += [f"data.{split}={images}", f"data.{split}_masks={masks}"]
    return keys + (["train.epochs=6", "data.ignore_index=11"] if name == "roads" else ["train.epochs=8"])


def run_recipe(keys: list[str], run: Path) -> Result:
    """Its mIoU is the last validation's, not the best one's."""
    result, _ = run_stoker("segment", keys, run)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return result._replace(figures={"miou": last["miou"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("STOKER_TEST_DATA"), help="holds segment/"
    )
    parser.add_argument("--set", choices=("roads", "weeds"), default="roads")
    parser.add_argument(
        "--entrants", nargs="+", choices=[*RECIPES, "peer"], default=["fast", "plain", "peer"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer-switches", type=json.loads, help="JSON, in place of the search for the best")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    args = parser.parse_args()
    if args.data is None:
        parser.error("give --data, or set STOKER_TEST_DATA")
    results: dict[str, list[Result]] = {name: [] for name in args.entrants}
    switches = args.peer_switches and START | args.peer_switches
    keys = set_keys(args.set, args.data.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.keep or scratch).resolve()
        if "peer" in results:
            _, spec = run_stoker("segment", [*keys, *RECIPES["plain"], "data.limit=4"])
            switches = switches or LIGHTNING.tune(spec, START, CHANGES)
        for seed, name in product(args.seeds, args.entrants):
            if name == "peer":
                spec["train"]["seed"] = seed
                results[name].append(LIGHTNING.run(spec, switches))
            else:
                own = [*keys, f"train.seed={seed}", *RECIPES[name]]
                results[name].append(run_recipe(own, folder / f"{name}-{seed}"))
    slowest = mean(one.seconds for one in results.get("peer") or results[args.entrants[0]])
    rows = [
        [
            name,
            f"{slowest / mean(one.seconds for one in own):.2f}",
            *cells(own, [one.figures for one in own], ("miou",)),
        ]
        for name, own in results.items()
    ]
    print(f"The peer's switches: {switches}\n")
    print_table([args.set, "speed ratio", "seconds (range)", "peak GB", "mIoU (by seed)"], rows)


if __name__ == "__main__":
    main()
