"""Lets a task on images train an `nn.Module` that was given from Python. A run holds its weights only."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.nn.backbones import explained, freeze, loading
from stoker.nn.widths import WEIGHTS, load_weights, save_weights
from stoker.spec import OWN_MODEL
from stoker.tasks.protocol import Data
from stoker.tasks.vision import VisionTask

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def name_of(module: nn.Module) -> str:
    """It differs with the layers, so that another network starts another run."""
    if not isinstance(module, nn.Module):
        raise InputError("model= takes a torch.nn.Module. A model's name goes in model.name.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError(
            "This module has lazy layers. Call it once on a batch, so that they get their sizes."
        )
    layers = [(name, type(own).__name__) for name, own in module.named_modules()]
    shapes = [tuple(tensor.shape) for tensor in module.state_dict().values()]
    return (
        f"{OWN_MODEL}{type(module).__name__}-{xxhash.xxh3_64_hexdigest(repr((layers, shapes)).encode())[:8]}"
    )


class OwnModel(VisionTask):
    """It comes before the task among a class's bases."""

    prefix = ""  # of the module's tensors in the network

    def copy(self) -> nn.Module:
        assert self.module is not None
        model = deepcopy(self.module).cpu()
        for layer in model.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                layer.register_parameter(name, weight)  # where the engine may move it, as it does a new one
        return model

    def network(self) -> nn.Module:
        return self.copy()

    def output(self, model: nn.Module, size: tuple[int, int]) -> object:
        problem = f"cannot take images of {size[0]}x{size[1]}"
        with explained(self.spec.model.name, problem, "Set data.image_size"), torch.no_grad():
            return model.eval()(torch.zeros(2, 3, *size))

    def expected_shape(self) -> tuple[int, ...] | None:
        """Of the output for one image."""
        return None

    def has_batch_norm(self) -> bool:
        return any(isinstance(layer, _BatchNorm) for layer in self.copy().modules())

    def prepare(self) -> Data:
        if self.spec.model.prune or self.spec.model.args:
            raise InputError("A module of your own takes no model.args, and cannot be pruned.")
        data = super().prepare()
        found = getattr(self.output(self.network(), self.size), "shape", None)
        if (wanted := self.expected_shape()) and (found is None or found[1:] != wanted):
            given = "no tensor" if found is None else f"a tensor of shape {tuple(found)}"
            raise InputError(f"For 2 images, your module gives {given}. These classes need {(2, *wanted)}.")
        return data

    def build_model(self, initial_weights: bool) -> nn.Module:
        model = self.network()
        body = self.layers(model)[:-1]
        share = 1 if getattr(self.spec.model, "freeze_backbone", False) else self.spec.train.freeze_early or 0
        freeze(model, body[: int(share * len(body))])
        return model

    def layers(self, model: nn.Module) -> list[list[str]]:
        by_owner: dict[str, list[str]] = {}
        for name, _ in model.named_parameters():
            by_owner.setdefault(name.rpartition(".")[0], []).append(name)
        return list(by_owner.values())

    def speed_up(self, model: nn.Module, device: Device) -> None:
        """Channels-last would break a `view` of the module's own."""
        model.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(), *inputs[1:]))

    def save_model(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        save_weights(weights, folder, is_pruned=False)
        interface = self.interface()
        context = self.spec.data.model_dump(mode="json", include={"mean", "std"}) | interface.preprocessing
        (folder / "preprocessing.json").write_text(
            json.dumps(context | {"labels": interface.labels}), "utf-8"
        )

    def load_model(self, folder: Path) -> nn.Module:
        with loading(folder):
            load_weights(model := self.network(), folder)
        return model


def load_best(module: nn.Module, folder: Path, prefix: str) -> None:
    weights = load_file(folder / WEIGHTS)
    module.load_state_dict({name: weights[prefix + name] for name in module.state_dict()})
