"""Builds segmentation networks: a timm encoder under a decoder of segmentation-models-pytorch, or TAO's."""

import json
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import pad

from stoker.nn.backbones import Backbone, explained
from stoker.nn.widths import WEIGHTS, narrow, pruned_shapes
from stoker.spec_vision import typed_args
from stoker.tasks.segment import tao_unet

STRIDE = 32
CONFIG, CONTEXT = "config.json", "preprocessing.json"
TIMM = "tu-"
# At most this much of a decoder's own pooling must fit into its coarsest map.
LEAST_SIDES = {"pan": 128}


@dataclass(frozen=True)
class Architecture:
    """All that builds a network, but for its classes. It names no file and no repository."""

    encoder: str
    decoder: str | None  # None for TAO's
    args: dict[str, Any]

    @classmethod
    def on(cls, backbone: Backbone, decoder: str) -> "Architecture":
        args = {key: value for key, value in backbone.arguments.items() if key != "pretrained_cfg"}
        return cls(args.pop("model_name"), decoder, args)

    @classmethod
    def read(cls, folder: Path) -> "Architecture | None":
        """None if the folder holds another kind of model."""
        with explained(str(folder), "cannot be loaded", "Restore the folder from a copy"):
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
            if (kind := config.pop("_model_class", None)) in (None, tao_unet.NAME):
                return kind and cls(kind, None, {})
            if not timm.is_model(encoder := config.pop("encoder_name").removeprefix(TIMM)):
                raise ValueError(f"its encoder {encoder} is not one of timm's")
            size = {"img_size": tuple(map(int, config.pop("img_size")))} if "img_size" in config else {}
            own = {key: value for key, value in config.items() if key not in ("classes", "encoder_weights")}
            return cls(encoder, kind.lower(), typed_args(own) | size)

    def write(self, folder: Path, classes: int) -> None:
        config: dict[str, Any] = {"_model_class": tao_unet.NAME}
        if self.decoder:
            kind = smp.MODEL_ARCHITECTURES_MAPPING[self.decoder].__name__
            config = {"_model_class": kind, "encoder_name": TIMM + self.encoder, "encoder_weights": None}
        (folder / CONFIG).write_text(json.dumps(config | self.args | {"classes": classes}, indent=2))

    def build(self, classes: int, weights: dict[str, Any] | None = None) -> nn.Module:
        """`weights` is timm's description of where the encoder's are."""
        if self.decoder is None:
            return _taking_any_size(tao_unet.TaoUnet(classes), STRIDE, 0)
        fix = "Check model.decoder and model.args; a plain ViT needs model.decoder=dpt"
        if weights:
            fix = "Check your network and `hf auth login`, or set model.pretrained=false"
        source = (
            {"encoder_weights": True, "pretrained_cfg": weights} if weights else {"encoder_weights": None}
        )
        with (
            explained(self.encoder, f"cannot be built under {self.decoder}", fix),
            warnings.catch_warnings(action="ignore"),
        ):
            model = smp.create_model(
                self.decoder, TIMM + self.encoder, classes=classes, **source, **self.args
            )
        multiple = (
            1 if "img_size" in self.args else model.encoder.output_stride if self.decoder == "dpt" else STRIDE
        )
        return _taking_any_size(model, multiple, LEAST_SIDES.get(self.decoder, 0))


def _taking_any_size(model: nn.Module, multiple: int, least: int) -> nn.Module:
    model.forward = partial(_padded, type(model).forward, model, multiple, least)
    return model


def _padded(forward: Any, model: nn.Module, multiple: int, least: int, images: Tensor) -> Tensor:
    height, width = map(int, images.shape[2:])
    below, beside = (max(least - side, -side % multiple) for side in (height, width))
    if not (below or beside):
        return forward(model, images)
    return forward(model, pad(images, (0, beside, 0, below)))[:, :, :height, :width]


def load(folder: Path) -> nn.Module:
    architecture = Architecture.read(folder)
    with (
        explained(str(folder), "cannot be loaded", "Restore the folder from a copy"),
        torch.random.fork_rng([]),
    ):
        if architecture is None:
            raise ValueError("it is no segmentation model")
        model = architecture.build(int(json.loads((folder / CONFIG).read_text(encoding="utf-8"))["classes"]))
        narrow(model, pruned_shapes(folder))
        model.load_state_dict(load_file(folder / WEIGHTS))
    return model


def layers(model: Any) -> list[list[str]]:
    """The encoder's stages, each of which ends in a map that the decoder is given; then all the rest."""
    if isinstance(model, tao_unet.TaoUnet):
        prefix, body, ends = "encoder", model.encoder, [str(number) for number in range(len(model.encoder))]
    else:
        prefix, body = "encoder.model", model.encoder.model
        ends = [entry["module"] for entry in body.feature_info] if hasattr(body, "feature_info") else []
    ends = [f"{end}.".replace(".", "_") for end in ends]  # timm flattens some lists into names like these
    stages: list[list[str]] = [[]]
    within = None
    for name, module in body.named_modules():
        flat = f"{name}.".replace(".", "_")
        if within and not flat.startswith(within):
            stages, within = [*stages, []], None
        within = within or (flat if flat in ends else None)
        path = f"{prefix}.{name}".rstrip(".")
        stages[-1] += [own for own, _ in module.named_parameters(path, recurse=False)]
    inside = {name for names in stages for name in names}
    return [*filter(None, stages), [name for name, _ in model.named_parameters() if name not in inside]]
