"""Puts LoRA on a model's linear layers, and reads and writes adapters in PEFT's format."""

import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from stoker.errors import InputError, suggest
from stoker.nn.projections import Projection, is_linear

CONFIG, WEIGHTS, OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
# PEFT's options that change what an adapter computes.
UNSUPPORTED = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)


def linear_layers(model: nn.Module, within: Sequence[nn.Module]) -> list[str]:
    """The names of the linear layers inside these blocks."""
    inside = {module for block in within for module in block.modules()}
    return [name for name, module in model.named_modules() if module in inside and is_linear(module)]


def choose_targets(layers: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """A pattern names the end of a layer's name, as in PEFT, and may hold wildcards."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")

    for pattern in patterns:
        if not any(matches(name, pattern) for name in layers):
            kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(
                f"model.lora.targets: {pattern} is no linear layer of the model's blocks. "
                f"There are: {', '.join(kinds)}.{suggest(pattern, kinds)}"
            )
    return [name for name in layers if any(matches(name, pattern) for pattern in patterns)]


def replace_layers(model: nn.Module, names: Sequence[str], quantize_on: torch.device | None) -> None:
    for name in names:
        model.set_submodule(name, Projection(model.get_submodule(name), quantize_on))


def projections(model: nn.Module) -> dict[str, Projection]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Projection)}


def adapter_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_parameters() if re.search(r"\.(lora_[AB]|token_adapter)\.", name)]


@dataclass
class Adapter:
    """What an adapter's folder says, apart from its weights."""

    base: str
    revision: str | None
    rank: int
    alpha: float
    dropout: float
    targets: list[str]  # whole names of layers
    token_ids: list[int]  # whose rows are trained
    notes: dict[str, str] = field(default_factory=dict)  # kept in the weights' file

    def attach(self, model: nn.Module) -> None:
        layers = projections(model)
        for name in self.targets:
            if name not in layers:
                raise InputError(f"The adapter is for another model: {self.base} has no linear layer {name}.")
            layers[name].add_lora(self.rank, self.alpha / self.rank, self.dropout)

    def save(self, model: nn.Module, weights: dict[str, Tensor], folder: Path, task: str | None) -> None:
        owners = [name.partition(".token_adapter")[0] for name in weights if ".token_adapter." in name]
        config = {
            "peft_type": "LORA",
            "task_type": task,
            "base_model_name_or_path": self.base,
            "revision": self.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha % 1 == 0 else self.alpha,
            "lora_dropout": self.dropout,
            "target_modules": _shortened(self.targets, [name for name, _ in model.named_modules()]),
            "trainable_token_indices": dict.fromkeys(owners, self.token_ids) or None,
            "fan_in_fan_out": type(model.get_submodule(self.targets[0])).__name__ == "Conv1D",
            "bias": "none",
            "inference_mode": True,
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        tensors = {PREFIX + name: tensor for name, tensor in weights.items()}
        save_file(tensors, folder / WEIGHTS, {"format": "pt"} | self.notes)

    @classmethod
    def read(cls, folder: Path, allows_pickle: bool) -> tuple["Adapter", dict[str, Tensor]]:
        try:
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
            weights, notes = _read_weights(folder, allows_pickle)
            odd = [key for key in UNSUPPORTED if config.get(key)]
            odd += ["bias"] * (config.get("bias", "none") != "none")
            odd += [config["peft_type"]] * (config["peft_type"] != "LORA")
            if odd:
                raise InputError(
                    f"The adapter {folder} uses {odd[0]}. Merge it with PEFT, and start from that."
                )
            rank, alpha, ids = (
                int(config["r"]),
                float(config["lora_alpha"]),
                config.get("trainable_token_indices"),
            )
            adapter = cls(
                str(config["base_model_name_or_path"]),
                config.get("revision"),
                rank,
                alpha * math.sqrt(rank) if config.get("use_rslora") else alpha,
                float(config.get("lora_dropout", 0)),
                [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")],
                list(map(int, (next(iter(ids.values())) if isinstance(ids, dict) else ids) or [])),
                notes,
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise InputError(f"The adapter {folder} cannot be read: {error!r}. Restore its files.") from None
        return adapter, weights


def load_weights(model: nn.Module, weights: dict[str, Tensor], token_ids: Sequence[int]) -> None:
    """`token_ids` are the tokens of the given rows. The model may train more."""
    own = dict(model.named_parameters())
    for name, values in weights.items():
        target, rows = own.get(name), slice(None)
        if target is not None and ".token_adapter." in name:
            ids = model.get_submodule(name.rpartition(".")[0]).get_buffer("ids").tolist()
            rows = [ids.index(token) for token in token_ids]  # type: ignore[assignment]
        if target is None or target[rows].shape != values.shape:
            raise InputError(f"The adapter's {name} does not fit the model. Check that this is its base.")
        target.data[rows] = values.to(target.dtype)


def _read_weights(folder: Path, allows_pickle: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    notes: dict[str, Any] = {}
    if allows_pickle and (folder / OLD_WEIGHTS).is_file() and not (folder / WEIGHTS).is_file():
        weights = torch.load(folder / OLD_WEIGHTS, "cpu", weights_only=True)
    else:
        with safe_open(folder / WEIGHTS, "pt") as file:
            weights, notes = load_file(folder / WEIGHTS), file.metadata() or {}
    return {name.removeprefix(PREFIX): tensor for name, tensor in weights.items()}, notes


def _shortened(targets: Collection[str], names: Sequence[str]) -> list[str]:
    """Just the kinds of layer, such as `q_proj`, if that names no others. Servers expect this form."""
    kinds = {name.rpartition(".")[2] for name in targets}
    is_exact = {name for name in names if name.rpartition(".")[2] in kinds} == set(targets)
    return sorted(kinds if is_exact else targets)
