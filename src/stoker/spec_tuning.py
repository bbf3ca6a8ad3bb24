"""The keys of a transformers model that is tuned, in full or through a LoRA."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PositiveFloat, PositiveInt, model_validator

from stoker.spec import ModelName, ModelSection, Section, Share, TrainSection


def _listed(value: Any) -> Any:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _on_or_off(value: Any) -> Any:
    return {"none": None, "false": None, "true": {}}.get(str(value).lower(), value)


Words = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed, str | list[str])]


class Lora(Section):
    rank: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    dropout: Share = 0.0
    targets: Annotated[Words, Field(min_length=1)] | None = None


LoraOrNone = Annotated[
    Lora | None,
    BeforeValidator(_on_or_off, Lora | Literal["none"] | bool),
    PlainSerializer(lambda lora: lora.model_dump(mode="json") if lora else "none"),
]


class TunedModel(ModelSection):
    adapter: ModelName | None = None
    lora: LoraOrNone = None
    quantize: Literal["none", "nf4"] = "none"

    @model_validator(mode="after")
    def _quantised_weights_are_frozen(self) -> Self:
        if self.quantize != "none" and self.lora is None:
            raise ValueError("4-bit weights cannot be trained: leave out model.quantize, or use model.lora")
        return self


class TunedTrain(TrainSection):
    @model_validator(mode="after")
    def _nothing_frozen_by_depth(self) -> Self:
        if self.freeze_early:
            raise ValueError("this task has no train.freeze_early: choose the layers with model.lora.targets")
        return self
