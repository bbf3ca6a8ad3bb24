"""Writes a model of the fast path's families, with its adapter merged, as llama.cpp reads it."""

import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stoker.errors import InputError, StokerError
from stoker.nn import assembly
from stoker.tasks.chat.fast import is_fast
from stoker.tasks.chat.gguf_vocabulary import add_vocabulary
from stoker.tasks.chat.template import Template

TYPES = {
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # where llama.cpp's name is another
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
OUTPUT_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def write(path: Path, model: Any, empty: Any, template: Template, dtype: str) -> None:
    """`empty` is the untouched model, for its weights' names."""
    config = model.config
    if not is_fast(config):
        raise InputError(
            f"GGUF is written for Llama, Mistral, Qwen 2 and 3 and Gemma, not for this {config.model_type}. "
            "Export --format merged, and convert that with llama.cpp's convert_hf_to_gguf.py."
        )
    architecture, (kind, file_type) = ARCHITECTURES.get(config.model_type, config.model_type), TYPES[dtype]
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    # The system's temporary folder is often memory. The writer closes this.
    writer.temp_file = tempfile.SpooledTemporaryFile(1, dir=str(path.parent))  # noqa: SIM115
    try:
        writer.add_name(path.stem.removeprefix("wide-"))
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, empty)
        _add_rotation(writer, model, architecture)
        add_vocabulary(writer, template, len(empty.get_input_embeddings().weight))
        for name in assembly.untied_names(empty):
            values = _converted(
                name, assembly.weight_of(model, name, merged=True).float(), empty, architecture
            )
            fits = values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0
            own = Type.F32 if values.ndim == 1 else kind if fits else Type.F16
            writer.add_tensor(_renamed(name, architecture), gguf.quantize(values.numpy(), own), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def require_readable(path: Path, empty: Any) -> None:
    found = sum(
        int(tensor.n_elements) for tensor in gguf.GGUFReader(path).tensors if "rope" not in tensor.name
    )
    if found != sum(weight.numel() for weight in empty.parameters()):
        raise StokerError("The GGUF file does not hold the model's weights. Nothing was written.")


def _renamed(name: str, architecture: str) -> str:
    module, _, part = name.rpartition(".")
    if not module.startswith("model.layers."):
        return f"{NAMES[module]}.{part}"
    _, _, number, inner = module.split(".", 3)
    names = NAMES | OUTPUT_NORMS if architecture in ("gemma2", "gemma3") else NAMES
    return f"blk.{number}.{names[inner]}.{part}"


def _converted(name: str, values: Tensor, empty: Any, architecture: str) -> Tensor:
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return values + 1
    if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
        # There, the two features that rotate together are neighbours. Here they are half a head apart.
        half = empty.model.layers[0].self_attn.head_dim // 2
        return values.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
    return values


def _add_shape(writer: gguf.GGUFWriter, empty: Any) -> None:
    config, head = empty.config, empty.model.layers[0].self_attn.head_dim
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type in ("gemma2", "gemma3_text"):
        writer.add_sliding_window(config.sliding_window)
        if "full_attention" in config.layer_types:
            writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
    if config.model_type == "gemma2" and config.attn_logit_softcapping:
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)


def _add_rotation(writer: gguf.GGUFWriter, model: Any, architecture: str) -> None:
    rope = model.config.rope_parameters
    if architecture == "gemma3":
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif rope["rope_type"] == "llama3":
        # What each plain frequency is divided by.
        scaled = model.model.rotary_emb.inv_freq.double()
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled), dtype=torch.float64) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy().astype(np.float32))
