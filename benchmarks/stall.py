"""How long training waits for a checkpoint of 152M parameters, in stoker and in transformers' Trainer."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch
from measure import measure
from runs import STOKER, print_table, shapes, summary

PEER = [sys.executable, str(Path(__file__).with_name("trainer_save.py"))]
SAVES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    # Saves some seconds apart, so that each has ended before the next.
    every, batch, size = (120, 64, 224) if torch.cuda.is_available() else (10, 2, 224)
    steps, stalls, slowdowns, peer = SAVES * every + every // 2, [], [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = [*shapes(folder), "model.name=vit_relpos_152m", f"data.image_size={size}", "run.dir=run"]
        keys += [f"train.batch_size={batch}", f"train.steps={steps}", f"train.eval_every={steps}"]
        keys += ["data.limit=64", "run.processes=1"]

        def train(checkpoint_every: int) -> dict:
            command = [*STOKER, "train", *keys, f"run.checkpoint_every={checkpoint_every}"]
            os.sync()
            measure(command, folder, {"STOKER_CACHE": f"{folder}/cache"})
            result = summary(folder / "run")
            shutil.rmtree(folder / "run")
            return result | {"step_seconds": steps * batch / result["samples_per_second"]}

        for _ in range(rounds):
            saving, unsaved = train(every), train(steps)
            stalls.append(saving["checkpoint_seconds"] / SAVES)
            slowdowns.append((saving["step_seconds"] - unsaved["step_seconds"]) / SAVES)
            options = [f"--steps={steps}", f"--every={every}", f"--batch={batch}", f"--size={size}"]
            peer.append(mean(json.loads(measure([*PEER, *options], folder, {}).output.splitlines()[-1])))
            shutil.rmtree(folder / "trainer")
    rows = {
        "Trainer's save": peer,
        "stoker: training waits": stalls,
        "stoker: steps beside the write lose": slowdowns,
    }
    print_table(
        ["for each checkpoint", "seconds (range)", "share of Trainer's"],
        [
            [name, f"{mean(row):.2f} ({min(row):.2f} to {max(row):.2f})", f"{mean(row) / mean(peer):.2f}"]
            for name, row in rows.items()
        ],
    )


if __name__ == "__main__":
    main()
