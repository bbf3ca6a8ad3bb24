"""The keys that the tasks on images share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from stoker.spec import DataSection, Factor, ModelName, ModelSection, Section, Spec, TrainSection

MAX_SIDE = 8192
Side = Annotated[int, Field(ge=8, le=MAX_SIDE)]
ImageSize = Annotated[
    tuple[Side, Side],
    BeforeValidator(
        lambda value: value if isinstance(value, list | tuple) else (value, value), Side | tuple[Side, Side]
    ),
    PlainSerializer(lambda size: size[0] if size[0] == size[1] else list(size)),
]
Zoom = Annotated[float, Field(ge=0.25, le=4)]
# Arguments of timm and segmentation-models-pytorch that read files, and those that have keys of their own.
RESERVED_ARGS = (
    *("pretrained", "checkpoint", "cache_dir", "model_name", "num_classes", "in_chans", "img_size"),
    *("encoder_name", "encoder_weights", "classes", "in_channels", "activation", "aux_params"),
)


def typed_args(args: dict[str, Any]) -> dict[str, Any]:
    if reserved := [name for name in args if name.startswith(RESERVED_ARGS)]:
        raise ValueError(f"{reserved[0]} cannot be set here")
    return {name: _typed(value) for name, value in args.items()}


def stored_args(args: dict[str, Any]) -> dict[str, Any]:
    """Those in a model's folder, which may come from a stranger."""
    size = {"img_size": tuple(map(int, args["img_size"]))} if "img_size" in args else {}
    # timm's note of a folder's own arguments, which are among the others.
    own = {name: value for name, value in args.items() if name not in (*size, "pretrained_model_args")}
    return typed_args(own) | size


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


class VisionData(DataSection):
    image_size: ImageSize | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None


class Prune(Section):
    ratio: Annotated[float, Field(gt=0, lt=1)] | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    multiple: PositiveInt | None = None
    distill: NonNegativeFloat = 0.3

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if (self.ratio is None) == (self.threshold is None):
            raise ValueError("give either a ratio or a threshold")
        return self


class VisionModel(ModelSection):
    name: ModelName = "resnet18"
    args: Annotated[dict[str, Any], AfterValidator(typed_args)] = Field(default_factory=dict)
    prune: Prune | None = None


class VisionTrain(TrainSection):
    class_weights: Literal["balanced"] | dict[str, NonNegativeFloat] | None = None
    flip: bool = True
    start_size: Factor | None = None


class VisionSpec(Spec):
    data: VisionData
    model: VisionModel
    train: VisionTrain

    outputs: ClassVar[tuple[str, ...]] = ("logits", "probabilities", "ids")  # of an ONNX file
    displaces: ClassVar[dict[str, tuple[str, ...]]] = Spec.displaces | {
        "train.recipe": ("train.freeze_early", "train.start_size")
    }

    def places(self) -> list[str]:
        return super().places() + (["model.name"] if self.model.prune else [])
