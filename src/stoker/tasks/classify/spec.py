"""The keys of the classify task."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, field_validator

from stoker.spec import Factor, Share, Spec
from stoker.spec_vision import VisionData, VisionModel, VisionSpec, VisionTrain


class ClassifyData(VisionData):
    classes: list[str] | None = None
    image_column: str | None = None
    label_column: str | None = None
    val_crop: Factor = 0.95

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes is not None and not 2 <= len(classes) == len(set(classes)):
            raise ValueError("list two or more classes, each once")
        return classes


class ClassifyModel(VisionModel):
    drop_path: Share = 0.0
    freeze_backbone: bool = False


class ClassifyTrain(VisionTrain):
    metric: Literal["accuracy", "top5_accuracy", "precision", "recall", "f1", "loss"] = "accuracy"
    label_smoothing: Share = 0.0
    crop_area: Factor | None = None
    randaugment: Annotated[int, Field(ge=0, le=30)] = 0
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0


class ClassifySpec(VisionSpec):
    data: ClassifyData
    model: ClassifyModel
    train: ClassifyTrain

    eval_keys: ClassVar[tuple[str, ...]] = (*Spec.eval_keys, "data.image_column", "data.label_column")
