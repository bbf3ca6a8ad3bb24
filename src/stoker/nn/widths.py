"""Gives a network the narrower layers of its pruned weights, so that the weights alone describe it."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.errors import InputError
from stoker.media.spill import spill

WEIGHTS = "model.safetensors"
Shapes = Mapping[str, Sequence[int]]


def save_weights(weights: Mapping[str, Tensor], folder: Path, is_pruned: bool) -> None:
    widened = {
        name: spill(tensor.float()) if tensor.dtype == torch.bfloat16 else tensor
        for name, tensor in weights.items()
    }
    save_file(widened, folder / WEIGHTS, {"pruned": "true"} if is_pruned else None)


def load_weights(model: nn.Module, folder: Path) -> None:
    narrow(model, pruned_shapes(folder))
    model.load_state_dict(load_file(folder / WEIGHTS))


def pruned_shapes(folder: Path) -> Shapes:
    """Empty unless the folder holds a pruned model."""
    if not (folder / WEIGHTS).is_file():
        return {}
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            names = file.keys() if "pruned" in (file.metadata() or {}) else []
            return {name: file.get_slice(name).get_shape() for name in names}
    except SafetensorError as error:
        raise InputError(f"{folder / WEIGHTS} cannot be loaded: {error}. Restore it from a copy.") from None


def narrow(model: nn.Module, shapes: Shapes, keeping_rows: Collection[str] = ()) -> None:
    """The tensors in `keeping_rows` keep their outputs, as a head for other classes must."""
    for prefix, module in model.named_modules():
        if not isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.GroupNorm | _BatchNorm):
            continue
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            shape = list(shapes.get(f"{prefix}.{name}", tensor.shape))
            if f"{prefix}.{name}" in keeping_rows:
                shape[0] = len(tensor)
            if shape != list(tensor.shape):
                part = tensor.detach()[tuple(map(slice, shape))].clone()
                setattr(module, name, nn.Parameter(part) if isinstance(tensor, nn.Parameter) else part)
    restate_widths(model)


def restate_widths(model: nn.Module) -> None:
    """Makes each layer's stated sizes those of its weights."""
    from timm.layers import Attention  # timm takes a second to load, and only some tasks need it

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
        elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            if 1 < module.groups == module.out_channels == module.in_channels:
                module.groups = len(module.weight)
            sides = len(module.weight), module.weight.shape[1] * module.groups
            module.out_channels, module.in_channels = reversed(sides) if module.transposed else sides
        elif isinstance(module, nn.GroupNorm) and module.affine:
            module.num_groups = len(module.weight) * module.num_groups // module.num_channels
            module.num_channels = len(module.weight)
        elif isinstance(module, _BatchNorm) and module.running_mean is not None:
            module.num_features = len(module.running_mean)
        elif type(module) is Attention:
            module.attn_dim = module.proj.weight.shape[1]
            module.num_heads = module.attn_dim // module.head_dim
