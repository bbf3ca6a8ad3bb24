"""Image classification with any timm model."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from timm.models._hub import save_config_for_hf
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.media.spill import spill
from stoker.nn.backbones import Backbone, freeze, head_names, layers_by_depth, load_folder
from stoker.nn.kernels import tune_classifier
from stoker.tasks.classify import defaults, demo, scoring
from stoker.tasks.classify.metrics import class_metrics
from stoker.tasks.classify.predictor import ClassPredictor, normalize
from stoker.tasks.classify.samples import TrainingImages
from stoker.tasks.classify.spec import ClassifySpec
from stoker.tasks.classify.splits import SplitReader, class_weights
from stoker.tasks.protocol import Data, Graph, Metrics, Predictor, Task


class Classify(Task):
    spec: ClassifySpec
    maximize: ClassVar[dict[str, bool]] = {"loss": False} | dict.fromkeys(
        ("accuracy", "top5_accuracy", "precision", "recall", "f1"), True
    )
    score = staticmethod(scoring.score)
    write_demo = staticmethod(demo.write_demo)

    @cached_property
    def _backbone(self) -> Backbone:
        return self._find_backbone(str(self.earlier.model or self.spec.model.name))

    def _find_backbone(self, name: str) -> Backbone:
        return Backbone(name, self.spec.model.args, self.spec.data.image_size)

    @property
    def _classes(self) -> list[str]:
        assert self.spec.data.classes
        return self.spec.data.classes

    @property
    def _size(self) -> tuple[int, int]:
        assert self.spec.data.image_size
        return self.spec.data.image_size

    def prepare(self) -> Data:
        spec, backbone = self.spec, self._backbone
        defaults.fill_from_model(spec, backbone)
        skeleton = backbone.skeleton()
        backbone.try_size(skeleton, self._size)
        defaults.fill_shortcuts(spec, backbone, skeleton)
        sizes = defaults.training_sizes(backbone, skeleton, spec.train.start_size or 1)
        options = backbone.options_for_sizes(sizes)
        if options is None:
            raise InputError(f"Model {backbone.name} takes one image size only. Set train.start_size=1.")
        self._options = options

        reader = SplitReader(spec, self.earlier.digests)
        parts = reader.read_training()
        reader.read_scored("val")
        reader.read_scored("test")
        train = TrainingImages(parts, spec.train, sizes, class_weights(spec, parts))
        reader.review(train)
        reader.data.splits = {"train": train} | reader.data.splits
        defaults.fill_optimization(
            spec, skeleton, round(sum(size * weight for size, weight in train.sources()))
        )
        return reader.data

    def read_validation(self) -> Data:
        reader = SplitReader(self.spec, self.earlier.digests)
        if self.spec.data.val is None:
            reader.read_training()
        reader.read_scored("val")
        return reader.data

    def build_model(self, initial_weights: bool) -> nn.Module:
        settings = self.spec.model
        pretrained = initial_weights and bool(settings.pretrained)
        options = self._options | {
            "num_classes": len(self._classes),
            "drop_path_rate": settings.drop_path or None,
        }
        backbone = (
            self._find_backbone(settings.name) if initial_weights and self.earlier.model else self._backbone
        )
        if pretrained and self.revision:
            options |= backbone.pinned_to(self.revision)
        model = backbone.build(pretrained, **options)
        if pretrained:
            self.revision = self.revision or backbone.revision()
        if pretrained and backbone.config.get("label_names") != self._classes:
            # A random head would send noise into the pretrained layers, and an old one means other classes.
            for name in head_names(model):
                if len(weight := model.get_parameter(name)) == len(self._classes):
                    nn.init.zeros_(weight)
        body = self.layers(model)[:-1]
        share = 1 if settings.freeze_backbone else self.spec.train.freeze_early or 0
        freeze(model, body[: int(share * len(body))])
        return model

    def layers(self, model: nn.Module) -> list[list[str]]:
        return layers_by_depth(model)

    def tune(self, model: nn.Module, device: Device) -> None:
        tune_classifier(model, device, self._size)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = model(normalize(batch["images"], self.spec.data)).float()
        smoothing = self.spec.train.label_smoothing
        own, partner = (
            cross_entropy(
                logits, batch[labels], batch["class_weights"], reduction="none", label_smoothing=smoothing
            )
            for labels in ("labels", "partners")
        )
        return {"class": torch.lerp(partner, own, batch["kept"]).sum()}

    def measure(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        logits, labels = model(normalize(batch["images"], self.spec.data)).float(), batch["labels"]
        top = logits.topk(min(5, logits.shape[1])).indices
        return {
            "loss": cross_entropy(logits, labels, reduction="sum").item(),
            "top5": (top == labels[:, None]).sum().item(),
            "truth": labels.tolist(),
            "predicted": logits.argmax(1).tolist(),
        }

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
        widened = {
            name: spill(tensor.float()) if tensor.dtype == torch.bfloat16 else tensor
            for name, tensor in weights.items()
        }
        save_file(widened, folder / "model.safetensors")
        preprocessing = {
            "input_size": (3, *self._size),
            "interpolation": "bilinear",
            "crop_pct": data.val_crop,
            "crop_mode": "center",
            "mean": data.mean,
            "std": data.std,
        }
        labels = {"label_names": self._classes}
        save_config_for_hf(model, str(folder / "config.json"), labels, data_config=preprocessing)

    def load_model(self, folder: Path) -> nn.Module:
        return load_folder(folder)

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        return ClassPredictor(model, self.spec.data, device, batch_size)

    def graph(self, model: nn.Module, batch: dict[str, Tensor] | None) -> Graph:
        data, (height, width) = self.spec.data, self._size
        noise = torch.randint(256, (4, 3, height, width), dtype=torch.uint8, generator=torch.Generator())
        preprocessing = {
            "exif_transpose": True,
            "colour": "RGB",
            "resize_to_cover": [int(height / data.val_crop), int(width / data.val_crop)],
            "interpolation": "bilinear",
            "antialias": True,
            "center_crop": [height, width],
            "divide_by": 255,
            "mean": data.mean,
            "std": data.std,
            "layout": "NCHW",
        }
        example = normalize(batch["images"] if batch else noise, data).contiguous()
        return Graph(
            model, "images", "logits", example, {"labels": self._classes, "preprocessing": preprocessing}
        )
