"""The keys of the chat task."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from stoker.errors import suggest
from stoker.spec import (
    DataSection,
    ModelName,
    ModelSection,
    Section,
    Share,
    Spec,
    TrainSection,
    absolute_path,
)

TEMPLATES = ("model", "plain", "chatml", "firefly", "none")
COLUMN_ROLES = ("prompt", "input", "response", "system", "history", "messages", "tools", "text")


def _name_or_file(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in TEMPLATES:
        return value.lower()
    if not isinstance(path := absolute_path(value), Path) or not (path.suffix or path.is_file()):
        raise ValueError(f"give a Jinja file, or one of {', '.join(TEMPLATES)}")
    return str(path)


def _listed(value: Any) -> Any:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _none_if_off(value: Any) -> Any:
    return None if value is False or str(value).lower() in ("none", "false") else value


Words = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]


class ChatData(DataSection):
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = None  # type: ignore[assignment]
    max_length: Annotated[int, Field(ge=8, le=1 << 20)] | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    template: Annotated[str, BeforeValidator(_name_or_file)] | None = None
    turns: Literal["all", "last"] = "all"

    @model_validator(mode="after")
    def _known_roles(self) -> Self:
        for role in self.columns.keys() - COLUMN_ROLES:
            hint = suggest(role, COLUMN_ROLES).rstrip("?")
            raise ValueError(f"data.columns maps {', '.join(COLUMN_ROLES)}, not {role}.{hint}".rstrip("."))
        return self


class Lora(Section):
    rank: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    dropout: Share = 0.0
    targets: Annotated[Words, Field(min_length=1)] | None = None


class ChatModel(ModelSection):
    adapter: ModelName | None = None
    tokenizer: ModelName | None = None
    lora: Annotated[
        Lora | None,
        BeforeValidator(_none_if_off),
        PlainSerializer(lambda lora: lora.model_dump(mode="json") if lora else "none"),
    ] = Field(default_factory=Lora)
    quantize: Literal["none", "nf4"] = "none"
    new_tokens: Words = Field(default_factory=list)
    train_tokens: Words | None = None

    @model_validator(mode="after")
    def _quantised_weights_are_frozen(self) -> Self:
        if self.quantize != "none" and self.lora is None:
            raise ValueError("4-bit weights cannot be trained: leave out model.quantize or model.lora=none")
        return self


class ChatTrain(TrainSection):
    metric: Literal["loss", "perplexity", "token_accuracy", "exact_match"] = "loss"
    generations: Annotated[NonNegativeInt, Field(le=32)] = 3

    @model_validator(mode="after")
    def _nothing_frozen_by_depth(self) -> Self:
        if self.freeze_early:
            raise ValueError("chat has no train.freeze_early: choose the layers with model.lora.targets")
        return self


class ChatSpec(Spec):
    data: ChatData
    model: ChatModel
    train: ChatTrain

    eval_keys: ClassVar[tuple[str, ...]] = (
        *Spec.eval_keys,
        "data.columns",
        "data.max_length",
        "data.turns",
        "model.name",
        "train.generations",
    )
    formats: ClassVar[dict[str, str | None]] = {"merged": None, "adapter": None, "gguf": ".gguf"}
