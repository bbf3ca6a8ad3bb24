"""The defaults that depend on the model and the data."""

import math

from stoker.errors import InputError
from stoker.spec import rounded
from stoker.spec_vision import MAX_SIDE
from stoker.tasks.segment.framing import Size
from stoker.tasks.segment.networks import STRIDE
from stoker.tasks.segment.spec import SegmentSpec

MOST_PIXELS = 512 * 512
LEAST_SIDE_TO_SHRINK = 192
SHORT_EPOCHS, SHORT_STEPS = 15, 500  # a run below either is short
FAST_FREEZE_EARLY, FAST_START_SIZE, PRUNED_START_SIZE = 0.4, 0.5, 0.7
# By whether the model is pretrained: the steps to aim for, and the fewest and most epochs.
RUN_LENGTH = {True: (1000, 15, 100), False: (10_000, 30, 300)}
MOST_STEPS_APART = 2000
REFERENCE_BATCH = 4


def image_size(typical: Size, scale: float | None) -> Size:
    """The images' own shape and size, up to a limit."""
    height, width = (side * (scale or 1) for side in typical)
    if scale:
        height, width = (min(side, math.sqrt(MOST_PIXELS)) for side in (height, width))
    shrink = min(1, math.sqrt(MOST_PIXELS / (height * width)))
    height, width = (
        min(MAX_SIDE, max(1, round(side * shrink / STRIDE)) * STRIDE) for side in (height, width)
    )
    return height, width


def fill_augmentation(spec: SegmentSpec) -> None:
    train = spec.train
    is_short = (train.epochs or SHORT_EPOCHS) < SHORT_EPOCHS or (train.steps or SHORT_STEPS) < SHORT_STEPS
    train.fill(zoom=(1.0, 1.25) if is_short else (0.8, 1.5))


def fill_shortcuts(spec: SegmentSpec, takes_any_size: bool) -> None:
    model, train = spec.model, spec.train
    assert spec.data.image_size
    if not model.pretrained and (model.freeze_blocks or train.freeze_early):
        key = "model.freeze_blocks" if model.freeze_blocks else "train.freeze_early"
        raise InputError(
            f"{key} would freeze layers at their random start. Turn it off, or use pretrained weights."
        )
    if not takes_any_size and (train.start_size or 1) < 1:
        raise InputError(f"Model {model.name} takes one image size only. Set train.start_size=1.")
    fast = train.recipe == "fast" and model.pretrained
    shrinks = fast and takes_any_size and min(spec.data.image_size) >= LEAST_SIDE_TO_SHRINK
    start = PRUNED_START_SIZE if model.prune else FAST_START_SIZE
    freezes = fast and not (model.freeze_blocks or model.prune)
    train.fill(freeze_early=FAST_FREEZE_EARLY if freezes else 0.0, start_size=start if shrinks else 1.0)


def fill_optimization(spec: SegmentSpec, has_batch_norm: bool, samples: int, crops: float) -> None:
    """`crops` of the input's size cover an image. An epoch takes one of them."""
    train = spec.train
    batch_size = train.batch_size or (4 if samples < 1000 else 8 if samples < 10_000 else 16)
    train.fill(batch_size=batch_size, layer_decay=1.0)
    per_epoch, repeats = math.ceil(max(1, samples) / batch_size), max(1, round(crops))
    if train.steps is None:
        steps, fewest, most = RUN_LENGTH[bool(spec.model.pretrained)]
        train.fill(epochs=repeats * min(most, max(fewest, math.ceil(steps / per_epoch / repeats))))
    if repeats > 1:
        train.fill(eval_every=min(repeats * per_epoch, MOST_STEPS_APART))
    if train.optimizer == "sgd":
        train.fill(lr=0.01 * batch_size / REFERENCE_BATCH, weight_decay=1e-4)
        return
    # With its early layers out of harm's way or a teacher at hand, a network bears bolder steps.
    is_bold = has_batch_norm and train.recipe == "fast" and bool(train.freeze_early or spec.model.prune)
    lr = 1e-4 if not has_batch_norm else 1e-3 if not is_bold else 1.5e-3 if spec.model.prune else 3e-3
    train.fill(lr=rounded(lr * math.sqrt(batch_size / REFERENCE_BATCH)))
    train.fill(weight_decay=0.0 if train.optimizer == "adam" else 0.01)
    if is_bold:
        train.fill(schedule="linear", betas=(0.8, 0.95))
        if "lr_groups" not in train.model_fields_set:
            # A head of a few channels is slow to learn the rare classes, and pruning cuts the decoder most.
            factors = {"segmentation_head": 10} | ({"decoder": 3} if spec.model.prune else {})
            train.lr_groups = {name: rounded(factor * (train.lr or lr)) for name, factor in factors.items()}
