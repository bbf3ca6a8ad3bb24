"""Image classification with any timm model."""

import heapq
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.media.thumbnails import thumbnail
from stoker.nn.backbones import Backbone, freeze, layers_by_depth, load_folder
from stoker.nn.kernels import tune_classifier
from stoker.nn.pixels import normalize
from stoker.nn.widths import save_weights
from stoker.tasks.classify import defaults, demo
from stoker.tasks.classify.metrics import class_metrics
from stoker.tasks.classify.predictor import ClassPredictor
from stoker.tasks.classify.samples import LabelledImages, TrainingImages
from stoker.tasks.classify.spec import ClassifySpec
from stoker.tasks.classify.splits import SplitReader, class_counts
from stoker.tasks.protocol import Data, Metrics, Predictor
from stoker.tasks.vision import Interface, VisionTask, class_weights

MISTAKES_SHOWN = 12


class Classify(VisionTask):
    spec: ClassifySpec
    write_demo = staticmethod(demo.write_demo)

    _options: Mapping[str, Any] = {}  # what lets the model take each training size

    @cached_property
    def _backbone(self) -> Backbone:
        return self._find_backbone(str(self.earlier.model or self.spec.model.name))

    def _find_backbone(self, name: str) -> Backbone:
        return Backbone(name, self.spec.model.args, self.spec.data.image_size)

    @property
    def _classes(self) -> list[str]:
        assert self.spec.data.classes
        return self.spec.data.classes

    def read_splits(self) -> Data:
        spec, backbone = self.spec, self._backbone
        defaults.fill_from_model(spec, backbone)
        skeleton = backbone.skeleton()
        backbone.try_size(skeleton, self.size)
        defaults.fill_shortcuts(spec, backbone, skeleton)
        sizes = defaults.training_sizes(backbone, skeleton, spec.train.start_size or 1)
        options = backbone.options_for_sizes(sizes)
        if options is None:
            raise InputError(f"Model {backbone.name} takes one image size only. Set train.start_size=1.")
        self._options = options

        reader = self.reader()
        parts = reader.read_training()
        reader.read_scored("val")
        reader.read_scored("test")
        weights = class_weights(spec.train, self._classes, class_counts(parts, len(self._classes)))
        train = TrainingImages(parts, spec.train, sizes, weights)
        reader.review(train)
        reader.data.splits = {"train": train} | reader.data.splits
        defaults.fill_optimization(
            spec, skeleton, round(sum(size * weight for size, weight in train.sources()))
        )
        return reader.data

    def reader(self) -> SplitReader:
        return SplitReader(self.spec, self.earlier.digests)

    def build_model(self, initial_weights: bool) -> nn.Module:
        settings = self.spec.model
        pretrained = initial_weights and bool(settings.pretrained)
        options = {
            **self._options,
            "num_classes": len(self._classes),
            "drop_path_rate": settings.drop_path or None,
        }
        backbone = (
            self._find_backbone(settings.name) if initial_weights and self.earlier.model else self._backbone
        )
        if self.shapes:
            model = self.from_start_folder(partial(backbone.build, False, **options), pretrained)
        else:
            if pretrained and self.revision:
                options |= backbone.pinned_to(self.revision)
            model = backbone.build(pretrained, **options)
        if pretrained:
            self.revision = self.revision or backbone.revision()
        if pretrained and backbone.config.get("label_names") != self._classes:
            # A random head would send noise into the pretrained layers, and an old one means other classes.
            for name in self.head_names(model):
                if len(weight := model.get_parameter(name)) == len(self._classes):
                    nn.init.zeros_(weight)
        body = self.layers(model)[:-1]
        share = 1 if settings.freeze_backbone else self.spec.train.freeze_early or 0
        freeze(model, body[: int(share * len(body))])
        return model

    def layers(self, model: nn.Module) -> list[list[str]]:
        return layers_by_depth(model, self.head_names(model))

    def head(self, model: Any) -> list[nn.Module]:
        heads = model.get_classifier()
        return list(heads) if isinstance(heads, tuple | list) else [heads]

    def speed_up(self, model: nn.Module, device: Device) -> None:
        tune_classifier(model, device, self.size)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = normalize(batch["images"], self.spec.data)
        logits = model(inputs).float()
        smoothing = self.spec.train.label_smoothing
        own, partner = (
            cross_entropy(
                logits, batch[labels], batch["class_weights"], reduction="none", label_smoothing=smoothing
            )
            for labels in ("labels", "partners")
        )
        return {"class": torch.lerp(partner, own, batch["kept"]).sum()} | self.distilled(logits, inputs)

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        logits, labels = model(normalize(batch["images"], self.spec.data)).float(), batch["labels"]
        top = logits.topk(min(5, logits.shape[1])).indices
        return {
            "loss": cross_entropy(logits, labels, reduction="sum").item(),
            "top5": (top == labels[:, None]).sum().item(),
            "truth": labels.tolist(),
            "predicted": logits.argmax(1).tolist(),
            "confidence": logits.softmax(1).amax(1).tolist(),
            "indices": batch["indices"],
        }

    def pictures(self, totals: dict[str, Any], samples: LabelledImages) -> list[dict[str, Any]]:
        """The mistakes that the model is surest of."""
        rows = zip(*(totals[name] for name in ("confidence", "indices", "truth", "predicted")), strict=True)
        return [
            thumbnail(
                image,
                f"{self._classes[true]}, taken for {self._classes[guess]} at {sure:.0%}\n"
                + samples.short_name(index),
            )
            for sure, index, true, guess in heapq.nlargest(
                MISTAKES_SHOWN, (row for row in rows if row[2] != row[3])
            )
            if (image := samples.picture(index))
        ]

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        metrics = class_metrics(totals["truth"], totals["predicted"], self._classes)
        count = metrics["samples"]
        first = {
            "accuracy": metrics["accuracy"],
            "top5_accuracy": totals["top5"] / count,
            "loss": totals["loss"] / count,
        }
        return first | metrics

    def save_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        data = self.spec.data
        model = self._backbone.skeleton(num_classes=len(self._classes))
        save_weights(weights, folder, is_pruned=bool(self.shapes))
        preprocessing = {
            "input_size": (3, *self.size),
            "interpolation": "bilinear",
            "crop_pct": data.val_crop,
            "crop_mode": "center",
            "mean": data.mean,
            "std": data.std,
        }
        labels = {"label_names": self._classes}
        save_config_for_hf(model, str(folder / "config.json"), labels, data_config=preprocessing)

    def load_model(self, folder: Path) -> nn.Module:
        return load_folder(folder, **self._options)

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        return ClassPredictor(model, self.spec.data, device, batch_size)

    def interface(self) -> Interface:
        crop, (height, width) = self.spec.data.val_crop, self.size
        cover = [int(height / crop), int(width / crop)]
        framing = f"resized to cover {cover[1]}x{cover[0]} and cropped to the central {width}x{height}"
        return Interface(self._classes, {"resize_to_cover": cover, "center_crop": [height, width]}, framing)
