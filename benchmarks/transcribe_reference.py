"""Whisper large-v2 at batch 64 on 4 s clips, beside Seq2SeqTrainer, and again within 19.5 GB.

The weights are random, so no network is needed. Without a GPU,
--layers 1 --width 64 --batch 8 tries the script out.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from runs import print_table
from side_by_side import TRIAL_STEPS, run_stoker
from transcribe import TRAINER, clips
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

from stoker.tasks.transcribe.demo import NOTES, write_config, write_tune

SMALL_CARD_GB, NOTES_IN_A_CLIP = 19.5, 20


def write_model(folder: Path, layers: int, width: int) -> None:
    sizes = {"d_model": width, "vocab_size": 51_865, "max_target_positions": 448}
    for side in ("encoder", "decoder"):
        sizes |= {
            f"{side}_layers": layers,
            f"{side}_attention_heads": width // 64,
            f"{side}_ffn_dim": 4 * width,
        }
    model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(write_config(folder, 30, **sizes)))
    model.generation_config = GenerationConfig.from_pretrained(folder)
    model.to(torch.float16).save_pretrained(folder)
    WhisperFeatureExtractor().save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--batch", type=int, default=64)
    args = parser.parse_args()
    rng, lines = np.random.default_rng(0), ["file_name,text"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", args.layers, args.width)
        for number in range(2 * TRIAL_STEPS * args.batch):
            write_tune(
                folder / f"{number}.wav", notes := rng.choice(list(NOTES), NOTES_IN_A_CLIP).tolist(), rng
            )
            lines.append(f"{number}.wav,{' '.join(notes)}")
        (folder / "metadata.csv").write_text("\n".join(lines))
        (folder / "train.json").write_text(json.dumps(clips(folder)))
        keys = [f"model.name={folder / 'model'}", f"data.train={folder}", "data.val=none", "data.language=en"]
        keys += [f"train.batch_size={args.batch}", "train.epochs=1", "run.processes=1"]
        own, spec = run_stoker("transcribe", keys)
        small, _ = run_stoker("transcribe", [*keys, f"run.memory_gb={SMALL_CARD_GB}"])
        spec["data"]["train"] = str(folder / "train.json")
        start = {"attention": "sdpa", "rows": args.batch // 8, "recompute": True, "environment": {}}
        switches = TRAINER.tune(
            spec, start, [{"recompute": False}, {"rows": args.batch // 4}, {"compile": True}]
        )
        peer = TRAINER.run(spec, switches | {"trial_steps": 2 * TRIAL_STEPS})

    peer_rate, memory = (
        args.batch / peer.figures["step_seconds"],
        peer.figures.get("gpu_bytes", peer.peak_bytes),
    )
    rows = [["Trainer", switches, f"{peer_rate:.1f}", "1.00", f"{memory / 1e9:.1f}"]]
    for label, result in (("stoker", own), (f"stoker in {SMALL_CARD_GB} GB", small)):
        rate, peak = result.figures["samples_per_second"], result.figures["peak_memory_bytes"]
        rows.append(
            [label, result.figures["layout"], f"{rate:.1f}", f"{rate / peer_rate:.2f}", f"{peak / 1e9:.1f}"]
        )
    print_table(["", "settings", "clips a second", "ratio", "peak GB"], rows)


if __name__ == "__main__":
    main()
