"""The keys of the transcribe task."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from stoker.spec import DataSection, ModelName, Share, Spec
from stoker.spec_tuning import TunedModel, TunedTrain


class TranscribeData(DataSection):
    language: str | None = None
    translate: bool = False
    audio_column: str | None = None
    text_column: str | None = None
    normalizer: Literal["basic", "english"] = "basic"


class TranscribeModel(TunedModel):
    name: ModelName = "openai/whisper-small"
    freeze_encoder: bool = False


class TranscribeTrain(TunedTrain):
    metric: Literal["wer", "cer", "wer_raw", "cer_raw", "loss"] = "wer"
    join: bool | None = None
    trim: bool | None = None
    timestamps: Annotated[float, Field(ge=0, le=1)] | None = None
    spec_augment: Share = 0.0


class TranscribeSpec(Spec):
    data: TranscribeData
    model: TranscribeModel
    train: TranscribeTrain

    displaces: ClassVar[dict[str, tuple[str, ...]]] = Spec.displaces | {
        "train.recipe": ("train.join", "train.trim", "train.timestamps")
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
