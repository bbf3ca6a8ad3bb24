"""The peer for a checkpoint's stall: transformers' Trainer, on the same 152M-parameter ViT with AdamW."""

import argparse
import json
import time

import torch
from transformers import Trainer, TrainingArguments

from stoker.nn.backbones import Backbone


class Classifier(torch.nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.network = Backbone("vit_relpos_152m", {}, (size, size)).build(False, num_classes=3)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(self.network(images), labels)}


class TimedTrainer(Trainer):
    stalls: list[float]

    def _save_checkpoint(self, *args: object, **options: object) -> None:
        began = time.perf_counter()
        super()._save_checkpoint(*args, **options)
        self.stalls.append(time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("steps", "every", "batch", "size"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    settings = TrainingArguments(
        "trainer",
        max_steps=args.steps,
        save_steps=args.every,
        save_total_limit=2,
        per_device_train_batch_size=args.batch,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
    )
    samples = [
        {"images": torch.randn(3, args.size, args.size), "labels": n % 3} for n in range(args.batch * 4)
    ]
    trainer = TimedTrainer(Classifier(args.size), settings, train_dataset=samples)
    trainer.stalls = []
    trainer.train()
    print("\n" + json.dumps(trainer.stalls[: (args.steps - 1) // args.every]))


if __name__ == "__main__":
    main()
