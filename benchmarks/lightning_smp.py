"""The peer: Lightning and segmentation-models-pytorch, with the settings of a plain run."""

import json
import math
import random
import sys
from pathlib import Path

import lightning
import numpy as np
import segmentation_models_pytorch as smp
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_base import TUNED_TRAINER, UNTIMED_STEPS, Module, trial_trainer
from PIL import Image, ImageColor
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as ops

IGNORED = 255


class Pairs(Dataset):
    """Decoded once, and kept in memory."""

    def __init__(self, spec: dict, split: str) -> None:
        self.data, self.train, self.augments = spec["data"], spec["train"], split == "train"
        images, masks = (sorted(Path(self.data[key]).glob("*.png")) for key in (split, f"{split}_masks"))
        self.images = [ops.pil_to_tensor(Image.open(path).convert("RGB")) for path in images]
        self.masks = [self.ids(np.asarray(Image.open(path))) for path in masks]

    def ids(self, mask: np.ndarray) -> torch.Tensor:
        ids = np.full(mask.shape[:2], IGNORED, np.uint8)
        for number, value in enumerate(self.data["classes"].values()):
            same = mask == (ImageColor.getrgb(value) if isinstance(value, str) else value)
            ids[same.all(2) if same.ndim == 3 else same] = number
        return torch.from_numpy(ids)[None]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask, size = self.images[index], self.masks[index], self.data["image_size"]
        if self.augments:
            zoom = math.exp(random.uniform(*map(math.log, self.train["zoom"])))
            height, width = (round(side / zoom) for side in mask.shape[1:])
            box = (
                random.randint(0, mask.shape[1] - height),
                random.randint(0, mask.shape[2] - width),
                height,
                width,
            )
            image = ops.resized_crop(image, *box, size)
            mask = ops.resized_crop(mask, *box, size, ops.InterpolationMode.NEAREST_EXACT)
            image = ops.adjust_brightness(image, 1 + random.uniform(-1, 1) * self.train["brightness"])
            if random.random() < 0.5:
                image, mask = image.flip(2), mask.flip(2)
        return ops.normalize(ops.resize(image, size) / 255, self.data["mean"], self.data["std"]), mask[
            0
        ].long()


class Segmenter(Module):
    def training_step(self, batch: list[torch.Tensor], _index: int) -> torch.Tensor:
        logits, labels = self(batch[0]).to(torch.float32, memory_format=torch.contiguous_format), batch[1]
        loss = cross_entropy(logits, labels, ignore_index=IGNORED)
        if self.settings["loss"] == "ce_dice":
            loss = loss + dice(logits.flatten(2), labels.flatten(1))
        self.log("loss", loss)
        return loss

    def on_validation_epoch_start(self) -> None:
        self.matrix = 0

    def validation_step(self, batch: list[torch.Tensor], _index: int) -> None:
        logits = interpolate(self(batch[0]).float(), batch[1].shape[1:], mode="bilinear")
        classes, known = logits.shape[1], batch[1] != IGNORED
        pairs = (batch[1] * classes + logits.max(1).indices)[known]
        self.matrix += pairs.bincount(minlength=classes**2).view(classes, classes)

    def on_validation_epoch_end(self) -> None:
        hits = self.matrix.diagonal()
        self.log("miou", (hits / (self.matrix.sum(0) + self.matrix.sum(1) - hits)).nanmean())


def dice(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Per image, without the one-hot labels that make the library's own slower."""
    known = labels != IGNORED
    odds, ids, zeros = logits.softmax(1) * known[:, None], labels * known, logits.new_zeros(logits.shape[:2])
    hits, truth = (
        zeros.scatter_add(1, ids, odds.gather(1, ids[:, None])[:, 0]),
        zeros.scatter_add(1, ids, 1.0 * known),
    )
    missed = (1 - 2 * hits / (odds.sum(2) + truth).clamp(min=1e-6)) * (truth > 0)
    return (missed.sum(1) / (truth > 0).sum(1).clamp(min=1)).mean()


def main() -> None:
    spec, switches = map(json.loads, sys.argv[1:])
    model, train, classes = spec["model"], spec["train"], len(spec["data"]["classes"])
    lightning.seed_everything(train["seed"], workers=True)
    if model["decoder"]:
        network = smp.create_model(
            model["decoder"], f"tu-{model['name']}", model["pretrained"] or None, classes=classes
        )
    else:
        from stoker.tasks.segment.tao_unet import TaoUnet

        network = TaoUnet(classes)
    module = Segmenter(network, spec, tuned=True)
    if switches.get("compile"):
        module.network.compile()

    def loader(split: str) -> DataLoader:
        workers = switches["workers"]
        options = {"persistent_workers": workers > 0, "pin_memory": torch.cuda.is_available()}
        return DataLoader(
            Pairs(spec, split), train["batch_size"], split == "train", num_workers=workers, **options
        )

    options: dict = {"callbacks": [ModelCheckpoint(monitor="miou", mode="max")]}
    if is_trial := "trial_steps" in switches:
        options = trial_trainer(UNTIMED_STEPS + 2 * switches["trial_steps"])
    trainer = lightning.Trainer(max_epochs=train["epochs"], devices=1, **options, **TUNED_TRAINER)
    trainer.fit(module, loader("train"), None if is_trial else loader("val"))
    figures = {
        "miou": float(trainer.callback_metrics.get("miou", math.nan)),
        "step_seconds": module.step_seconds(),
    }
    if torch.cuda.is_available():
        figures["gpu_bytes"] = torch.cuda.max_memory_allocated()
    print("\n" + json.dumps(figures))


if __name__ == "__main__":
    main()
