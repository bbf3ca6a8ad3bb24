"""The defaults that depend on the model and the data."""

import math
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from stoker.errors import InputError
from stoker.nn.augment import progressive_sizes
from stoker.nn.backbones import Backbone
from stoker.spec import rounded
from stoker.tasks.classify.spec import ClassifySpec, ClassifyTrain

SHORT_EPOCHS, SHORT_STEPS = 5, 200  # a run below either is short
FAST_FREEZE_EARLY = 0.4
LEAST_SIDE_TO_SHRINK = 160
SIZE_MULTIPLE = 16
# By whether the model is pretrained: the steps to aim for, and the fewest and most epochs.
RUN_LENGTH = {True: (300, 5, 30), False: (10_000, 30, 100)}


def _is_short(train: ClassifyTrain) -> bool:
    """A short run ends before it overfits, so it gets milder crops and hurries more."""
    return (train.epochs or SHORT_EPOCHS) < SHORT_EPOCHS or (train.steps or SHORT_STEPS) < SHORT_STEPS


def fill_from_model(spec: ClassifySpec, backbone: Backbone) -> None:
    model, train = spec.model, spec.train
    model.fill(pretrained=backbone.has_weights)
    train.fill(crop_area=0.5 if _is_short(train) else 0.35)
    if model.pretrained and not backbone.has_weights:
        raise InputError(f"Model {model.name} has no pretrained weights. Set model.pretrained=false.")
    if not model.pretrained and (model.freeze_backbone or train.freeze_early):
        key = "model.freeze_backbone" if model.freeze_backbone else "train.freeze_early"
        raise InputError(
            f"{key} would freeze layers at their random start. Turn it off, or use pretrained weights."
        )
    spec.data.fill(
        image_size=backbone.size, mean=tuple(backbone.config["mean"]), std=tuple(backbone.config["std"])
    )


def fill_shortcuts(spec: ClassifySpec, backbone: Backbone, skeleton: Any) -> None:
    """The fast recipe's shortcuts were measured on pretrained models that train, so only those get them."""
    train = spec.train
    fast = train.recipe == "fast" and spec.model.pretrained and not spec.model.freeze_backbone
    train.fill(freeze_early=FAST_FREEZE_EARLY if fast and not spec.model.prune else 0.0)
    if train.start_size is None and fast and min(backbone.size) >= LEAST_SIDE_TO_SHRINK:
        start = 0.57 if _is_short(train) else 0.7
        sizes = training_sizes(backbone, skeleton, start)
        train.start_size = 1.0 if backbone.options_for_sizes(sizes) is None else start
    train.fill(start_size=1.0)


def training_sizes(backbone: Backbone, skeleton: Any, start: float) -> list[tuple[int, int]]:
    patch = getattr(getattr(skeleton, "patch_embed", None), "patch_size", None)
    is_tiled = backbone.config.get("fixed_input_size") and isinstance(patch, tuple)
    return progressive_sizes(backbone.size, start, patch[0] if is_tiled and patch else SIZE_MULTIPLE)


def fill_optimization(spec: ClassifySpec, skeleton: Any, samples: int) -> None:
    train, pretrained = spec.train, bool(spec.model.pretrained)
    batch_size = train.batch_size or (32 if samples < 50_000 else 128)
    train.fill(batch_size=batch_size, layer_decay=1.0)
    if train.steps is None:
        steps, fewest, most = RUN_LENGTH[pretrained]
        train.fill(epochs=min(most, max(fewest, math.ceil(steps / math.ceil(max(1, samples) / batch_size)))))

    if train.optimizer == "sgd":
        train.fill(lr=0.02 * batch_size / 32, weight_decay=1e-4)
        return
    if spec.model.freeze_backbone:
        lr = 3e-3
    elif any(isinstance(module, _BatchNorm) for module in skeleton.modules()):
        # With its early layers out of harm's way, the rest of a network bears bolder steps.
        lr = 2e-3 if train.freeze_early else 1e-3
        if train.freeze_early and _is_short(train):
            lr = 3e-3
            train.fill(schedule="linear", betas=(0.8, 0.95))
    else:
        # Transformers and their kin take smaller steps, the wider they are.
        lr = (2e-4 if pretrained else 1e-3) * math.sqrt(192 / max(192, getattr(skeleton, "num_features", 0)))
    # Adam adds its decay to the gradient, where AdamW's value would swamp it.
    decay = 0.0 if train.optimizer == "adam" else 0.05
    train.fill(lr=rounded(lr * math.sqrt(batch_size / 32)), weight_decay=decay)
