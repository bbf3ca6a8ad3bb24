"""What the survival benchmarks share: generated data, the command, and a run's result as one digest."""

import json
import sys
from pathlib import Path

import xxhash

from stoker.tasks.classify.demo import write_demo

STOKER = [sys.executable, "-m", "stoker"]


def shapes(folder: Path) -> list[str]:
    """The keys for training from scratch on the demo's 600 drawings."""
    write_demo(folder / "data")
    return [
        "classify",
        f"data.train={folder}/data/train",
        f"data.val={folder}/data/val",
        "model.pretrained=false",
    ]


def summary(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())


def checkpoints(run: Path) -> list[Path]:
    return sorted(run.glob("checkpoints/step-*"))


def result(run: Path) -> str:
    """Every loss and metric, the best model, and the last weights and optimizer state."""
    from safetensors.torch import load_file

    digest = xxhash.xxh3_128((run / "metrics.jsonl").read_bytes())
    for file in [run / "model/model.safetensors", *sorted(checkpoints(run)[-1].glob("*.safetensors"))]:
        for name, tensor in sorted(load_file(file).items()):
            digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
