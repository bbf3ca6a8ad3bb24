"""The keys of the chat task."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    model_validator,
)

from stoker.errors import suggest
from stoker.spec import (
    DataSection,
    ModelName,
    Spec,
    absolute_path,
)
from stoker.spec_tuning import Lora, LoraOrNone, TunedModel, TunedTrain, Words

TEMPLATES = ("model", "plain", "chatml", "firefly", "none")
COLUMN_ROLES = ("prompt", "input", "response", "system", "history", "messages", "tools", "text")


def _name_or_file(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in TEMPLATES:
        return value.lower()
    if not isinstance(path := absolute_path(value), Path) or not (path.suffix or path.is_file()):
        raise ValueError(f"give a Jinja file, or one of {', '.join(TEMPLATES)}")
    return str(path)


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


class ChatModel(TunedModel):
    lora: LoraOrNone = Field(default_factory=Lora)
    tokenizer: ModelName | None = None
    new_tokens: Words = Field(default_factory=list)
    train_tokens: Words | None = None


class ChatTrain(TunedTrain):
    metric: Literal["loss", "perplexity", "token_accuracy", "exact_match"] = "loss"
    generations: Annotated[NonNegativeInt, Field(le=32)] = 3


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
