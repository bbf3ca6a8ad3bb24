"""Greedy decoding, by Whisper's rules. Rows that have finished leave the batch."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperTimeStampLogitsProcessor

from stoker.nn.head import likeliest
from stoker.nn.together import highest
from stoker.tasks.transcribe import network
from stoker.tasks.transcribe.vocabulary import Vocabulary

FIRST_TIMESTAMP_WITHIN = 50


def allowed(logits: Tensor, vocabulary: Vocabulary, is_first: bool) -> Tensor:
    config = vocabulary.generation_config
    banned = [*(config.suppress_tokens or []), *(config.begin_suppress_tokens or []) * is_first]
    return logits.float().index_fill_(
        1, torch.tensor(banned, dtype=torch.int64, device=logits.device), -torch.inf
    )


def greedy(
    model: Any, heard: Tensor, prefixes: Tensor, vocabulary: Vocabulary, limit: int, together: bool = False
) -> list[list[int]]:
    """The tokens between each prefix and its end. `together`, all processes make equally many passes."""
    rules = None
    if prefixes[0, -1] != vocabulary.no_timestamps:
        settings = SimpleNamespace(
            no_timestamps_token_id=vocabulary.no_timestamps,
            eos_token_id=vocabulary.end,
            max_initial_timestamp_index=FIRST_TIMESTAMP_WITHIN,
        )
        rules = WhisperTimeStampLogitsProcessor(settings, prefixes.shape[1])  # type: ignore[arg-type]
    head = network.head(model).narrowed(heard.dtype)
    memory: network.Memory = [[] for _ in model.model.decoder.layers]
    rows, sequences, new = list(range(len(heard))), prefixes, prefixes
    results: list[list[int]] = [[] for _ in rows]
    ended: set[int] = set()
    for number in range(min(limit, vocabulary.most_labels - prefixes.shape[1])):
        logits = allowed(
            head.logits(network.decode(model, new, heard, memory)[:, -1]), vocabulary, number == 0
        )
        new = likeliest(rules(sequences, logits) if rules else logits)[:, None]
        sequences = torch.cat([sequences, new], 1)
        for row, token in zip(rows, new[:, 0].tolist(), strict=True):
            if token == vocabulary.end:
                ended.add(row)
            elif row not in ended:
                results[row].append(token)
        going = [place for place, row in enumerate(rows) if row not in ended]
        if not (highest(len(going), heard.device) if together else going):
            break
        if len(going := going or [0]) < len(rows):
            rows, sequences, new = [rows[place] for place in going], sequences[going], new[going]
            for kept in memory:
                kept[:] = [one[going] for one in kept]
    return results


def detect_languages(model: Any, heard: Tensor, vocabulary: Vocabulary) -> Tensor:
    """The log-odds of each of the vocabulary's languages."""
    start = torch.full((len(heard), 1), vocabulary.start, device=heard.device)
    logits = network.head(model).narrowed(heard.dtype).logits(network.decode(model, start, heard)[:, 0])
    return logits[:, list(vocabulary.languages.values())].float().log_softmax(-1)
