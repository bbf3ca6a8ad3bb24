"""Whisper's special tokens, which differ from one checkpoint to another, and its window."""

from collections.abc import Sequence
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from stoker.errors import InputError, suggest

SAMPLES_PER_POSITION = 320  # which is also the step between two timestamps
NO_LANGUAGE = -1  # the English-only models take none
UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")  # these write no spaces between words


class Vocabulary:
    def __init__(self, tokenizer: Any, config: Any, generation_config: Any, translate: bool) -> None:
        self.tokenizer, self.generation_config = tokenizer, generation_config
        self.translates = translate
        ids = tokenizer.get_added_vocab()
        try:
            self.start, self.end, self.no_timestamps = (
                ids[f"<|{name}|>"] for name in ("startoftranscript", "endoftext", "notimestamps")
            )
            self._task = ids["<|translate|>" if translate else "<|transcribe|>"]
        except KeyError as error:
            raise InputError(f"The model's tokenizer has no {error.args[0]}. Give a Whisper model.") from None
        self.is_multilingual = getattr(generation_config, "is_multilingual", config.vocab_size >= 51865)
        self.languages = {code: ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
        self.first_timestamp = self.no_timestamps + 1
        self.window: int = config.max_source_positions * SAMPLES_PER_POSITION
        self.most_labels: int = config.max_target_positions
        if translate and not self.is_multilingual:
            raise InputError("An English-only model cannot translate. Use one without .en.")

    def language_code(self, name: str) -> str:
        """From a name, a code or a locale."""
        plain = name.strip().lower().replace("_", "-")
        code = TO_LANGUAGE_CODE.get(plain, plain.partition("-")[0])
        code = {"nb": "no", "jv": "jw", "fil": "tl"}.get(code, code)
        if not self.is_multilingual and code != "en":
            raise InputError(f"This model knows only English, not {name}. Use one without .en.")
        if self.is_multilingual and code not in self.languages:
            raise InputError(
                f"Whisper has no token for the language {name}.{suggest(plain, TO_LANGUAGE_CODE)} "
                "Borrow the token of a language that sounds or is spelt alike, as in data.language=yoruba: "
                "tuning gives it the new meaning."
            )
        return code

    def language_id(self, code: str) -> int:
        return self.languages[code] if self.is_multilingual else NO_LANGUAGE

    def code_of(self, language: int) -> str:
        return next((code for code, id in self.languages.items() if id == language), "en")

    def prefix(self, language: int, timed: bool) -> list[int]:
        return [
            self.start,
            *([language, self._task] * self.is_multilingual),
            *([self.no_timestamps] * (not timed)),
        ]

    def timestamp(self, sample: int) -> int:
        return self.first_timestamp + round(sample / SAMPLES_PER_POSITION)

    def encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"] if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode([id for id in ids if id < self.end]).strip()
