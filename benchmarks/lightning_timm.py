"""The peer: Lightning and timm, with the hyperparameters and augmentation of stoker's plain recipe."""

import argparse
import csv
import json
import math
from pathlib import Path

import lightning
import timm
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_base import TUNED_TRAINER, Module, trial_trainer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader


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


class Classifier(Module):
    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        loss = cross_entropy(self(batch[0]), batch[1], label_smoothing=self.settings["label_smoothing"])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], _index: int) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))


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
        options = trial_trainer(args.trial_steps)
    if args.tuned:
        options |= TUNED_TRAINER
    trainer = lightning.Trainer(max_epochs=train["epochs"], devices=1, **options)
    model = Classifier(network, args.spec, args.tuned)
    trainer.fit(model, loader("train"), loader("val"))
    result = {
        "accuracy": float(trainer.callback_metrics.get("accuracy", math.nan)),
        "step_seconds": model.step_seconds(),
    }
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
