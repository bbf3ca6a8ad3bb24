"""The peer: Lightning and timm, with the hyperparameters and augmentation of stoker's plain recipe."""

import argparse
import csv
import json
import math
import time
from pathlib import Path

import lightning
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from timm.optim import param_groups_weight_decay
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

UNTIMED_STEPS = 4


class ImageTable(Dataset):
    def __init__(self, table: Path, transform) -> None:
        with table.open(newline="") as file:
            self.rows = [(table.parent / row["path"], row["label"]) for row in csv.DictReader(file)]
        self.classes = sorted({label for _, label in self.rows})
        self.transform = transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.rows[index]
        return self.transform(default_loader(path)), self.classes.index(label)


class Classifier(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module, spec: dict, tuned: bool) -> None:
        super().__init__()
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.network, self.settings, self.tuned = network.to(memory_format=self.layout), spec["train"], tuned
        self.step_ends: list[float] = []

    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        logits = self.network(batch[0].contiguous(memory_format=self.layout))
        loss = cross_entropy(logits, batch[1], label_smoothing=self.settings["label_smoothing"])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_args: object) -> None:
        self.step_ends.append(time.perf_counter())

    def validation_step(self, batch: list[torch.Tensor], _index: int) -> None:
        logits = self.network(batch[0].contiguous(memory_format=self.layout))
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean(), batch_size=len(logits))

    def configure_optimizers(self) -> dict:
        groups = param_groups_weight_decay(
            self.network, self.settings["weight_decay"], getattr(self.network, "no_weight_decay", set)()
        )
        optimizer = torch.optim.AdamW(groups, self.settings["lr"], fused=self.tuned or None)
        total = self.trainer.estimated_stepping_batches
        warmup = max(1, round(self.settings["warmup"] * total))

        def factor(done: int) -> float:
            if done < warmup:
                return (done + 1) / warmup
            return (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, **_settings: object) -> None:
        # Lightning's own clipping refuses a fused optimizer.
        torch.nn.utils.clip_grad_norm_(self.parameters(), self.settings["clip"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=json.loads, help="a stoker spec with every key filled in, as JSON")
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--trial-steps", type=int, help="time this many steps, and do not validate")
    args = parser.parse_args()
    data, train = args.spec["data"], args.spec["train"]

    lightning.seed_everything(train["seed"], workers=True)
    name, pretrained = args.spec["model"]["name"], args.spec["model"]["pretrained"]
    network = timm.create_model(name, pretrained=pretrained, num_classes=len(data["classes"]))
    for weight in network.get_classifier().parameters():
        torch.nn.init.zeros_(weight)

    def loader(split: str) -> DataLoader:
        transform = timm.data.create_transform(
            data["image_size"],
            is_training=split == "train",
            scale=(train["crop_area"], 1),
            color_jitter=None,
            crop_pct=data["val_crop"],
            interpolation="bilinear",
            mean=data["mean"],
            std=data["std"],
        )
        path = Path(data[split])
        return DataLoader(
            (ImageFolder if path.is_dir() else ImageTable)(path, transform),
            train["batch_size"],
            shuffle=split == "train",
            num_workers=args.workers,
            persistent_workers=args.tuned and args.workers > 0,
            pin_memory=torch.cuda.is_available(),
        )

    options: dict = {"callbacks": [ModelCheckpoint(monitor="accuracy", mode="max")]}
    if args.trial_steps:
        options = {"max_steps": args.trial_steps, "limit_val_batches": 0, "enable_checkpointing": False}
    if args.tuned:
        options |= {
            "precision": "bf16-mixed",
            "benchmark": True,
            "num_sanity_val_steps": 0,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
    trainer = lightning.Trainer(max_epochs=train["epochs"], devices=1, **options)
    model = Classifier(network, args.spec, args.tuned)
    trainer.fit(model, loader("train"), loader("val"))
    timed = model.step_ends[UNTIMED_STEPS:]
    result = {
        "accuracy": float(trainer.callback_metrics.get("accuracy", math.nan)),
        "step_seconds": (timed[-1] - timed[0]) / (len(timed) - 1),
    }
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
