"""Which models the transcribe task takes, and which of their parts it tunes."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForSpeechSeq2Seq

from stoker.errors import InputError
from stoker.nn.adapters import linear_layers
from stoker.nn.blueprint import Blueprint
from stoker.tasks.transcribe import network


def blocks(model: Any) -> list[nn.Module]:
    return [*model.model.encoder.layers, *model.model.decoder.layers]


class WhisperBlueprint(Blueprint):
    freezes_encoder = False

    @staticmethod
    def find_loader(name: str, config: Any) -> Any:
        if config.model_type != "whisper":
            raise InputError(
                f"Model {name} ({config.model_type}) is not Whisper. Give one such as openai/whisper-small."
            )
        return AutoModelForSpeechSeq2Seq

    def linear_layers(self, model: Any) -> list[str]:
        return linear_layers(model, blocks(model))

    def adaptable_layers(self, model: Any) -> list[str]:
        return [
            name for name in self.linear_layers(model) if not (self.freezes_encoder and ".encoder." in name)
        ]

    def trained_in_full(self, model: Any) -> set[Tensor]:
        """Never the encoder's positions, which are a table of sines."""
        encoder = model.model.encoder
        return set(model.parameters()) - set(
            (encoder if self.freezes_encoder else encoder.embed_positions).parameters()
        )

    def install(self, model: Any) -> bool:
        network.install(model)
        return True
