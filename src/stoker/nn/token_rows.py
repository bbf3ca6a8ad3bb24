"""Trains a few tokens' rows of an embedding and a head that are otherwise frozen."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear


class TokenRows(nn.Module):
    """The rows replace the frozen ones. The names are those of PEFT's trainable tokens."""

    ids: Tensor

    def __init__(self, ids: Sequence[int], matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self.trainable_tokens_delta = nn.Parameter(matrix.detach()[list(ids)].float())

    @property
    def rows(self) -> Tensor:
        return self.trainable_tokens_delta


def add_token_rows(model: Any, ids: Sequence[int]) -> None:
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    table.token_adapter = TokenRows(ids, table.weight)
    if head.weight is not table.weight:
        head.token_adapter = TokenRows(ids, head.weight)
    table.register_forward_hook(_embed)
    head.register_forward_hook(partial(_score, getattr(head, "token_adapter", table.token_adapter)))


def head_rows(model: Any) -> TokenRows | None:
    shared = getattr(model.get_input_embeddings(), "token_adapter", None)
    return getattr(model.get_output_embeddings(), "token_adapter", shared)


def _embed(table: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    own = table.token_adapter
    is_own, slot = (inputs[0][..., None] == own.ids).max(-1)
    rows = embedding(slot, own.rows) * getattr(table, "embed_scale", 1)
    return torch.where(is_own[..., None], rows.to(outputs.dtype), outputs)


def _score(own: TokenRows, head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias[own.ids].to(logits.dtype)
    scores = linear(inputs[0].to(logits.dtype), own.rows.to(logits.dtype), bias)
    return logits.index_copy(-1, own.ids, scores)
