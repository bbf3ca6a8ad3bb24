"""Runs stoker and Lightning + segmentation-models-pytorch side by side, each as a whole command.

All have the same model, final size, batch and epochs, validate after each epoch, and save the best model.
"""

import argparse
import json
import os
import tempfile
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
}


def set_keys(name: str, data: Path) -> list[str]:
    keys = ["data.image_size=[288,384]", "train.batch_size=4", "run.processes=1"]
    for split in ("train", "val"):
        images, masks = data / "segment" / split, data / "segment" / f"{split}annot"
        if name == "weeds":
            images, masks = (data / "segment-colour" / split / part for part in ("images", "annotations"))
        keys += [f"data.{split}={images}", f"data.{split}_masks={masks}"]
    return keys + (["train.epochs=6", "data.ignore_index=11"] if name == "roads" else ["train.epochs=8"])


def run_recipe(keys: list[str], run: Path) -> tuple[Result, dict]:
    """Its mIoU is the last validation's, not the best one's."""
    result, spec = run_stoker("segment", keys, run)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return result._replace(figures={"miou": last["miou"]}), spec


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
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    args = parser.parse_args()
    if args.data is None or ("peer" in args.entrants and "plain" not in args.entrants):
        parser.error("give --data, or set STOKER_TEST_DATA; and the peer takes its settings from plain")
    results: dict[str, list[Result]] = {name: [] for name in args.entrants}
    switches, specs = None, {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in args.seeds:
            keys = [*set_keys(args.set, args.data.resolve()), f"train.seed={seed}"]
            # Plain computes what the peer does, so beside it one seed is enough.
            done = ("peer", "plain") if switches else ("peer",)
            for name in (name for name in args.entrants if name not in done):
                result, specs[name] = run_recipe(
                    [*keys, *RECIPES[name]], Path(args.keep or folder).resolve() / f"{name}-{seed}"
                )
                results[name].append(result)
            if "peer" in results:
                specs["plain"]["train"]["seed"] = seed
                switches = switches or LIGHTNING.tune(specs["plain"], START, CHANGES)
                results["peer"].append(LIGHTNING.run(specs["plain"], switches))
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
