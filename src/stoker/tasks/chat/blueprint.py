"""Which models the chat task takes, and which of their parts it tunes."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from stoker.errors import InputError
from stoker.nn.adapters import linear_layers
from stoker.nn.blocks import repeated_blocks
from stoker.nn.blueprint import Blueprint
from stoker.tasks.chat import fast

# Mamba's mixers use these layers' weights without calling them.
UNCALLED = ("mixer.dt_proj", "mixer.out_proj", "mamba.dt_proj", "mamba.out_proj")


def text_blocks(model: Any) -> list[nn.Module]:
    """Of a vision-language model, only those of the language side."""
    if hasattr(decoder := model.get_decoder(), "layers") and isinstance(decoder.layers, nn.ModuleList):
        return list(decoder.layers)
    return repeated_blocks(decoder)


class ChatBlueprint(Blueprint):
    peft_task = "CAUSAL_LM"

    @staticmethod
    def find_loader(name: str, config: Any) -> Any:
        is_encoder = (
            hasattr(config, "is_decoder")
            and not config.is_decoder
            and any("CausalLM" not in kind and "LMHead" not in kind for kind in config.architectures or [])
        )
        if not (config.is_encoder_decoder or is_encoder):
            for loader in (AutoModelForCausalLM, AutoModelForImageTextToText):
                if type(config) in loader._model_mapping or loader.__name__ in getattr(
                    config, "auto_map", {}
                ):
                    return loader
        raise InputError(
            f"Model {name} ({config.model_type}) is not a causal language model. Give one that is."
        )

    def linear_layers(self, model: Any) -> list[str]:
        return [name for name in linear_layers(model, text_blocks(model)) if not name.endswith(UNCALLED)]

    def trained_in_full(self, model: Any) -> set[Tensor]:
        language = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
        return {weight for module in language for weight in module.parameters()}

    def install(self, model: Any) -> bool:
        if is_fast := fast.is_fast(model.config):
            fast.install(model)
        return is_fast
