"""The defaults that depend on the model and the data."""

import math

from stoker.errors import InputError
from stoker.spec import rounded
from stoker.tasks.chat.spec import ChatSpec

USUAL_LENGTH = 4096
REFERENCE_WIDTH, LEAST_WIDTH = 4096, 512
REFERENCE_BATCH = 16
SCRATCH_STEPS = 1000


def fill_length(spec: ChatSpec, context: int | None) -> None:
    spec.data.fill(max_length=min(USUAL_LENGTH, context or USUAL_LENGTH))
    if context and (spec.data.max_length or 0) > context:
        raise InputError(f"The model reads at most {context:,} tokens. Lower data.max_length.")


def fill_optimization(spec: ChatSpec, width: int, samples: int) -> None:
    train, pretrained = spec.train, spec.model.pretrained
    batch_size = train.batch_size or (8 if samples < 1000 else 16 if samples < 50_000 else 32)
    train.fill(batch_size=batch_size, layer_decay=1.0, weight_decay=0.0, freeze_early=0.0)
    if train.steps is None:
        # Language models begin to learn answers by heart in their second or third pass.
        epochs = 3 if samples < 1000 else 2 if samples < 10_000 else 1
        from_scratch = min(100, math.ceil(SCRATCH_STEPS * batch_size / max(1, samples)))
        train.fill(epochs=epochs if pretrained else from_scratch)
    # The usual rates of a 7B model. Narrower ones bear larger steps.
    lr = 3e-4 if not pretrained else 2e-4 if spec.model.lora else 2e-5
    lr *= math.sqrt(REFERENCE_WIDTH / max(LEAST_WIDTH, width) * batch_size / REFERENCE_BATCH)
    train.fill(lr=rounded(lr * (100 if train.optimizer == "sgd" else 1)))
