"""The fast path: Llama and its kin, run on packed rows with transformers' own modules holding the weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from stoker.nn.head import Head, tie_sparsely
from stoker.nn.projections import project
from stoker.nn.token_rows import head_rows
from stoker.tasks.chat.attention import PackedAttention, Rule
from stoker.tasks.chat.kv_cache import KeyValueCache
from stoker.tasks.chat.packing import as_tensors, pack
from stoker.tasks.chat.sampling import Answers

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
# The other kinds change with the longest sequence of a pass.
FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


def is_fast(config: Any) -> bool:
    if config.model_type not in MODEL_TYPES or not type(config).__module__.startswith("transformers.models."):
        return False
    rope = config.rope_parameters
    kinds = [rope["rope_type"]] if "rope_type" in rope else [one["rope_type"] for one in rope.values()]
    is_odd = config.attention_dropout or getattr(config, "use_bidirectional_attention", False)
    is_partial = rope.get("partial_rotary_factor", 1) != 1 or "AutoModelForCausalLM" in getattr(
        config, "auto_map", {}
    )
    return all(kind in FIXED_ROTATIONS for kind in kinds) and not (is_odd or is_partial)


def install(model: Any) -> None:
    """The layers are still called as modules, so they can be sharded and recomputed."""
    config = model.config
    tie_sparsely(model.model.embed_tokens, model.lm_head)
    for number, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        own = config.sliding_window if config.model_type == "mistral" else None
        # Gemma 3's config may name a cap for attention, but its layers do not apply one.
        cap = config.attn_logit_softcapping if config.model_type == "gemma2" else None
        rule = Rule(attention.scaling, getattr(attention, "sliding_window", own), cap)
        layer.forward = partial(_run_layer, layer, number, rule)


@dataclass
class _Pass:
    attend: Callable[[int, Rule, Tensor, Tensor, Tensor], Tensor]
    rotations: list[tuple[Tensor, Tensor]]  # by layer
    picks: Tensor | None  # the only positions whose final state is needed


def _run_layer(layer: Any, number: int, rule: Rule, states: Tensor, shared: _Pass) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    normed = _normalize(layer.input_layernorm, states)
    queries, keys, values = (
        part.view(len(states), -1, attention.head_dim)
        for part in project(normed, (attention.q_proj, attention.k_proj, attention.v_proj))
    )
    if hasattr(attention, "q_norm"):
        queries, keys = _normalize(attention.q_norm, queries), _normalize(attention.k_norm, keys)
    queries, keys = (_rotate(one, *shared.rotations[number]) for one in (queries, keys))
    mixed = shared.attend(number, rule, queries, keys, values).flatten(1)
    if shared.picks is not None and number == len(shared.rotations) - 1:
        mixed, states = mixed.index_select(0, shared.picks), states.index_select(0, shared.picks)
    (change,) = project(mixed, (attention.o_proj,))

    norms_outputs = hasattr(layer, "pre_feedforward_layernorm")  # Gemma 2 and 3
    states = states + (_normalize(layer.post_attention_layernorm, change) if norms_outputs else change)
    normed = _normalize(
        layer.pre_feedforward_layernorm if norms_outputs else layer.post_attention_layernorm, states
    )
    gate, up = project(normed, (mlp.gate_proj, mlp.up_proj))
    (change,) = project(_Gated.apply(gate, up, mlp.act_fn), (mlp.down_proj,))
    return states + (_normalize(layer.post_feedforward_layernorm, change) if norms_outputs else change)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)


def _normalize(norm: Any, states: Tensor) -> Tensor:
    is_gemma = hasattr(norm, "eps")
    weight, eps = (norm.weight + 1, norm.eps) if is_gemma else (norm.weight, norm.variance_epsilon)
    if states.is_cpu:
        return _RMSNorm.apply(states, weight.float(), eps)
    return rms_norm(states, weight.shape, weight.to(states.dtype), eps)


class _Gated(torch.autograd.Function):
    """Computes the activation again in the backward pass, which spares the largest kind of tensor."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return activation(gate) * up

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            opened = ctx.activation(gate := gate.detach().requires_grad_())
        return *torch.autograd.grad(opened, gate, gradient * up), gradient * opened, None


class _RMSNorm(torch.autograd.Function):
    """The CPU has no kernel for this backward pass, but layer norm's gives it, less one term."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = states.to(torch.float32, copy=True)
        inverse = (
            torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
            .square_()
            .div_(len(weight))
            .add_(eps)
            .rsqrt_()
        )
        ctx.save_for_backward(states, weight, inverse)
        return wide.mul_(inverse).mul_(weight).to(states.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, inverse = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient.contiguous(),
            states,
            weight.shape,
            torch.zeros_like(inverse),
            inverse,
            weight,
            None,
            wanted,
        )
        mean = (gradient @ weight.to(gradient.dtype))[..., None] * inverse / len(weight)
        return of_states.add_(mean.to(of_states.dtype)), of_weight, None


class FastPath:
    def __init__(self, model: Any) -> None:
        self._model, self._dtype = model, model.model.layers[0].mlp.down_proj.compute

    def loss(self, batch: dict[str, Any]) -> Tensor:
        with self._exact():
            return self._head().loss(self._read(batch), batch["targets"])

    def logits(self, batch: dict[str, Any]) -> Iterator[Tensor]:
        """At the positions that have a label, a span at a time."""
        with self._exact():
            states, head = self._read(batch), self._head().narrowed(self._dtype)
            yield from (head.logits(states[span]) for span in head.spans(states))

    def generate(self, prompts: Sequence[np.ndarray], answers: Answers) -> None:
        place = self._model.model.norm.weight.device
        packing, arrays = pack(prompts)
        ends = np.array([packing.places(number)[-1] for number in range(len(prompts))])
        batch = {name: tensor.to(place) for name, tensor in as_tensors(arrays | {"picks": ends}).items()}
        cache = KeyValueCache(packing, batch["positions"], batch["owners"], answers.limit)
        with self._exact():
            head, rows = self._head().narrowed(self._dtype), list(range(len(prompts)))
            states = self._run(batch["tokens"], batch["positions"], cache.attend_to_prompts, batch["picks"])
            while True:
                tokens = answers.choose(rows, head.logits(states))
                if not (going := answers.going(rows)):
                    return
                if cache.is_worth_narrowing(len(going)):
                    cache.narrow(going)
                    rows, tokens = [rows[number] for number in going], tokens[going]
                states = self._run(tokens, cache.advance(), cache.attend, None)

    def _exact(self) -> Any:
        """Each type is chosen here, which spares autocast's checks and copies."""
        return torch.autocast(self._model.model.norm.weight.device.type, enabled=False)

    def _head(self) -> Head:
        own, cap = head_rows(self._model), None
        if self._model.config.model_type in ("gemma2", "gemma3_text"):
            cap = self._model.config.final_logit_softcapping
        return Head(self._model.lm_head.weight, own.rows if own else None, own.ids if own else None, cap)

    def _read(self, batch: dict[str, Any]) -> Tensor:
        attention = PackedAttention(batch["packing"], batch["positions"], batch["owners"])
        return self._run(batch["tokens"], batch["positions"], attention, batch["picks"])

    def _run(self, tokens: Tensor, positions: Tensor, attend: Any, picks: Tensor | None) -> Tensor:
        body = self._model.model
        # The sum over the layers outgrows fp16.
        states = body.embed_tokens(tokens).to(torch.float32 if self._dtype == torch.float16 else self._dtype)
        shared = _Pass(attend, self._rotations(positions), picks)
        for layer in body.layers:
            states = layer(states, shared)
        return _normalize(body.norm, states).to(self._dtype)

    def _rotations(self, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        body, config = self._model.model, self._model.config
        by_layer = config.model_type == "gemma3_text"
        kinds = [(kind,) for kind in config.layer_types] if by_layer else [()] * len(body.layers)
        like, tables = positions.new_empty(0, dtype=self._dtype), {}
        for kind in dict.fromkeys(kinds):
            cos, sin = (table[0, :, None] for table in body.rotary_emb(like, positions[None], *kind))
            first, second = sin.chunk(2, -1)
            tables[kind] = cos, torch.cat([-first, second], -1)
        return [tables[kind] for kind in kinds]
