"""Builds segmentation networks: a timm encoder under a decoder of segmentation-models-pytorch, or TAO's."""

import json
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import timm
from torch import Tensor, nn
from torch.nn.functional import pad

from stoker.nn.backbones import Backbone, explained, layers_by_stage, loading
from stoker.nn.widths import load_weights
from stoker.spec_vision import stored_args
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
        name, args = backbone.definition()
        return cls(name, decoder, args)

    @classmethod
    def read(cls, folder: Path) -> "Architecture | None":
        """None if the folder holds another kind of model."""
        with loading(folder):
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
            if (kind := config.pop("_model_class", None)) in (None, tao_unet.NAME):
                return kind and cls(kind, None, {})
            if not timm.is_model(encoder := config.pop("encoder_name").removeprefix(TIMM)):
                raise ValueError(f"its encoder {encoder} is not one of timm's")
            own = {key: value for key, value in config.items() if key not in ("classes", "encoder_weights")}
            return cls(encoder, kind.lower(), stored_args(own))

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
    with loading(folder):
        if architecture is None:
            raise ValueError("it is no segmentation model")
        model = architecture.build(int(json.loads((folder / CONFIG).read_text(encoding="utf-8"))["classes"]))
        load_weights(model, folder)
    return model


def layers(model: Any) -> list[list[str]]:
    """The encoder's stages, each of which ends in a map that the decoder is given; then all the rest."""
    if isinstance(model, tao_unet.TaoUnet):
        return layers_by_stage(model, "encoder", [str(number) for number in range(len(model.encoder))])
    return layers_by_stage(model, "encoder.model")
