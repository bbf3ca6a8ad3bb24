"""Runs stoker and Lightning + timm side by side, each as a whole command, and prints a Markdown table.

Every stoker run starts with an empty image cache. Pretrained weights are downloaded beforehand.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import yaml
from measure import measure

PEER = [sys.executable, str(Path(__file__).with_name("lightning_timm.py"))]
STOKER = [sys.executable, "-m", "stoker"]
SETS = {
    "beans": ("classify/train", "classify/val"),
    "cells": ("classify-cells/train.csv", "classify-cells/val.csv"),
}
RECIPES = {
    "plain": ["train.recipe=plain"],
    "fast": [],
    "resize-only": ["train.freeze_early=0"],
    "freeze-only": ["train.start_size=1"],
}
ENTRANTS = ["peer-documented", "peer-tuned", *RECIPES]
TRIAL_STEPS = 12
TRIAL_ROUNDS = 2


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    accuracy: float


class PeerSettings(NamedTuple):
    workers: int
    environment: dict[str, str]


def run_stoker(keys: list[str]) -> tuple[Result, dict]:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        command = [*STOKER, "train", "classify", *keys, f"run.dir={run}"]
        seconds, peak, _ = measure(command, Path(folder), {"STOKER_CACHE": f"{folder}/cache"})
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        final = [line for line in lines if line["split"] == "val"][-1]
        return Result(seconds, peak, final["accuracy"]), yaml.safe_load((run / "spec.yaml").read_text())


def run_peer(spec: dict, settings: PeerSettings, *flags: str) -> tuple[Result, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*PEER, json.dumps(spec), f"--workers={settings.workers}", *flags]
        seconds, peak, output = measure(command, Path(folder), settings.environment)
    printed = json.loads(output.splitlines()[-1])
    return Result(seconds, peak, printed["accuracy"]), printed["step_seconds"]


def tune_peer(spec: dict) -> PeerSettings:
    """The fastest worker count, with or without torch's huge pages and timm's fused attention."""
    unfused = {"TIMM_FUSED_ATTN": "0"} if "vit" in spec["model"]["name"] else {}
    counts = [workers for workers in (0, 1, 2, 4, 8) if workers <= (os.cpu_count() or 1)]
    switches = [unfused, unfused | {"THP_MEM_ALLOC_ENABLE": "1"}]
    candidates = [PeerSettings(workers, environment) for workers in counts for environment in switches]
    if unfused:
        candidates.append(PeerSettings(0, {}))
    totals = [0.0] * len(candidates)
    for _ in range(TRIAL_ROUNDS):
        for number, candidate in enumerate(candidates):
            _, seconds = run_peer(spec, candidate, "--tuned", f"--trial-steps={TRIAL_STEPS}")
            print(f"peer trial, {candidate}: {seconds:.3f} s a step", file=sys.stderr)
            totals[number] += seconds
    return candidates[totals.index(min(totals))]


def compare(keys: list[str], entrants: list[str], seeds: list[int]) -> None:
    # A short run fetches the weights, warms the file cache, and gives the peer the plain recipe's defaults.
    _, spec = run_stoker([*keys, "train.recipe=plain", "data.limit=8"])
    tuned = tune_peer(spec) if "peer-tuned" in entrants else None
    documented = PeerSettings(max(1, (os.cpu_count() or 1) - 1), {})  # the count that Lightning suggests
    results: dict[str, list[Result]] = defaultdict(list)
    for seed in seeds:  # outermost, so that a drift in the machine's speed reaches all alike
        spec["train"]["seed"] = seed
        for entrant in entrants:
            if entrant in RECIPES:
                result, _ = run_stoker([*keys, f"train.seed={seed}", *RECIPES[entrant]])
            elif tuned and entrant == "peer-tuned":
                result, _ = run_peer(spec, tuned, "--tuned")
            elif seed == seeds[0]:
                result, _ = run_peer(spec, documented)
            else:
                continue
            results[entrant].append(result)
            print(f"{entrant}, seed {seed}: {result}", file=sys.stderr)
    if tuned:
        print(f"The tuned peer: {tuned.workers} workers, {tuned.environment or 'no other switch'}.\n")
    print_table(results)


def print_table(results: dict[str, list[Result]]) -> None:
    base_name = next(name for name in ("peer-tuned", *results) if name in results)
    print(f"Ratios are to {base_name}.\n")
    base = Result(*map(mean, zip(*results[base_name], strict=True)))
    print(
        "| | seconds (range) | speed ratio | peak GB | memory ratio | accuracy (by seed) | accuracy ratio |"
    )
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name, runs in results.items():
        seconds, peak, accuracy = map(mean, zip(*runs, strict=True))
        times = [run.seconds for run in runs]
        by_seed = ", ".join(f"{run.accuracy * 100:.1f}" for run in runs)
        cells = [
            name,
            f"{seconds:.1f} ({min(times):.0f}-{max(times):.0f})",
            f"{base.seconds / seconds:.2f}",
            f"{peak / 1e9:.2f}",
            f"{peak / base.peak_bytes:.2f}",
            f"{accuracy:.1%} ({by_seed})",
            f"{accuracy / base.accuracy:.3f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("STOKER_TEST_DATA"), help="holds the sets"
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["beans"])
    parser.add_argument("--models", nargs="+", default=["resnet18", "vit_tiny_patch16_224"])
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS[:4])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network")
    args = parser.parse_args()
    if args.data is None:
        parser.error("give --data, or set STOKER_TEST_DATA")
    for name in args.sets:
        train, val = (args.data.resolve() / part for part in SETS[name])
        for model in args.models:
            print(f"\n### {model} on {name}\n")
            keys = [
                f"data.train={train}",
                f"data.val={val}",
                f"model.name={model}",
                f"train.epochs={args.epochs}",
                f"model.pretrained={not args.random_weights}",
                "run.processes=1",
            ]
            compare([*keys, "data.image_size=224", "train.batch_size=32"], args.entrants, args.seeds)


if __name__ == "__main__":
    main()
