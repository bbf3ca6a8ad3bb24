"""3D boxes from one camera: SMOKE, or a stronger recipe on any timm backbone."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.media.thumbnails import thumbnail
from stoker.nn.augment import progressive_sizes
from stoker.nn.backbones import Backbone, explained, freeze, layers_by_stage
from stoker.nn.blocks import repeated_blocks
from stoker.nn.pixels import normalize
from stoker.nn.widths import save_weights
from stoker.tasks.detect3d import defaults, demo, drawing, finding, kernels, networks, review
from stoker.tasks.detect3d.coding import Coder
from stoker.tasks.detect3d.evaluation import evaluate
from stoker.tasks.detect3d.finding import BoxFinder, found_objects
from stoker.tasks.detect3d.framing import Placement
from stoker.tasks.detect3d.kitti import SOLID, Scenes
from stoker.tasks.detect3d.networks import Architecture, Detector
from stoker.tasks.detect3d.predictor import BoxPredictor
from stoker.tasks.detect3d.samples import Frames, Part
from stoker.tasks.detect3d.spec import COARSEST_STRIDE, SMOKE, Detect3dSpec, class_key
from stoker.tasks.detect3d.splits import SplitReader
from stoker.tasks.image_splits import leaks
from stoker.tasks.protocol import Data, Metrics, Predictor
from stoker.tasks.vision import Boxes, Interface, VisionTask, class_weights

NEW_ROWS = ["heat.out.weight", "heat.out.bias"]
DECODING_KEYS = {"max_objects", "depth_prior", "focal_prior", "size_priors"}


class Detect3d(VisionTask):
    spec: Detect3dSpec
    write_demo = staticmethod(demo.write_demo)

    @cached_property
    def _trained(self) -> Architecture | None:
        """Where `model.name` is a detector, and not just a backbone."""
        return Architecture.read(folder) if (folder := self.start_folder()) else None

    @cached_property
    def _backbone(self) -> Backbone:
        model = self.spec.model
        return Backbone("dla34" if model.name == SMOKE else model.name, model.args, self.spec.data.image_size)

    @cached_property
    def _architecture(self) -> Architecture:
        known = (self.earlier.model and Architecture.read(self.earlier.model)) or self._trained
        is_smoke = self.spec.model.name == SMOKE
        norm = "group" if is_smoke else self.spec.model.norm or "batch"
        return known or Architecture(*self._backbone.definition(), is_smoke, norm)

    @cached_property
    def _coder(self) -> Coder:
        return self._architecture.coder(self.spec)

    def reader(self) -> SplitReader:
        return SplitReader(self.spec, self.earlier.digests, self._scored_frames)

    def _scored_frames(self, parts: list[Part]) -> Frames:
        return Frames(parts, self.spec, self._coder, [self.size], np.ones(len(self.spec.data.classes)))

    def read_splits(self) -> Data:
        spec, reader = self.spec, self.reader()
        if self._trained and not self.earlier.model:
            self._fill_from_detector()
        if spec.data.image_size is None:
            spec.data.image_size = defaults.image_size(reader.typical_size() or (1, 1))
        self._fill_from_backbone()
        is_smoke, data = self._architecture.is_smoke, reader.data
        defaults.fill_augmentation(spec, is_smoke, takes_any_size="img_size" not in self._architecture.args)
        spec.model.fill(norm=self._architecture.norm)
        if spec.model.norm != self._architecture.norm:
            raise InputError(f"Model {spec.model.name} has its own norms. Leave out model.norm.")
        has_batch_norm = self._try_model()
        parts = reader.read_training()
        review.fill_priors(spec, parts)
        sizes = progressive_sizes(self.size, spec.train.start_size or 1, COARSEST_STRIDE)
        weights = class_weights(spec.train, spec.data.classes, review.class_counts(parts, spec.data.classes))
        data.splits["train"] = train = Frames(parts, spec, self._coder, sizes, weights)
        reader.read_scored("val")
        reader.read_scored("test")
        for role, split in data.splits.items():
            assert isinstance(split, Frames)
            review.review(role, split.parts, spec, data)
        data.warnings += leaks(train, data.splits)
        samples = round(sum(size * weight for size, weight in train.sources()))
        defaults.fill_optimization(spec, is_smoke, has_batch_norm, samples)
        return data

    def read_validation(self) -> Data:
        data = super().read_validation()
        split = data.splits["val"]
        assert isinstance(split, Frames)
        review.review("val", split.parts, self.spec, data)
        return data

    def _fill_from_detector(self) -> None:
        model, data = self.spec.model, self.spec.data
        if model.args:
            raise InputError(f"Model {model.name} is a whole detector. Leave out model.args.")
        with explained(model.name, "cannot be loaded", "Give a run of detect3d"):
            config = networks.read_config(self.start_folder() or Path())
            own = type(model).model_validate({key: config[key] for key in DECODING_KEYS})
            data.fill(mean=tuple(config["mean"]), std=tuple(config["std"]))
            if model.prune or "img_size" in self._architecture.args:
                data.fill(image_size=tuple(config["image_size"]))
            own.size_priors = own.size_priors if self._has_its_classes() else None
        model.fill(pretrained=True, **own.model_dump(include=DECODING_KEYS))

    def _has_its_classes(self) -> bool:
        """Of the detector that the run starts from."""
        labels = networks.read_config(self.start_folder() or Path())["labels"]
        return list(map(class_key, labels)) == list(map(class_key, self.spec.data.classes))

    def _fill_from_backbone(self) -> None:
        if self.earlier.model or self._trained:
            return
        if self.shapes:
            raise InputError(
                f"{self.spec.model.name} is pruned, and cannot be a backbone. Give its original."
            )
        self.take_from(self._backbone.has_weights, self._backbone.config)

    def _try_model(self) -> bool:
        """Returns whether the backbone has batch norm."""
        with torch.device("meta"):
            model = self._architecture.build(1)
            problem = f"cannot take images of {self.size[0]}x{self.size[1]}"
            with explained(self.spec.model.name, problem, "Set data.image_size"), torch.no_grad():
                model.eval()(torch.empty(2, 3, *self.size))
        return any(isinstance(module, _BatchNorm) for module in model.backbone.modules())

    def build_model(self, initial_weights: bool) -> nn.Module:
        build = partial(self._architecture.build, len(self.spec.data.classes))
        pretrained = initial_weights and bool(self.spec.model.pretrained)
        if self._trained or self.shapes:
            model = self.from_start_folder(
                build, pretrained, [] if not pretrained or self._has_its_classes() else NEW_ROWS
            )
        else:
            model = self.on_backbone(build, self._backbone) if pretrained else build()
        stages = self.layers(model)[:-1]
        freeze(model, stages[: int((self.spec.train.freeze_early or 0) * len(stages))])
        return model

    def layers(self, model: nn.Module) -> list[list[str]]:
        return layers_by_stage(model, "backbone")

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*repeated_blocks(model.backbone), *model.neck]

    def head(self, model: Any) -> list[nn.Module]:
        return [model.heat.out, model.values.out]

    def speed_up(self, model: nn.Module, device: Device) -> None:
        kernels.tune_detector(model, device)

    def loss(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = normalize(batch["images"], self.spec.data)
        features = model.features(inputs)
        heat = model.heat(features).float()
        return self._terms(model, features, heat, batch) | self.distilled(heat, inputs)

    def _terms(
        self, model: Detector, features: Tensor, heat: Tensor, batch: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return self._coder.losses(heat, model.values.at(features, batch["owners"], batch["cells"]), batch)

    def teacher_gap(self, teacher: Any, logits: Tensor, inputs: Tensor) -> Tensor:
        """Of the heat maps, summed over their cells as the focal loss is."""
        with torch.no_grad():
            wanted = teacher.heat(teacher.features(inputs)).float()
        own, least = (
            binary_cross_entropy_with_logits(one, wanted.sigmoid(), reduction="sum")
            for one in (logits, wanted)
        )
        return own - least

    def surprise(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """Peaks count as coin tosses, and the values as far as a cell is a peak."""
        odds = outputs[:, : len(self.spec.data.classes)].detach().sigmoid()
        for_values = odds.amax(1, keepdim=True).square().expand(-1, self._coder.channels, -1, -1)
        noise = torch.randn(outputs.shape, generator=generator)
        return (outputs * noise * torch.cat([odds * (1 - odds), for_values], 1).sqrt()).sum()

    def suits(self, outputs: Tensor) -> bool:
        return self._has_its_classes()

    def measure(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        inputs, terms = normalize(batch["images"], self.spec.data), {}
        if isinstance(model, Detector):
            features = model.features(inputs)
            heat = model.heat(features).float()
            terms = self._terms(model, features, heat, batch)
            rows = self.deployed(model).boxes(features, heat, batch["camera"])
        else:  # an exported file, which gives nothing but boxes
            rows = model(inputs, batch["camera"])
        frames = [
            (index, true, found_objects(own, placement, self.spec.data.classes))
            for (index, placement, true), own in zip(batch["frames"], rows.cpu().numpy(), strict=True)
        ]
        sums = {f"sum {name}": float(term) for name, term in terms.items()}
        return {"frames": frames} | sums | {f"count {name}": batch["counts"][name] for name in terms}

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        _, true, found = zip(*sorted(totals["frames"], key=lambda frame: frame[0]), strict=True)
        metrics = evaluate(Scenes.of(true), Scenes.of(found), self.spec.data.classes, self.spec.data.min_iou)
        names = [name.removeprefix("sum ") for name in totals if name.startswith("sum ")]
        losses = {f"{name}_loss": totals[f"sum {name}"] / (totals[f"count {name}"] or 1) for name in names}
        return metrics | ({"loss": sum(losses.values())} | losses if losses else {})

    def pictures(self, totals: dict[str, Any], samples: Frames) -> list[dict[str, Any]]:
        pictures, classes = [], self.spec.data.classes
        for index, true, found in sorted(totals["frames"], key=lambda frame: frame[0]):
            if samples.is_shown(index) and (image := samples.picture(index)):
                part, position = samples.locate(index)
                original, kept = tuple(part.sizes[position]), (image.height, image.width)
                camera = Placement(original, kept, kept).camera(part.cameras[position])
                boxes = [
                    drawing.Drawn(solid, drawing.TRUTH)
                    for solid in true.values[self._coder.class_numbers(true) >= 0, SOLID]
                ]
                picture = drawing.picture(image, camera, boxes + drawing.sure_boxes(found, classes))
                pictures.append(thumbnail(picture, f"{samples.short_name(index)}: labels in white"))
        return pictures

    def save_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        save_weights(weights, folder, is_pruned=bool(self.shapes))
        context = self.spec.data.model_dump(mode="json", include={"mean", "std"})
        context |= {"image_size": self.size, "labels": self.spec.data.classes}
        self._architecture.write(
            folder, context | self.spec.model.model_dump(mode="json", include=DECODING_KEYS)
        )

    def load_model(self, folder: Path) -> nn.Module:
        return networks.load(folder)

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        return BoxPredictor(self.deployed(model), self.spec.data, device, batch_size)

    def deployed(self, model: Any) -> BoxFinder:
        return BoxFinder(model, self._coder)

    def inputs(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        focal, (height, width) = self._coder.focal, self.size
        typical = torch.tensor([[focal, 0, width / 2, 0], [0, focal, height / 2, 0], [0, 0, 1, 0]])
        return super().inputs(tensors) | {
            "camera": tensors.get("camera", typical.repeat(len(tensors["images"]), 1, 1))
        }

    def interface(self) -> Interface:
        steps = {"fit_within": self.size, "pad": "black, to the right and below"}
        steps["camera"] = "P2 of the resized image: [[sx, 0, (sx-1)/2], [0, sy, (sy-1)/2], [0, 0, 1]] @ P2"
        return Interface(self.spec.data.classes, steps, None, Boxes(finding.COLUMNS, finding.paired))
