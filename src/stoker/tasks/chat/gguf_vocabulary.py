"""Writes a tokenizer into a GGUF file."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from stoker.errors import InputError
from stoker.tasks.chat.template import Template

# llama.cpp knows the ways of splitting text before merging by name. Each is told by a piece of its rules.
SPLITTERS = (
    ("gpt-4o", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s"),
    ("tekken", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"),
    ("llama-bpe", r"\p{L}+|\p{N}{1,3}|"),
    ("qwen2", r"\p{L}+|\p{N}|"),
    ("smollm", "'individual_digits': True"),
    ("gpt-2", "'use_regex': True"),
)
UNMERGED = -1e9


def add_vocabulary(writer: gguf.GGUFWriter, template: Template, size: int) -> None:
    tokenizer = template.tokenizer
    rules = (
        json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else None
    )
    if not rules or rules["model"]["type"] != "BPE":
        raise _unknown()
    by_id = {id: token for token, id in tokenizer.get_vocab().items()}
    tokens = [by_id.get(id, f"[PAD{id}]") for id in range(size)]
    kinds = [TokenType.NORMAL if id in by_id else TokenType.UNUSED for id in range(size)]
    for id, token in tokenizer.added_tokens_decoder.items():
        if id < size:
            kinds[id] = (
                TokenType.CONTROL if token.special or id in template.stop_ids else TokenType.USER_DEFINED
            )

    if rules["model"].get("byte_fallback"):
        _add_sentencepiece(writer, template, rules, tokens, kinds)
    else:
        splitting = str(rules["pre_tokenizer"]).replace("\\\\", "\\").replace("\\'", "'")
        if (splitter := next((name for name, mark in SPLITTERS if mark in splitting), None)) is None:
            raise _unknown()
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in rules["model"]["merges"]])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    # The end of a turn must end generation. The model's own end of text does too.
    writer.add_eos_token_id(template.stop_id)
    for add, id in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), template.stop_ids[1:], strict=False
    ):
        add(id)
    writer.add_bos_token_id(template.stop_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(template.opens_with_bos())
    writer.add_add_eos_token(False)
    writer.add_chat_template(template.standalone_source())


def _add_sentencepiece(
    writer: gguf.GGUFWriter,
    template: Template,
    rules: dict[str, Any],
    tokens: list[str],
    kinds: list[TokenType],
) -> None:
    """llama.cpp merges the pair that makes the best-scoring token, so a merge's rank serves as its score."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(rules["model"]["merges"])))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks[token]) if token in ranks else UNMERGED for token in tokens])
    for id, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[id] = TokenType.BYTE
        elif kinds[id] == TokenType.USER_DEFINED:
            tokens[id] = token.replace("▁", " ")
    start = template.tokenizer.bos_token if template.opens_with_bos() else ""
    writer.add_add_space_prefix("▁" in "".join(template.tokenizer.tokenize(f"{start}a")))


def _unknown() -> InputError:
    return InputError(
        "This tokenizer is of no kind that stoker writes to GGUF. "
        "Export --format merged, and convert that with llama.cpp's convert_hf_to_gguf.py."
    )
