"""The defaults that depend on the model and the data."""

import math

from stoker.errors import InputError
from stoker.spec import rounded
from stoker.tasks.detect3d.framing import Size
from stoker.tasks.detect3d.spec import COARSEST_STRIDE, Detect3dSpec

MOST_PIXELS = 384 * 1280
STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 32_000, 20, 200
MOST_VALIDATIONS, MAX_OBJECTS = 20, 50
REFERENCE_BATCH = 8
# The reference run's rate at its batch of 32, and the shares of the run after which it drops.
SMOKE_RATE, SMOKE_DROPS = 1.25e-4, (36 / 70, 55 / 70)


def image_size(typical: Size) -> Size:
    """The images' own shape and size, up to a limit. KITTI's become 1280x384."""
    height, width = (side / COARSEST_STRIDE for side in typical)
    shrink = min(1, math.sqrt(MOST_PIXELS / (typical[0] * typical[1])))
    rows = max(1, round(height * shrink))
    return rows * COARSEST_STRIDE, max(1, min(256, round(rows * width / height))) * COARSEST_STRIDE


def fill_augmentation(spec: Detect3dSpec, is_smoke: bool, takes_any_size: bool) -> None:
    train = spec.train
    if train.freeze_early and not spec.model.pretrained:
        raise InputError("train.freeze_early would freeze layers at their random start. Turn it off.")
    if (train.start_size or 1) < 1 and (is_smoke or not takes_any_size):
        raise InputError(f"Model {spec.model.name} takes one image size only. Set train.start_size=1.")
    spec.model.fill(max_objects=MAX_OBJECTS)
    train.fill(freeze_early=0.0, start_size=1.0)
    if is_smoke:
        train.fill(reframe=0.3, shift=0.2, zoom=(0.71, 1.67), colour=0.0)
    train.fill(reframe=0.5, shift=0.1, zoom=(0.75, 1.33), colour=0.2)


def fill_optimization(spec: Detect3dSpec, is_smoke: bool, has_batch_norm: bool, samples: int) -> None:
    train = spec.train
    batch_size = train.batch_size or (4 if samples < 100 else 8 if samples < 2000 else 16)
    train.fill(batch_size=batch_size, layer_decay=1.0)
    per_epoch = math.ceil(max(1, samples) / batch_size)
    if train.steps is None:
        train.fill(epochs=min(MOST_EPOCHS, max(FEWEST_EPOCHS, math.ceil(STEPS / per_epoch))))
    steps = train.steps or (train.epochs or 1) * per_epoch
    if steps > MOST_VALIDATIONS * per_epoch and per_epoch < STEPS // MOST_VALIDATIONS:
        apart = min(steps, STEPS) / MOST_VALIDATIONS
        train.fill(eval_every=math.ceil(apart / per_epoch) * per_epoch)
    if train.optimizer == "sgd":
        train.fill(lr=rounded(0.01 * batch_size / REFERENCE_BATCH), weight_decay=1e-4)
    if is_smoke:
        _fill_as_the_reference(spec, steps)
    train.fill(lr=rounded((1e-3 if has_batch_norm else 2e-4) * math.sqrt(batch_size / REFERENCE_BATCH)))
    train.fill(weight_decay=0.0 if train.optimizer == "adam" else 0.01, schedule="linear", betas=(0.9, 0.99))


def _fill_as_the_reference(spec: Detect3dSpec, steps: int) -> None:
    train = spec.train
    train.fill(lr=SMOKE_RATE, weight_decay=0.0, schedule="step", betas=(0.9, 0.999))
    if train.schedule == "step":
        train.fill(decay_steps=[max(1, round(share * steps)) for share in SMOKE_DROPS])
    own = {"warmup": 0.0, "clip": 0.0, "lr_groups": {"*.bias": 2 * (train.lr or SMOKE_RATE)}}
    for key in own.keys() - train.model_fields_set:
        setattr(train, key, own[key])
