"""Builds detectors: a timm backbone, a neck that merges its maps at a quarter of the size, and two heads."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from stoker.nn.backbones import explained, loading
from stoker.nn.widths import load_weights
from stoker.spec_vision import stored_args
from stoker.tasks.detect3d.centred import Centred
from stoker.tasks.detect3d.coding import Coder
from stoker.tasks.detect3d.layers import Head, Merge, Norm, group_norm
from stoker.tasks.detect3d.smoke import Smoke

CONFIG = "config.json"
STRIDES, WIDTHS = (4, 8, 16, 32), (64, 128, 256, 512)
# Each merge adds a map to the list, from a coarser and a finer one. The backbone's are the first four.
TOP_DOWN = ((3, 2), (4, 1), (5, 0))
DEEP_AGGREGATION = ((3, 2), (2, 1), (4, 5), (1, 0), (5, 7), (6, 8), (6, 9), (4, 10))
HEAD_WIDTH, HEAT_WIDTH = 256, 64
SMOKE_PRIOR, PRIOR = 0.1, 0.02  # a cell's odds of being a peak, at the start


@dataclass(frozen=True)
class Architecture:
    """All that builds a network, but for its classes. It names no file and no repository."""

    backbone: str
    args: dict[str, Any]
    is_smoke: bool = False
    norm: str = "batch"  # of the neck and the heads

    @property
    def coder(self) -> type[Coder]:
        return Smoke if self.is_smoke else Centred

    @classmethod
    def read(cls, folder: Path) -> "Architecture | None":
        """None if the folder holds another kind of model."""
        with loading(folder):
            if not (own := read_config(folder).get("detector")):
                return None
            if not timm.is_model(own["backbone"]) or ":" in own["backbone"]:
                raise ValueError(f"its backbone {own['backbone']} is not one of timm's")
            return cls(own["backbone"], stored_args(own["args"]), bool(own["is_smoke"]), str(own["norm"]))

    def write(self, folder: Path, context: dict[str, Any]) -> None:
        (folder / CONFIG).write_text(json.dumps({"detector": asdict(self)} | context, indent=2), "utf-8")

    def build(self, classes: int, weights: dict[str, Any] | None = None) -> "Detector":
        """`weights` is timm's description of where the backbone's are."""
        fix = "Check model.name and model.args"
        if weights:
            fix = "Check your network and `hf auth login`, or set model.pretrained=false"
        with explained(self.backbone, "cannot be built as a detector's backbone", fix):
            source: dict[str, Any] = {"pretrained": bool(weights), "pretrained_cfg": weights}
            backbone: Any = timm.create_model(self.backbone, features_only=True, **source, **self.args)
        if self.is_smoke:
            _swap_norms(backbone)
        return self.around(
            backbone, backbone.feature_info.reduction(), backbone.feature_info.channels(), classes
        )

    def around(self, backbone: nn.Module, strides: list[int], widths: list[int], classes: int) -> "Detector":
        norm = group_norm if self.norm == "group" or self.is_smoke else nn.BatchNorm2d
        return Detector(backbone, strides, widths, classes, self.coder.channels, norm, self.is_smoke)


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / CONFIG).read_text(encoding="utf-8"))


def _swap_norms(backbone: nn.Module) -> None:
    """Group norms in place of batch norms, with their scales and shifts."""
    for name, old in list(backbone.named_modules()):
        if isinstance(old, nn.BatchNorm2d):
            new = group_norm(old.num_features)
            new.weight, new.bias = old.weight, old.bias
            backbone.set_submodule(name, new)


class Detector(nn.Module):
    def __init__(
        self,
        backbone: nn.Module,
        strides: list[int],
        own_widths: list[int],
        classes: int,
        channels: int,
        norm: Norm,
        is_smoke: bool,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        # The deepest of the maps that are nearest to each stride. A plain ViT has one stride only.
        self._taps = [
            min(reversed(range(len(strides))), key=lambda at: abs(math.log(strides[at] / wanted)))
            for wanted in STRIDES
        ]
        self._is_channels_last = getattr(backbone, "output_fmt", "NCHW") == "NHWC"
        widths, levels = (
            [min(own_widths[at], most) for at, most in zip(self._taps, WIDTHS, strict=True)],
            [*STRIDES],
        )
        self.adapters = nn.ModuleList(
            nn.Conv2d(own_widths[at], width, 1) if own_widths[at] != width else nn.Identity()
            for at, width in zip(self._taps, widths, strict=True)
        )
        self._plan, self.neck = DEEP_AGGREGATION if is_smoke else TOP_DOWN, nn.ModuleList()
        for coarse, fine in self._plan:
            factor = levels[coarse] // levels[fine]
            self.neck.append(Merge(widths[coarse], widths[fine], factor, norm, learns_to_enlarge=is_smoke))
            widths, levels = [*widths, widths[fine]], [*levels, levels[fine]]
        odds = SMOKE_PRIOR if is_smoke else PRIOR
        heat_width, bias = HEAD_WIDTH if is_smoke else HEAT_WIDTH, math.log(odds / (1 - odds))
        self.heat = Head(widths[-1], heat_width, classes, norm, bias)
        self.values = Head(widths[-1], HEAD_WIDTH, channels, norm if is_smoke else nn.Identity, 0)

    def features(self, images: Tensor) -> Tensor:
        found, maps = self.backbone(images), []
        for at, stride, adapter in zip(self._taps, STRIDES, self.adapters, strict=True):
            own = adapter(found[at].permute(0, 3, 1, 2) if self._is_channels_last else found[at])
            size = tuple(int(side) // stride for side in images.shape[2:])
            maps.append(
                own if tuple(map(int, own.shape[2:])) == size else interpolate(own, size, mode="bilinear")
            )
        for (coarse, fine), merge in zip(self._plan, self.neck, strict=True):
            maps.append(merge(maps[coarse], maps[fine]))
        return maps[-1]

    def forward(self, images: Tensor) -> Tensor:
        """The heat map's logits and then the values, at every cell. Training and decoding need only a few."""
        features = self.features(images)
        return torch.cat([self.heat(features), self.values(features)], 1)


def load(folder: Path) -> Detector:
    architecture = Architecture.read(folder)
    with loading(folder):
        if architecture is None:
            raise ValueError("it is no detector")
        model = architecture.build(len(read_config(folder)["labels"]))
        load_weights(model, folder)
    return model
