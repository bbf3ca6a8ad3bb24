"""TAO's VGG-16 U-Net at 1280x704 and batch 4, beside the tuned Lightning peer on the same network.

The images are generated, so no network is needed. Without a GPU, --size 64 96 --steps 8 tries the script out.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from runs import print_table
from segment import LIGHTNING
from side_by_side import run_stoker

from stoker.tasks.segment.demo import write_scenes

IMAGES, BATCH, CLASSES, REFERENCE_RATE = 78, 4, 6, 5.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs=2, type=int, default=[704, 1280])
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        images, masks = write_scenes(Path(folder), IMAGES, 0, tuple(args.size))
        keys = [
            f"data.train={images}",
            f"data.train_masks={masks}",
            "data.val=none",
            "model.name=tao_unet_vgg16",
        ]
        keys += [
            f"data.classes={ {f'class {n}': n for n in range(CLASSES)} }",
            f"data.image_size={args.size}",
        ]
        keys += ["train.loss=ce", "train.zoom=[1,1]", f"train.batch_size={BATCH}", "run.processes=1"]
        own, spec = run_stoker("segment", [*keys, f"train.steps={args.steps}"])
        spec["train"]["epochs"] = args.steps
        changes = [{"workers": 8}, {"compile": True}] if torch.cuda.is_available() else []
        switches = LIGHTNING.tune(spec, {"workers": 0, "environment": {}}, changes)
        peer = LIGHTNING.run(spec, switches | {"trial_steps": args.steps // 2})
    peer_rate = BATCH / peer.figures["step_seconds"]
    entrants = {
        f"Lightning, {switches}": (peer_rate, peer.figures.get("gpu_bytes", peer.peak_bytes)),
        "stoker": (own.figures["samples_per_second"], own.figures["peak_memory_bytes"]),
    }
    rows = [
        [name, f"{rate:.1f}", f"{rate / peer_rate:.2f}", f"{peak / 1e9:.1f}"]
        for name, (rate, peak) in entrants.items()
    ]
    print_table(
        ["", "images a second", "ratio", "peak GB"], [*rows, ["TAO's own run", REFERENCE_RATE, "", ""]]
    )


if __name__ == "__main__":
    main()
