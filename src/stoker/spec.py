"""The typed spec that all tasks share. A default of None is filled in once the data and model are known."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

SPLITS = ("train", "val", "test")
OWN_MODEL = "python:"  # begins the model.name of a module that was given from Python
UPLOAD_KEYS = ("run.push_to", "run.log_to")
REPOSITORY = r"^([A-Za-z0-9][\w.-]{0,95}/)?[A-Za-z0-9][\w.-]{0,95}$"
MODEL_MARKS = ("config.json", "adapter_config.json", "spec.yaml")
BITSANDBYTES_OPTIMIZERS = ("adamw_8bit", "paged_adamw", "paged_adamw_8bit")


class FileText(str):
    """A value from a spec file, which remembers the folder that its paths start from."""

    folder: Path


def rounded(value: float, digits: int = 2) -> float:
    """A default that reads well in a spec."""
    return float(f"{value:.{digits}g}")


def absolute_path(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    home_expanded = os.path.expanduser(value)  # noqa: PTH111 (Path's own raises for an unknown user)
    return (getattr(value, "folder", Path.cwd()) / home_expanded).resolve()


def _name_or_folder(value: Any) -> Any:
    path = absolute_path(value)
    # A bare word is a model's name unless it is a folder that holds a model or a run.
    if isinstance(path, Path) and any((path / name).is_file() for name in MODEL_MARKS):
        return str(path)
    return str(value) if isinstance(value, Path) else value


def one_or_more(item: Any) -> BeforeValidator:
    """A single value stands for a list of one."""
    return BeforeValidator(
        lambda value: value if isinstance(value, list | tuple) else [value], item | list[item]
    )


SpecPath = Annotated[Path, BeforeValidator(absolute_path)]
ModelName = Annotated[str, BeforeValidator(_name_or_folder)]
Share = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[float, Field(gt=0, le=1)]
Auto = Literal["auto"]
Tracker = Literal["mlflow", "wandb"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _choice_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        choices = [choice for inner in get_args(annotation) for choice in (inner, *get_args(inner))]
        return value.lower() if isinstance(value, str) and value.lower() in choices else value

    def fill(self, **defaults: Any) -> None:
        """Sets each of these keys that the user left open."""
        for key, value in defaults.items():
            if getattr(self, key) is None:
                setattr(self, key, value)

    def dotted(self, name: str, only_given: bool) -> Iterator[tuple[str, Any]]:
        for key, value in self.model_dump(mode="json").items():
            if only_given and key not in self.model_fields_set:
                continue
            if isinstance(inner := getattr(self, key), Section):
                yield f"{name}.{key}", {}
                yield from inner.dotted(f"{name}.{key}", only_given)
            else:
                yield f"{name}.{key}", value


class Source(Section):
    path: SpecPath | None = None
    hub: str | None = None
    config: str | None = None
    split: str | None = None
    stream: bool = False
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either path or hub")
        if self.path and (self.config or self.split):
            raise ValueError("config and split go with hub, not with path")
        return self

    def __str__(self) -> str:
        return str(self.path or self.hub)


def _expand_sources(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "none":
        return []
    items = value if isinstance(value, list | tuple) else [value]
    return [{"path": item} if isinstance(item, str | Path) else item for item in items]


def _shorten_sources(sources: list[Source]) -> Any:
    items = [source.model_dump(mode="json", exclude_defaults=True) for source in sources]
    items = [item["path"] if list(item) == ["path"] else item for item in items]
    return items[0] if len(items) == 1 else items or "none"


Sources = Annotated[
    list[Source],
    BeforeValidator(_expand_sources, str | Source | list[str | Source]),
    PlainSerializer(_shorten_sources),
]


class DataSection(Section):
    train: Sources
    val: Sources | None = None  # None: hold some out. Empty: do not validate.
    test: Sources | None = None
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    limit: PositiveInt | None = None
    skip_bad: bool = False

    @model_validator(mode="after")
    def _sources_suit_their_split(self) -> Self:
        if not self.train:
            raise ValueError("data.train needs at least one source")
        if any(source.weight != 1 for source in (self.val or []) + (self.test or [])):
            raise ValueError("only sources of data.train take a weight")
        return self


class ModelSection(Section):
    name: ModelName
    pretrained: bool | None = None


class TrainSection(Section):
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    seed: NonNegativeInt = 0
    recipe: Literal["fast", "plain"] = "fast"
    metric: str
    eval_every: PositiveInt | None = None
    patience: PositiveInt | None = None

    optimizer: Literal[
        "adamw", "adam", "sgd", "anyprecision", "adamw_8bit", "paged_adamw", "paged_adamw_8bit"
    ] = "adamw"
    lr: PositiveFloat | None = None
    lr_groups: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    layer_decay: Factor | None = None
    weight_decay: NonNegativeFloat | None = None
    betas: tuple[Share, Share] | None = None
    eps: PositiveFloat = 1e-8
    momentum: Share = 0.9
    weight_dtype: Literal["bf16", "fp32"] | None = None
    momentum_dtype: Literal["bf16", "fp32"] = "bf16"
    variance_dtype: Literal["bf16", "fp32"] = "bf16"
    kahan: bool = True
    l1: NonNegativeFloat = 0.0
    l2: NonNegativeFloat = 0.0
    clip: NonNegativeFloat = 1.0
    average: Share = 0.0

    schedule: Literal["constant", "linear", "cosine", "step", "exponential"] | None = None
    warmup: NonNegativeFloat = 0.1
    warmup_shape: Literal["linear", "log"] = "linear"
    lr_floor: Share = 0.0
    decay_rate: Factor = 0.1
    decay_steps: PositiveInt | list[PositiveInt] | None = None

    freeze_early: Share | None = None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give train.epochs or train.steps, not both")
        if self.weight_dtype == "bf16" and self.optimizer != "anyprecision":
            raise ValueError("train.weight_dtype=bf16 needs train.optimizer=anyprecision")
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError("train.warmup is a share of the run below 1, or a whole number of steps")
        if isinstance(self.decay_steps, list) and self.schedule != "step":
            raise ValueError("a list in train.decay_steps needs train.schedule=step")
        return self


class RunSection(Section):
    dir: SpecPath | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    processes: PositiveInt | Auto = "auto"
    strategy: Literal["auto", "ddp", "zero2", "fsdp"] = "auto"
    offload: Literal["auto", "none", "optimizer"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: PositiveInt | Auto = "auto"
    recompute: NonNegativeInt | Auto = "auto"
    memory_gb: PositiveFloat | Auto = "auto"
    checkpoint_every: PositiveInt | Auto = "auto"
    keep_checkpoints: PositiveInt = 2
    restarts: NonNegativeInt = 0
    timeout: PositiveFloat | Auto = "auto"
    workers: NonNegativeInt | Auto = "auto"
    cache_gb: NonNegativeFloat = 20.0
    push_to: Annotated[str, Field(pattern=REPOSITORY)] | None = None
    log_to: Annotated[list[Tracker], one_or_more(Tracker)] = Field(default_factory=list)
    trust: bool = Field(default=False, exclude=True)  # never read from a file, and never written to one


class Spec(Section):
    task: str
    data: DataSection
    model: ModelSection
    train: TrainSection
    run: RunSection

    # Setting one of these keys clears the others from the spec underneath it.
    displaces: ClassVar[dict[str, tuple[str, ...]]] = {
        "train.epochs": ("train.steps",),
        "train.steps": ("train.epochs",),
        "train.recipe": ("train.freeze_early",),
    }
    # The keys outside `run` that may differ from the run's own when its model is scored.
    eval_keys: ClassVar[tuple[str, ...]] = ("data.val", "data.limit", "data.skip_bad")
    # The keys that say how `score` reads its files.
    score_keys: ClassVar[tuple[str, ...]] = ()

    # What `export` writes, the default first: a file's suffix, or None for a folder.
    formats: ClassVar[dict[str, str | None]] = {"onnx": ".onnx"}

    @model_validator(mode="after")
    def _optimizer_suits_the_layout(self) -> Self:
        is_sharded = self.run.strategy in ("zero2", "fsdp") or self.run.offload == "optimizer"
        if is_sharded and self.train.optimizer in BITSANDBYTES_OPTIMIZERS:
            raise ValueError(
                f"train.optimizer={self.train.optimizer} cannot be sharded or offloaded. "
                "Use run.strategy=ddp without run.offload, or adamw"
            )
        return self

    def places(self) -> list[str]:
        """The keys that name what is known by its content, and so may move."""
        return [f"data.{split}" for split in SPLITS]

    def computed(self, only_given: bool = False) -> dict[str, Any]:
        """The keys that say what is computed, by dotted name."""
        keys = {
            key: value
            for section in ("data", "model", "train")
            for key, value in getattr(self, section).dotted(section, only_given)
            if key != "train.eval_every"
        }
        return keys if only_given else {"task": self.task} | keys
