"""The keys of the segment task."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    field_validator,
    model_validator,
)

from stoker.media.tables import text_lines
from stoker.spec import SPLITS, Share, Spec, SpecPath, absolute_path, one_or_more
from stoker.spec_vision import VisionData, VisionModel, VisionSpec, VisionTrain, Zoom

MAX_CLASSES = 255
MASK_KEYS = tuple(f"{split}_masks" for split in SPLITS)
MEANING_KEYS = ("data.classes", "data.ignore_index", "data.binary", "data.palette")
DECODERS = Literal[
    "unet", "unetplusplus", "fpn", "linknet", "manet", "pan", "pspnet",
    "deeplabv3", "deeplabv3plus", "upernet", "segformer", "dpt",
]  # fmt: skip


def colour_value(red: int, green: int, blue: int) -> str:
    """A grey is its level, so that an id saved as RGB is still that id."""
    return str(red) if red == green == blue else f"#{red:02x}{green:02x}{blue:02x}"


def _value(text: str) -> str:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return colour_value(*bytes.fromhex(text[1:]))
    return str(int(text)) if re.fullmatch(r"-?\d{1,9}", text) else text


def _only(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _names_in_file(value: Any) -> Any:
    if (path := absolute_path(value)) is value:
        return value
    return [line.strip() for line in text_lines(path) if line.strip()]


# What a mask holds: ids, colours, or the labels of polygons.
Values = Annotated[
    list[Annotated[str, AfterValidator(_value)]],
    one_or_more(int | str),
    PlainSerializer(lambda values: _only([int(one) if one.isdecimal() else one for one in values])),
]
Paths = Annotated[
    list[SpecPath], one_or_more(str), PlainSerializer(lambda paths: _only(list(map(str, paths))))
]


class SegmentData(VisionData):
    train_masks: Paths | None = None
    val_masks: Paths | None = None
    test_masks: Paths | None = None
    mask_suffix: str | None = None
    image_column: str | None = None
    mask_column: str | None = None
    classes: (
        Annotated[
            list[str] | dict[str, Values],
            BeforeValidator(_names_in_file, str | list[str | int] | dict[str, Values]),
        ]
        | None
    ) = None
    ignore_index: Values | None = None
    binary: bool | None = None
    palette: Literal["index", "colour"] | None = None
    scale: Annotated[float, Field(gt=0, le=4)] | None = None

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: Any) -> Any:
        if classes is not None and not 2 <= len(classes) == len(set(classes)) <= MAX_CLASSES:
            raise ValueError(f"list from 2 to {MAX_CLASSES} classes, each once")
        values = [value for own in classes.values() for value in own] if isinstance(classes, dict) else []
        if twice := [value for value in values if values.count(value) > 1]:
            raise ValueError(f"the value {twice[0]} is given twice")
        return classes

    @model_validator(mode="after")
    def _masks_suit_their_images(self) -> Self:
        for split, key in zip(SPLITS, MASK_KEYS, strict=True):
            masks, sources = getattr(self, key), getattr(self, split)
            if masks and sources != [] and len(masks) != len(sources or ()):
                raise ValueError(f"data.{key} needs as many sources in data.{split}: {len(masks)}")
        return self


class SegmentModel(VisionModel):
    decoder: DECODERS | None = None
    freeze_blocks: Annotated[list[Annotated[int, Field(ge=1)]], one_or_more(int)] = Field(
        default_factory=list
    )


class SegmentTrain(VisionTrain):
    metric: Literal["miou", "accuracy", "precision", "recall", "f1", "loss"] = "miou"
    loss: Literal["ce", "dice", "ce_dice", "focal"] = "ce_dice"
    focal_gamma: NonNegativeFloat = 2.0
    flip_vertical: bool = False
    zoom: tuple[Zoom, Zoom] | None = None
    brightness: Share = 0.2


class SegmentSpec(VisionSpec):
    data: SegmentData
    model: SegmentModel
    train: SegmentTrain

    displaces: ClassVar[dict[str, tuple[str, ...]]] = VisionSpec.displaces | {
        f"data.{split}": (f"data.{split}_masks",) for split in ("val", "test")
    }
    eval_keys: ClassVar[tuple[str, ...]] = (
        *Spec.eval_keys,
        *("data.val_masks", "data.mask_suffix", "data.image_column", "data.mask_column"),
    )
    score_keys: ClassVar[tuple[str, ...]] = (*MEANING_KEYS, "data.mask_suffix")

    def places(self) -> list[str]:
        return [*super().places(), *(f"data.{key}" for key in MASK_KEYS)]
