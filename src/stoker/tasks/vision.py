"""What the tasks on images share: a network from pixels to scores, which can be pruned and exported."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stoker.errors import InputError, import_extra, suggest
from stoker.files import checksum, whole_folder
from stoker.hardware import Device
from stoker.nn.backbones import Backbone
from stoker.nn.pixels import normalize
from stoker.nn.surprise import class_surprise
from stoker.nn.widths import WEIGHTS, Shapes, narrow, pruned_shapes
from stoker.spec_vision import VisionSpec, VisionTrain
from stoker.tasks.protocol import Data, Step, Task

IMAGES_FOR_PRUNING, PIXELS_FOR_PRUNING = 32, 1 << 21


class Boxes(NamedTuple):
    """An output that is a list of boxes for each image."""

    columns: Sequence[str]
    paired: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # makes actual and expected ones comparable


class Interface(NamedTuple):
    """What another runtime must know. Without `boxes`, the output has the classes on its second axis."""

    labels: list[str]
    preprocessing: dict[str, Any]
    # Where that is more than stretching a whole frame to the input's size: what else it takes.
    framing: str | None
    boxes: Boxes | None = None


class Reader(Protocol):
    data: Data

    def read_training(self) -> object:
        """Also holds out validation samples, if the spec names none."""

    def read_scored(self, role: str) -> None: ...


class VisionTask(Task):
    spec: VisionSpec
    _pruned: dict[str, Tensor] | None = None  # the initial weights, where this run prunes
    _teacher: nn.Module | None = None

    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def read_splits(self) -> Data:
        """All of `prepare` but the pruning."""

    @abstractmethod
    def head(self, model: nn.Module) -> list[nn.Module]:
        """The layers that give the scores."""

    @abstractmethod
    def speed_up(self, model: nn.Module, device: Device) -> None: ...

    @abstractmethod
    def interface(self) -> Interface: ...

    @property
    def size(self) -> tuple[int, int]:
        assert self.spec.data.image_size
        return self.spec.data.image_size

    def prepare(self) -> Data:
        data = self.read_splits()
        if self.spec.model.prune and len(data.splits["train"]):
            self._prune(data)
        return data

    def read_validation(self) -> Data:
        reader = self.reader()
        if self.spec.data.val is None:
            reader.read_training()
        reader.read_scored("val")
        return reader.data

    def tune(self, model: nn.Module, device: Device) -> None:
        self.speed_up(model, device)
        if self._teacher and (device.place.type != "cuda" or torch.cuda.is_available()):  # or only described
            self.speed_up(self._teacher.to(device.place), device)

    def distilled(self, logits: Tensor, inputs: Tensor) -> dict[str, Tensor]:
        """The loss term that draws a pruned network to its original, summed over the images."""
        if not (self._teacher and self.spec.model.prune):
            return {}
        return {"teacher": self.spec.model.prune.distill * self.teacher_gap(self._teacher, logits, inputs)}

    def teacher_gap(self, teacher: nn.Module, logits: Tensor, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = teacher(inputs).movedim(1, -1).float().log_softmax(-1)
        gaps = wanted.exp() * (wanted - logits.movedim(1, -1).float().log_softmax(-1))
        return gaps.sum() / logits[0, 0].numel()

    def surprise(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        return class_surprise(outputs, generator)

    def suits(self, outputs: Tensor) -> bool:
        """Whether the network that this run starts from, and that gave these, has this run's classes."""
        return outputs.shape[1] == len(self.interface().labels)

    def deployed(self, model: nn.Module) -> nn.Module:
        """What is exported and timed. It takes `inputs`, in their order."""
        return model

    def inputs(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From a batch, or from `images` alone."""
        return {"images": normalize(tensors["images"], self.spec.data)}

    def take_from(self, has_weights: bool, colours: Mapping[str, Any]) -> None:
        """Fills in the keys that follow from the model that the run starts with."""
        model = self.spec.model
        model.fill(pretrained=has_weights)
        if model.pretrained and not has_weights:
            raise InputError(f"Model {model.name} has no pretrained weights. Set model.pretrained=false.")
        self.spec.data.fill(mean=tuple(colours["mean"]), std=tuple(colours["std"]))

    def on_backbone(self, build: Callable[[dict[str, Any]], nn.Module], backbone: Backbone) -> nn.Module:
        """`build` takes timm's description of where the weights are."""
        model = build(
            backbone.pinned_to(self.revision)["pretrained_cfg"] if self.revision else backbone.config
        )
        self.revision = self.revision or backbone.revision()
        return model

    def start_folder(self) -> Path | None:
        """The model's folder, if `model.name` is one or a run."""
        path = Path(self.spec.model.name)
        return whole_folder(path / "model") or whole_folder(path) if path.is_absolute() else None

    @cached_property
    def shapes(self) -> Shapes:
        """Empty unless the network is pruned."""
        return pruned_shapes(folder) if (folder := self.earlier.model or self.start_folder()) else {}

    def head_names(self, model: nn.Module) -> list[str]:
        own = {id(weight) for module in self.head(model) for weight in module.parameters()}
        return [name for name, weight in model.named_parameters() if id(weight) in own]

    def from_start_folder(
        self, build: Callable[[], nn.Module], with_weights: bool, anew: Sequence[str] = ()
    ) -> nn.Module:
        """The network as wide as the one that it starts from. A head for other classes is left as it is."""
        model = build()
        narrow(model, self.shapes, head := self.head_names(model))
        if not with_weights:
            return model
        if (folder := self.start_folder()) is None:
            raise InputError(f"Model {self.spec.model.name} is gone. Restore it, or pass --fresh.")
        own, weights = model.state_dict(), self._pruned or load_file(folder / WEIGHTS)
        weights = weights | {
            name: own[name] for name in head if name in anew or len(own[name]) != len(weights.get(name, ()))
        }
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            cause = " ".join(str(error).split()[:40])
            raise InputError(
                f"The weights of {folder} do not fit: {cause}. Keep its data.image_size and model keys."
            ) from None
        return model

    def _prune(self, data: Data) -> None:
        aim, folder = self.spec.model.prune, self.start_folder()
        assert aim
        if folder is None or not self.spec.model.pretrained:
            raise InputError(
                f"Pruning needs the trained model that it starts from, and {self.spec.model.name} is none. "
                "Give a run as model.name, or put the original back in its place."
            )
        model = self.load_model(folder).eval()
        data.digests["original"] = digest = checksum(folder / WEIGHTS)
        if self.earlier.digests.get("original", digest) != digest:
            raise InputError(f"{folder} is no longer the model that this run was pruned from. Pass --fresh.")
        count = max(2, min(IMAGES_FOR_PRUNING, PIXELS_FOR_PRUNING // (self.size[0] * self.size[1])))
        samples, last = data.splits["train"], Step(1, 1)
        units = samples.units(np.linspace(0, len(samples) - 1, count).astype(int), last)
        images = normalize(samples.batch(units, last).tensors["images"], self.spec.data)
        try:
            with torch.no_grad():
                fits = self.suits(model(images[:1]))
        except (AssertionError, RuntimeError):
            fits = False
        if not fits:
            raise InputError(
                f"{folder} was trained for other classes or another size. Prune on its own data."
            )
        self._teacher = deepcopy(model).requires_grad_(False) if aim.distill else None
        before = self.count_parameters(model)["parameters"]
        chosen = json.loads(self.earlier.digests.get("widths", "[]"))
        pruned = import_extra("stoker.nn.pruning", "prune").prune(
            model, images, self.head(model), aim, chosen, surprise=self.surprise
        )
        data.digests["widths"] = json.dumps(pruned.widths)
        self._pruned, left = model.state_dict(), self.count_parameters(model)["parameters"]
        self.shapes = {name: tensor.shape for name, tensor in self._pruned.items()}
        data.notes.append(f"Pruned {1 - left / before:.1%} of the original's {before:,} parameters.")


def size_at(sizes: Sequence[tuple[int, int]], step: Step) -> tuple[int, int]:
    # Counted from the end, so that even the shortest run finishes at the full size.
    return sizes[-1 - (step.total - step.number) * len(sizes) // step.total]


def class_weights(train: VisionTrain, classes: list[str], seen: np.ndarray) -> np.ndarray:
    """`seen` is how often an epoch meets each class."""
    if (wanted := train.class_weights) == "balanced":
        even = seen.sum() / max(1, np.count_nonzero(seen))
        return np.divide(even, seen, out=np.zeros(len(classes)), where=seen > 0)
    given = wanted or {}
    for name in given.keys() - set(classes):
        raise InputError(f"train.class_weights: {name} is not a class.{suggest(name, classes)}")
    return np.array([given.get(name, 1.0) for name in classes])
