"""Finds and loads configs, tokenizers and weights through transformers, and tells its failures in words."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from stoker.errors import InputError, StokerError
from stoker.files import whole_folder
from stoker.hardware import is_out_of_memory
from stoker.nn import adapters


def model_folder(name: str) -> str:
    """A run stands for its best model."""
    if not (Path(name) / "spec.yaml").is_file():
        return name
    if (folder := whole_folder(Path(name) / "model")) is None:
        raise InputError(f"{name} has no model yet. Resume it with: stoker train {name}")
    return str(folder)


def adapter_folder(name: str) -> Path | None:
    """Where this name's adapter lies, if it is one."""
    name = model_folder(name)
    if Path(name).is_dir():
        return Path(name) if (Path(name) / adapters.CONFIG).is_file() else None
    with explained(name):
        if not transformers.utils.find_adapter_config_file(name):
            return None
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=["adapter_*", "*.json", "*.jinja", "*.model"]
            )
        )


@contextmanager
def quiet() -> Iterator[None]:
    """Its bars and advice would garble the progress display. What matters of them is checked here."""
    log = transformers.utils.logging
    level, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()


@contextmanager
def explained(name: str, what: str = "Model") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # network, Hub, parser and library errors share no base class
        if isinstance(error, StokerError) or is_out_of_memory(error):
            raise
        text = " ".join(str(error).split())
        if "trust_remote_code" in text:
            raise InputError(f"Model {name} runs code of its own. If you trust it, pass --trust.") from None
        raise InputError(
            f"{what} {name} cannot be loaded: {text[:400].rstrip('.')}. "
            "Check its name or files, your network, and `hf auth login` for a gated model."
        ) from None


def load_tokenizer(name: str, revision: str | None, trust: bool) -> Any:
    with explained(name, "The tokenizer of"), quiet():
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust)
    # Without its files, transformers makes an empty one.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"{name} has no tokenizer. Give a model that has one.")
    return tokenizer


def saved_generation_config(folder: Path) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} has no usable generation_config.json: {error}. Restore it.") from None


class Pretrained:
    """A transformers model on the Hub, at one commit, or in a folder."""

    def __init__(
        self, name: str, revision: str | None, trust: bool, find_loader: Callable[[str, Any], Any]
    ) -> None:
        """`find_loader` gives the class that loads a config, or refuses the model."""
        self.name, self._trust = name, trust
        self.revision = None
        with explained(name), quiet():
            if not Path(name).is_dir():  # a file in the Hub's cache lies in a folder named after its commit
                self.revision = Path(
                    transformers.utils.cached_file(name, "config.json", revision=revision) or ""
                ).parent.name
            self.config = AutoConfig.from_pretrained(name, revision=self.revision, trust_remote_code=trust)
        self.config._attn_implementation = None  # a config could name a kernel to fetch and run
        if getattr(self.config, "quantization_config", None):
            raise InputError(
                f"Model {name} is already quantised. Give its 16-bit original, and model.quantize=nf4."
            )
        self._loader = find_loader(name, self.config)
        self.text = self.config.get_text_config()
        self.dtype: torch.dtype = self.config.dtype or self.text.dtype or torch.float32

    @property
    def context(self) -> int | None:
        return getattr(self.text, "max_position_embeddings", None)

    @cached_property
    def generation_config(self) -> Any:
        with suppress(OSError, ValueError), quiet():
            return transformers.GenerationConfig.from_pretrained(self.name, revision=self.revision or "main")
        return transformers.GenerationConfig(eos_token_id=getattr(self.text, "eos_token_id", None))

    def random(self, dtype: torch.dtype) -> Any:
        with explained(self.name), quiet():
            return self._loader.from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self._trust
            )

    def load(self, dtype: torch.dtype, allows_pickle: bool = True) -> Any:
        """In its own type, the weights stay mapped from their files."""
        if not Path(self.name).is_dir():
            self._download()
        with explained(self.name), quiet():
            model, report = self._loader.from_pretrained(
                self.name,
                revision=self.revision,
                config=copy.deepcopy(self.config),
                dtype=dtype,
                trust_remote_code=self._trust,
                use_safetensors=None if allows_pickle else True,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"Model {self.name} has no weights for {missing[0]}. Give a whole model.")
        return model

    def _download(self) -> None:
        """Apart from loading, so that it shows its progress."""
        if not isinstance(
            huggingface_hub.try_to_load_from_cache(self.name, "model.safetensors", revision=self.revision),
            str,
        ):
            with suppress(OSError, huggingface_hub.errors.HfHubHTTPError):  # loading will tell
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns="model*.safetensors"
                )
