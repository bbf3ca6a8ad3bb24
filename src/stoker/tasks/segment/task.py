"""Semantic segmentation with any timm encoder."""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.media.thumbnails import thumbnail
from stoker.nn.augment import progressive_sizes
from stoker.nn.backbones import Backbone, explained, freeze
from stoker.nn.pixels import normalize
from stoker.nn.together import highest
from stoker.nn.widths import save_weights
from stoker.tasks.protocol import Data, Metrics, Predictor
from stoker.tasks.segment import defaults, demo, kernels, networks, painting, tao_unet
from stoker.tasks.segment.classes import IGNORED, ClassMap
from stoker.tasks.segment.framing import OVERLAP
from stoker.tasks.segment.inference import calls_for, core_logits, likeliest
from stoker.tasks.segment.losses import loss_terms
from stoker.tasks.segment.metrics import confusion, pixel_metrics
from stoker.tasks.segment.networks import Architecture
from stoker.tasks.segment.predictor import MaskPredictor
from stoker.tasks.segment.samples import MaskedImages, TrainingImages
from stoker.tasks.segment.spec import SegmentSpec
from stoker.tasks.segment.splits import SplitReader
from stoker.tasks.vision import Interface, VisionTask, class_weights

NOTABLE_SHRINK = 2
SMALL_FIFTHS = 3


class Segment(VisionTask):
    spec: SegmentSpec
    write_demo = staticmethod(demo.write_demo)

    @cached_property
    def _classes(self) -> list[str]:
        return ClassMap(self.spec.data).names

    @cached_property
    def _trained(self) -> Architecture | None:
        """Where `model.name` is a segmentation model, and not just an encoder."""
        return Architecture.read(folder) if (folder := self.start_folder()) else None

    @cached_property
    def _backbone(self) -> Backbone:
        return Backbone(self.spec.model.name, self.spec.model.args, self.spec.data.image_size)

    @cached_property
    def _architecture(self) -> Architecture:
        if known := (self.earlier.model and Architecture.read(self.earlier.model)) or self._trained:
            return known
        if self.spec.model.name == tao_unet.NAME:
            return Architecture(tao_unet.NAME, None, {})
        return Architecture.on(self._backbone, self.spec.model.decoder or "unet")

    def read_splits(self) -> Data:
        spec = self.spec
        reader = self.reader()
        self._fill_size(reader)
        self._fill_from_model()
        defaults.fill_shortcuts(spec, takes_any_size="img_size" not in self._architecture.args)
        defaults.fill_augmentation(spec)
        has_batch_norm = self._try_model()
        parts = reader.read_training()
        reader.read_scored("val")
        reader.read_scored("test")
        seen = np.sum([part.weight * part.pixels() for part in parts], axis=0)[: len(self._classes)]
        sizes = progressive_sizes(self.size, spec.train.start_size or 1, networks.STRIDE, SMALL_FIFTHS)
        train = TrainingImages(parts, spec, sizes, class_weights(spec.train, self._classes, seen))
        reader.review(train)
        reader.data.splits = {"train": train} | reader.data.splits
        samples = round(sum(size * weight for size, weight in train.sources()))
        defaults.fill_optimization(spec, has_batch_norm, samples, train.crops_per_image())
        return reader.data

    def _fill_size(self, reader: SplitReader) -> None:
        data = self.spec.data
        if data.image_size is None and self._trained:
            context = self._context()
            data.fill(image_size=tuple(context["image_size"]), scale=context["scale"])
        if data.image_size is None:
            typical = reader.typical_size() or (networks.STRIDE, networks.STRIDE)
            data.image_size = height, width = defaults.image_size(typical, data.scale)
            if not data.scale and typical[0] > NOTABLE_SHRINK * height:
                reader.data.notes.append(
                    f"Images of {typical[1]}x{typical[0]} are shrunk to {width}x{height}. "
                    "If small things matter, data.scale=1 trains on crops at their own resolution."
                )

    def _context(self) -> dict[str, Any]:
        with explained(self.spec.model.name, "cannot be loaded", "Give a run of segment"):
            return json.loads(
                ((self.start_folder() or Path()) / networks.CONTEXT).read_text(encoding="utf-8")
            )

    def _fill_from_model(self) -> None:
        model, own = self.spec.model, self._architecture
        if self.earlier.model:
            return
        is_whole = bool(self._trained) or own.decoder is None
        if is_whole and (model.args or model.decoder not in (None, own.decoder)):
            raise InputError(
                f"Model {model.name} has its own decoder. Leave out model.decoder and model.args."
            )
        if self.shapes and not self._trained:
            raise InputError(
                f"{model.name} is a pruned classifier, and cannot be an encoder. Give its original."
            )
        if self._trained:
            has_weights, colours = True, self._context()
        elif is_whole:
            has_weights, colours = False, {"mean": [0.5] * 3, "std": [0.5] * 3}
        else:
            has_weights, colours = self._backbone.has_weights, self._backbone.config
        model.fill(decoder=own.decoder)
        self.take_from(has_weights, colours)

    def _try_model(self) -> bool:
        """Returns whether the encoder has batch norm."""
        with torch.device("meta"):
            model: Any = self._architecture.build(2)
            problem = f"cannot take images of {self.size[0]}x{self.size[1]}"
            with explained(self.spec.model.name, problem, "Set data.image_size"), torch.no_grad():
                if (found := model.eval()(torch.empty(2, 3, *self.size)).shape[2:]) != self.size:
                    raise ValueError(f"its masks are {found[0]}x{found[1]}")
        if max(self.spec.model.freeze_blocks, default=0) >= (count := len(networks.layers(model))):
            raise InputError(f"model.freeze_blocks: the encoder has blocks 1 to {count - 1}.")
        return any(isinstance(module, _BatchNorm) for module in model.encoder.modules())

    def reader(self) -> SplitReader:
        return SplitReader(self.spec, self.earlier.digests)

    def build_model(self, initial_weights: bool) -> nn.Module:
        settings, build = self.spec.model, partial(self._architecture.build, len(self._classes))
        pretrained = initial_weights and bool(settings.pretrained)
        if self._trained or self.shapes:
            model = self.from_start_folder(build, pretrained)
        else:
            model = self.on_backbone(build, self._backbone) if pretrained else build()
        stages = self.layers(model)[:-1]
        early = int((self.spec.train.freeze_early or 0) * len(stages))
        freeze(
            model,
            [
                names
                for number, names in enumerate(stages, 1)
                if number <= early or number in settings.freeze_blocks
            ],
        )
        return model

    def layers(self, model: nn.Module) -> list[list[str]]:
        return networks.layers(model)

    def head(self, model: Any) -> list[nn.Module]:
        return [[layer for layer in model.segmentation_head.modules() if isinstance(layer, nn.Conv2d)][-1]]

    def speed_up(self, model: nn.Module, device: Device) -> None:
        kernels.tune_segmenter(model, device)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = normalize(batch["images"], self.spec.data)
        logits = model(inputs)
        return loss_terms(logits, batch, self.spec.train) | self.distilled(logits, inputs)

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        images, tiles, classes = batch["images"], batch["tiles"], len(self._classes)
        calls = calls_for(len(tiles), batch["samples"])
        calls = highest(calls, images.device) if self.spec.data.scale else calls
        sizes = [[span.stop - span.start for span in tile.target] for tile in tiles]
        truths = batch["labels"].split([height * width for height, width in sizes])
        scores = core_logits(model, images, tiles, calls, self.spec.data)
        matrices, losses, counts, shown = [], [], [], []
        for logits, tile, truth, size, index in zip(
            scores, tiles, truths, sizes, batch["shown"], strict=True
        ):
            matrices.append(confusion(truth, ids := likeliest(logits, tile), classes))
            shown += [] if index is None else [(index, tile.target, ids.cpu().numpy())]
            coarse = interpolate(truth.view(1, 1, *size), logits.shape[1:], mode="nearest-exact")[0].long()
            losses.append(cross_entropy(logits[None], coarse, ignore_index=IGNORED, reduction="sum"))
            counts.append((coarse != IGNORED).sum())
        return {
            "matrix": torch.stack(matrices).sum(0).cpu().numpy(),
            "loss": sum(torch.stack(losses).tolist()),
            "pixels": int(torch.stack(counts).sum()),
            "samples": batch["samples"],
            "shown": shown,
        }

    def pictures(self, totals: dict[str, Any], samples: MaskedImages) -> list[dict[str, Any]]:
        pictures, classes = [], ClassMap(self.spec.data)
        for index in sorted({index for index, *_ in totals["shown"]}):
            if (image := samples.picture(index)) and (truth := samples.truth(index)) is not None:
                ids = np.empty_like(truth)
                for target, own in (tile[1:] for tile in totals["shown"] if tile[0] == index):
                    ids[target] = own
                caption = f"{samples.short_name(index)}: the image, its mask, and the model's"
                pictures.append(thumbnail(painting.side_by_side(image, [truth, ids], classes), caption))
        return pictures

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        metrics = pixel_metrics(totals["matrix"], self._classes, totals["samples"])
        return {"miou": metrics["miou"], "loss": totals["loss"] / max(1, totals["pixels"])} | metrics

    def save_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        save_weights(weights, folder, is_pruned=bool(self.shapes))
        self._architecture.write(folder, len(self._classes))
        context = self.spec.data.model_dump(mode="json", include={"mean", "std", "scale"})
        context |= {"image_size": self.size, "labels": self._classes}
        (folder / networks.CONTEXT).write_text(json.dumps(context, indent=2), encoding="utf-8")

    def load_model(self, folder: Path) -> nn.Module:
        return networks.load(folder)

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        return MaskPredictor(model, self.spec.data, device, batch_size)

    def interface(self) -> Interface:
        if scale := self.spec.data.scale:
            steps = {"scale": scale, "tile": self.size, "tile_overlap": OVERLAP}
            return Interface(
                self._classes, steps, f"scaled by {scale:g} and cut into tiles of the input's size"
            )
        return Interface(self._classes, {"resize": self.size}, None)
