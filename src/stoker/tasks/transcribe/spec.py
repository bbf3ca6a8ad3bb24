"""The keys of the transcribe task."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from stoker.spec import DataSection, ModelName, Share, Spec, TrainSection
from stoker.spec_tuning import TunedModel


class TranscribeData(DataSection):
    language: str | None = None
    translate: bool = False
    audio_column: str | None = None
    text_column: str | None = None
    normalizer: Literal["basic", "english"] = "basic"


class TranscribeModel(TunedModel):
    name: ModelName = "openai/whisper-small"
    freeze_encoder: bool = False


class TranscribeTrain(TrainSection):
    metric: Literal["wer", "cer", "wer_raw", "cer_raw", "loss"] = "wer"
    join: bool | None = None
    timestamps: Annotated[float, Field(ge=0, le=1)] | None = None
    spec_augment: Share = 0.0

    @model_validator(mode="after")
    def _nothing_frozen_by_depth(self) -> Self:
        if self.freeze_early:
            raise ValueError("transcribe has no train.freeze_early: use model.freeze_encoder")
        return self


class TranscribeSpec(Spec):
    data: TranscribeData
    model: TranscribeModel
    train: TranscribeTrain

    displaces: ClassVar[dict[str, tuple[str, ...]]] = Spec.displaces | {
        "train.recipe": ("train.join", "train.timestamps")
    }
    eval_keys: ClassVar[tuple[str, ...]] = (
        *Spec.eval_keys,
        "data.language",
        "data.audio_column",
        "data.text_column",
        "data.normalizer",
        "model.name",
    )
    formats: ClassVar[dict[str, str | None]] = {"transformers": None, "ctranslate2": None}
