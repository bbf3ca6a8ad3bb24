"""Works on a transformers model that carries projections and adapters, and turns it back into a plain one."""

import math
from collections.abc import Collection
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from stoker.hardware import Device
from stoker.nn.adapters import adapter_names, projections
from stoker.nn.nf4 import NF4
from stoker.nn.pretrained import quiet
from stoker.nn.projections import Projection

SAMPLED_VALUES = 256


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


def set_precision(model: nn.Module, device: Device, exact: Collection[Tensor] = ()) -> None:
    """Frozen matrices are kept in the type that they are used in, unless they are saved with the others."""
    for layer in projections(model).values():
        layer.compute = device.dtype
    if not adapter_names(model) and any(weight.requires_grad for weight in model.parameters()):
        return
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.requires_grad and weight not in exact:
            weight.data = weight.data.to("meta" if weight.is_meta else device.place, device.dtype)


def count_parameters(model: nn.Module) -> dict[str, int]:
    """A 4-bit matrix counts as the weights that it stands for."""
    packed = [module for module in model.modules() if isinstance(module, NF4)]
    stored = {weight for module in packed for weight in module.parameters()}
    plain = [weight for weight in model.parameters() if weight not in stored]
    return {
        "parameters": sum(map(Tensor.numel, plain)) + sum(math.prod(module.shape) for module in packed),
        "trainable_parameters": sum(weight.numel() for weight in plain if weight.requires_grad),
    }


def layers_by_depth(model: nn.Module, parts: list[nn.Module]) -> list[list[str]]:
    """The parameters of each part, and last all others."""
    names = {weight: name for name, weight in model.named_parameters()}
    return [
        [names.pop(weight) for weight in part.parameters() if weight in names] for part in [*parts, model]
    ]


def saved_names(model: nn.Module) -> list[str]:
    return adapter_names(model) or untied_names(model)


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
