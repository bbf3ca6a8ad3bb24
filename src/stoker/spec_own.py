"""The keys of a task of the user's own, unless it names others. Extend a section to add some."""

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from stoker.spec import Factor, ModelName, ModelSection, Spec, TrainSection

EPOCHS = 10


class OwnModel(ModelSection):
    name: ModelName = "own"


class OwnTrain(TrainSection):
    metric: str = "loss"
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 1e-3
    layer_decay: Factor = 1.0
    weight_decay: NonNegativeFloat = 0.01

    @model_validator(mode="after")
    def _has_a_length(self) -> "OwnTrain":
        if not (self.epochs or self.steps):
            self.__dict__["epochs"] = EPOCHS  # an assignment would count it among the user's own keys
        return self


class OwnSpec(Spec):
    model: OwnModel
    train: OwnTrain

    formats: ClassVar[dict[str, str | None]] = {}
