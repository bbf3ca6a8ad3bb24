"""The keys of the detect3d task."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from stoker.errors import suggest
from stoker.spec import Share, Spec, SpecPath, one_or_more
from stoker.spec_vision import VisionData, VisionModel, VisionSpec, VisionTrain, Zoom

SMOKE = "smoke_dla34"
KINDS = ("3d", "bev", "2d")
COARSEST_STRIDE = 32
MAX_CLASSES = 255


def class_key(name: str) -> str:
    """A class as its files and metrics name it, whatever its letter case."""
    return "_".join(name.casefold().split())


class Detect3dData(VisionData):
    root: SpecPath | None = None
    classes: Annotated[list[str], one_or_more(str)] = Field(
        default_factory=lambda: ["Car", "Pedestrian", "Cyclist"]
    )
    min_iou: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(default_factory=dict)

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str]) -> list[str]:
        keys = set(map(class_key, classes))
        if not 1 <= len(classes) == len(keys) <= MAX_CLASSES or keys & {"", "dontcare", "mean"}:
            raise ValueError(f"list from 1 to {MAX_CLASSES} classes, each once, without DontCare or mean")
        if joined := [name for name in classes if "," in name]:
            raise ValueError(f"put several classes in brackets, as in [{joined[0]}]")
        return classes

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for name in self.min_iou:
            if class_key(name) not in map(class_key, self.classes):
                raise ValueError(f"data.min_iou: {name} is not in data.classes")
        if any(side % COARSEST_STRIDE for side in self.image_size or ()):
            raise ValueError(f"the sides of data.image_size are multiples of {COARSEST_STRIDE}")
        if any(
            source.hub or source.stream for source in [*self.train, *(self.val or []), *(self.test or [])]
        ):
            raise ValueError("detect3d reads KITTI folders, which cannot be streamed or come from the Hub")
        return self


class Detect3dModel(VisionModel):
    norm: Literal["batch", "group"] | None = None
    max_objects: Annotated[int, Field(ge=1, le=1000)] | None = None
    focal_prior: PositiveFloat | None = None
    depth_prior: tuple[PositiveFloat, PositiveFloat] | None = None
    size_priors: dict[str, tuple[PositiveFloat, PositiveFloat, PositiveFloat]] | None = None


class Detect3dTrain(VisionTrain):
    metric: str = ""
    reframe: Annotated[float, Field(ge=0, le=1)] | None = None
    shift: Annotated[float, Field(ge=0, le=0.5)] | None = None
    zoom: tuple[Zoom, Zoom] | None = None
    colour: Share | None = None


class Detect3dSpec(VisionSpec):
    data: Detect3dData
    model: Detect3dModel
    train: Detect3dTrain

    outputs: ClassVar[tuple[str, ...]] = ("boxes",)
    eval_keys: ClassVar[tuple[str, ...]] = (*Spec.eval_keys, "data.root", "data.min_iou")
    score_keys: ClassVar[tuple[str, ...]] = ("data.val", "data.classes", "data.min_iou")

    @model_validator(mode="after")
    def _names_its_classes(self) -> Self:
        keys = [class_key(name) for name in self.data.classes]
        known = [f"{key}_{kind}_moderate" for key in (*keys, "mean") for kind in KINDS]
        known += [*(f"{key}_recall" for key in keys), "recall", "loss"]
        metric = self.train.metric.casefold() or f"{'car' if 'car' in keys else 'mean'}_3d_moderate"
        if metric not in known:
            hint = suggest(metric, known) or f" Choose one such as {known[0]}."
            raise ValueError(f"train.metric: these classes have no {metric}.{hint}".rstrip("."))
        self.train.__dict__["metric"] = metric  # an assignment would count it among the user's own keys
        if self.model.size_priors is not None and set(map(class_key, self.model.size_priors)) != set(keys):
            raise ValueError("model.size_priors gives a height, width and length for each of data.classes")
        return self

    def places(self) -> list[str]:
        return [*super().places(), "data.root"]
