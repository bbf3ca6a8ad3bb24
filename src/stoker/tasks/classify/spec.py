"""The keys of the classify task."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PlainSerializer, PositiveFloat, field_validator

from stoker.spec import DataSection, Factor, ModelName, ModelSection, Share, Spec, TrainSection

Side = Annotated[int, Field(ge=8, le=8192)]
ImageSize = Annotated[
    tuple[Side, Side],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value)),
    PlainSerializer(lambda size: size[0] if size[0] == size[1] else list(size)),
]
# timm's arguments that read files, and those that have keys of their own.
RESERVED_ARGS = ("pretrained", "checkpoint", "cache_dir", "model_name", "num_classes", "in_chans", "img_size")


class ClassifyData(DataSection):
    classes: list[str] | None = None
    image_column: str | None = None
    label_column: str | None = None
    image_size: ImageSize | None = None
    val_crop: Factor = 0.95
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if classes is not None and not 2 <= len(classes) == len(set(classes)):
            raise ValueError("list two or more classes, each once")
        return classes


class ClassifyModel(ModelSection):
    name: ModelName = "resnet18"
    args: dict[str, Any] = Field(default_factory=dict)
    drop_path: Share = 0.0
    freeze_backbone: bool = False

    @field_validator("args")
    @classmethod
    def _typed(cls, args: dict[str, Any]) -> dict[str, Any]:
        if reserved := [name for name in args if name.startswith(RESERVED_ARGS)]:
            raise ValueError(f"{reserved[0]} cannot be set here")
        return {name: _typed(value) for name, value in args.items()}


def _typed(value: Any) -> Any:
    """A model's arguments have no declared types, so their text decides."""
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if isinstance(value, str):
        for number in (int, float):
            try:
                return number(value)
            except ValueError:
                continue
        return {"true": True, "false": False}.get(value.lower(), str(value))
    if value is None or isinstance(value, int | float):
        return value
    raise ValueError("values are numbers, words, true, false, or lists of those")


class ClassifyTrain(TrainSection):
    metric: Literal["accuracy", "top5_accuracy", "precision", "recall", "f1", "loss"] = "accuracy"
    label_smoothing: Share = 0.0
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    crop_area: Factor | None = None
    flip: bool = True
    randaugment: Annotated[int, Field(ge=0, le=30)] = 0
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    start_size: Factor | None = None


class ClassifySpec(Spec):
    data: ClassifyData
    model: ClassifyModel
    train: ClassifyTrain

    displaces: ClassVar[dict[str, tuple[str, ...]]] = Spec.displaces | {
        "train.recipe": ("train.freeze_early", "train.start_size")
    }
    eval_keys: ClassVar[tuple[str, ...]] = (*Spec.eval_keys, "data.image_column", "data.label_column")
