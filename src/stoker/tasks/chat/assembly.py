"""Makes a transformers model ready to tune: its vocabulary, what is frozen, 4-bit weights and adapters."""

from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.nn.adapters import Adapter, linear_layers, projections, replace_layers
from stoker.nn.blocks import repeated_blocks
from stoker.nn.nf4 import NF4
from stoker.nn.projections import Projection
from stoker.nn.token_rows import add_token_rows
from stoker.tasks.chat import fast
from stoker.tasks.chat.pretrained import quiet

SAMPLED_VALUES = 256
# Mamba's mixers use these layers' weights without calling them.
UNCALLED = ("mixer.dt_proj", "mixer.out_proj", "mamba.dt_proj", "mamba.out_proj")


def text_blocks(model: Any) -> list[nn.Module]:
    """Of a vision-language model, only those of the language side."""
    if hasattr(decoder := model.get_decoder(), "layers") and isinstance(decoder.layers, nn.ModuleList):
        return list(decoder.layers)
    return repeated_blocks(decoder)


def adaptable_layers(model: Any) -> list[str]:
    return [name for name in linear_layers(model, text_blocks(model)) if not name.endswith(UNCALLED)]


def signature(model: nn.Module) -> str:
    """Tells one base model from another without reading all of it, whatever its layers are called."""
    samples = (
        weight.detach().flatten()[-SAMPLED_VALUES:].float()
        for weight in model.parameters()
        if weight.ndim == 2
    )
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(sample.numpy().tobytes() for sample in samples)))


def grow_vocabulary(model: Any, size: int) -> None:
    """A new token starts as the mean of the others."""
    if size <= (old := len(model.get_input_embeddings().weight)):
        return
    with quiet():
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if not layer.weight.is_meta:
            # numpy's sum, unlike torch's, is the same with any number of threads.
            mean = layer.weight.data[:old].float().numpy().mean(0, dtype="float64")
            layer.weight.data[old:] = torch.from_numpy(mean)


def assemble(
    model: Any, adapter: Adapter | None, quantize_on: torch.device | None, frozen_dtype: torch.dtype
) -> None:
    """Without an adapter, all of the language side trains."""
    language = {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()}
    trained = set() if adapter else {weight for module in language for weight in module.parameters()}
    for weight in model.parameters():
        weight.requires_grad_(weight in trained)
        weight.data = weight.data.to(
            frozen_dtype if weight.ndim > 1 and weight not in trained else torch.float32
        )
    is_fast, layers = fast.is_fast(model.config), adaptable_layers(model)
    targets = [name for name in adapter.targets if name in layers] if adapter else []
    replace_layers(model, layers if is_fast or quantize_on else targets, quantize_on)
    if quantize_on:  # lets go of the files that the original weights were mapped from
        for weight in model.parameters():
            weight.data = weight.data.clone()
    if adapter:
        if not adapter.targets:
            raise InputError("The model's blocks have no linear layer for LoRA. Set model.lora=none.")
        adapter.attach(model)
        if adapter.token_ids:
            add_token_rows(model, adapter.token_ids)
    if is_fast:
        fast.install(model)


def set_precision(model: nn.Module, device: Device) -> None:
    """Frozen matrices are kept in the type that they are used in."""
    for layer in projections(model).values():
        layer.compute = device.dtype
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.requires_grad:
            weight.data = weight.data.to("meta" if weight.is_meta else device.place, device.dtype)


def count_frozen(model: nn.Module) -> int:
    """A 4-bit matrix counts as the weights that it stands for."""
    packed = [module for module in model.modules() if isinstance(module, NF4)]
    stored = {weight for module in packed for weight in module.parameters()}
    plain = sum(
        weight.numel() for weight in model.parameters() if not weight.requires_grad and weight not in stored
    )
    return plain + sum(module.shape[0] * module.shape[1] for module in packed)


def untied_names(model: nn.Module) -> list[str]:
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return [name for name in model.state_dict() if name not in tied]


def weight_of(model: nn.Module, name: str, merged: bool) -> Tensor:
    """What the model computes with in place of the original's tensor, with or without its adapter."""
    owner, _, part = name.rpartition(".")
    module: Any = model.get_submodule(owner)
    if part == "weight" and isinstance(module, Projection):
        return module.dense_weight(merged).contiguous()
    weight = getattr(module, part).detach()
    if merged and part == "weight" and (own := getattr(module, "token_adapter", None)):
        return weight.float().index_copy(0, own.ids, own.rows.detach().float())
    return weight


def flatten_into(original: nn.Module, model: nn.Module, merged: bool) -> None:
    for name, weight in original.named_parameters():
        weight.data = weight_of(model, name, merged).to(weight.dtype)
