"""The learning rate as a function of the step."""

import math

from stoker.spec import TrainSection
from stoker.tasks.protocol import Step


def warmup_steps(train: TrainSection, total: int) -> int:
    return round(train.warmup * total if train.warmup < 1 else train.warmup)


def rate_factor(train: TrainSection, step: Step) -> float:
    """The share of its peak rate that each group uses in this step. Neither end of a run is wasted at 0."""
    warmup = warmup_steps(train, step.total)
    if step.number <= warmup:
        return (
            math.log(step.number, warmup)
            if train.warmup_shape == "log" and warmup > 1
            else step.number / warmup
        )
    done = step.number - 1
    end = train.decay_steps if isinstance(train.decay_steps, int) else step.total
    progress = min(1, (done - warmup) / max(1, end - warmup))
    match train.schedule, train.decay_steps:
        case "linear", _:
            decay = 1 - progress
        case "cosine", _:
            decay = (1 + math.cos(math.pi * progress)) / 2
        case "step", list(milestones):
            decay = train.decay_rate ** sum(done >= milestone for milestone in milestones)
        case "step", int(period):
            decay = train.decay_rate ** (done // period)
        case "exponential", int(period):
            decay = train.decay_rate ** (done / period)
        case _:
            decay = 1.0
    return train.lr_floor + (1 - train.lr_floor) * decay
