"""The defaults that depend on the model and the data."""

import math

from stoker.spec import rounded
from stoker.tasks.transcribe.spec import TranscribeSpec

TIMED_SHARE = 0.5
AIMED_STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 100, 3, 10
TINY_WIDTH, REFERENCE_BATCH = 384, 16


def fill_recipe(spec: TranscribeSpec) -> None:
    spec.train.fill(join=spec.train.recipe == "fast")
    spec.train.fill(
        timestamps=TIMED_SHARE if spec.train.join else 0.0, trim=spec.train.join, freeze_early=0.0
    )


def fill_optimization(spec: TranscribeSpec, width: int, samples: int) -> None:
    train = spec.train
    batch_size = train.batch_size or (16 if samples < 2000 else 32 if samples < 20_000 else 64)
    train.fill(batch_size=batch_size, layer_decay=1.0, weight_decay=0.0, schedule="linear")
    if train.steps is None:
        epochs = math.ceil(AIMED_STEPS / math.ceil(max(1, samples) / batch_size))
        train.fill(epochs=min(MOST_EPOCHS, max(FEWEST_EPOCHS, epochs)))
    narrowness = min(1, TINY_WIDTH / width)
    # From 1.5e-4 for tiny to 1e-5 for large, where all weights train.
    lr = (
        1e-3 * math.sqrt(narrowness)
        if spec.model.lora or not spec.model.pretrained
        else 1.5e-4 * narrowness**2.2
    )
    train.fill(lr=rounded(lr * (100 if train.optimizer == "sgd" else 1)))
