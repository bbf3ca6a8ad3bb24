"""Whisper's forward pass, with transformers' own modules holding the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, gelu

from stoker.nn.attention import fused_attention
from stoker.nn.head import Head, tie_sparsely
from stoker.nn.projections import project
from stoker.tasks.transcribe.features import log_mel, masked, mel_filters

# Keys and values, by layer: of the tokens so far, and of the audio.
Memory = list[list[Tensor]]


def install(model: Any) -> None:
    """The layers are still called as modules, so they can be sharded and recomputed."""
    encoder = model.model.encoder
    encoder.register_buffer(
        "filters", torch.from_numpy(mel_filters(model.config.num_mel_bins)), persistent=False
    )
    tie_sparsely(model.model.decoder.embed_tokens, model.proj_out)
    for layer in encoder.layers:
        layer.forward = partial(_encoder_layer, layer)
    for layer in model.model.decoder.layers:
        layer.forward = partial(_decoder_layer, layer)


def features(model: Any, batch: dict[str, Any]) -> Tensor:
    values = log_mel(batch["audio"], model.model.encoder.filters)
    return (
        masked(values, batch["masked_frames"], batch["masked_bands"]) if "masked_frames" in batch else values
    )


def encode(model: Any, values: Tensor) -> Tensor:
    encoder = model.model.encoder
    stem = gelu(encoder.conv2(gelu(encoder.conv1(values))))
    states = stem.mT.to(torch.float32, memory_format=torch.contiguous_format) + encoder.embed_positions.weight
    states = dropout(states, encoder.dropout, encoder.training)
    for layer in encoder.layers:
        states = layer(states)
    return encoder.layer_norm(states).to(compute_type(model))


def decode(model: Any, tokens: Tensor, heard: Tensor, memory: Memory | None = None) -> Tensor:
    """The final states. With a `memory`, these tokens follow those that it holds, and join them."""
    decoder = model.model.decoder
    done = memory[0][0].shape[2] if memory and memory[0] else 0
    states = (
        decoder.embed_tokens(tokens).float() + decoder.embed_positions.weight[done : done + tokens.shape[1]]
    )
    states = dropout(states, decoder.dropout, decoder.training)
    for number, layer in enumerate(decoder.layers):
        # A function, because sharding would hand the layer a copy of a list.
        remember = None if memory is None else partial(_remember, memory[number])
        states = layer(states, heard, remember)
    return decoder.layer_norm(states).to(compute_type(model))


def head(model: Any) -> Head:
    return Head(model.proj_out.weight, None, None, None)


def compute_type(model: Any) -> torch.dtype:
    return model.model.decoder.layers[0].fc1.compute


def labelled_states(model: Any, heard: Tensor, batch: dict[str, Any]) -> Tensor:
    return decode(model, batch["inputs"], heard).flatten(0, 1).index_select(0, batch["picks"])


def _remember(kept: list[Tensor], own: list[Tensor], of_audio: Callable[[], list[Tensor]]) -> list[Tensor]:
    if kept:
        kept[:2] = [torch.cat(pair, 2) for pair in zip(kept[:2], own, strict=True)]
    else:
        kept[:] = [*own, *(one.contiguous() for one in of_audio())]
    return kept


def _heads(attention: Any, states: Tensor, *names: str) -> list[Tensor]:
    parts = project(states.flatten(0, 1), [getattr(attention, f"{name}_proj") for name in names])
    return [part.view(*states.shape[:2], -1, attention.head_dim).transpose(1, 2) for part in parts]


def _attend(attention: Any, queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool = False) -> Tensor:
    share = attention.dropout * attention.training
    if queries.is_cpu and queries.dtype == torch.bfloat16 and queries.shape[2] > 1 and not is_causal:
        # There, plain products take half the time of torch's kernel.
        rows = zip(queries * attention.scaling, keys, values, strict=True)
        mixed = torch.stack(
            [dropout((query @ key.mT).softmax(-1), share) @ value for query, key, value in rows]
        )
    else:
        mixed = fused_attention(queries, keys, values, dropout_p=share, is_causal=is_causal)
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))


def _add(layer: Any, states: Tensor, change: Tensor) -> Tensor:
    return states + dropout(change, layer.dropout, layer.training)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    inner = layer.activation_fn(layer.fc1(layer.final_layer_norm(states)))
    return _add(layer, states, layer.fc2(dropout(inner, layer.activation_dropout, layer.training)))


def _encoder_layer(layer: Any, states: Tensor) -> Tensor:
    queries, keys, values = _heads(layer.self_attn, layer.self_attn_layer_norm(states), "q", "k", "v")
    return _feed_forward(layer, _add(layer, states, _attend(layer.self_attn, queries, keys, values)))


def _decoder_layer(layer: Any, states: Tensor, heard: Tensor, remember: Any) -> Tensor:
    queries, *own = _heads(layer.self_attn, layer.self_attn_layer_norm(states), "q", "k", "v")
    of_audio = partial(_heads, layer.encoder_attn, heard, "k", "v")
    keys, values, audio_keys, audio_values = remember(own, of_audio) if remember else [*own, *of_audio()]
    states = _add(
        layer, states, _attend(layer.self_attn, queries, keys, values, is_causal=queries.shape[2] > 1)
    )
    (queries,) = _heads(layer.encoder_attn, layer.encoder_attn_layer_norm(states), "q")
    return _feed_forward(
        layer, _add(layer, states, _attend(layer.encoder_attn, queries, audio_keys, audio_values))
    )


def hear(model: Any, batch: dict[str, Any]) -> Tensor:
    return encode(model, features(model, batch))
