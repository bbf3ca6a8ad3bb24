"""Finds and builds timm models: by name, from the Hub, from a folder, or built in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from timm.models import group_parameters, resolve_model_input_args
from torch import nn

from stoker.errors import InputError, suggest
from stoker.files import whole_folder
from stoker.nn.widths import load_weights

# Each is a timm architecture with arguments, so that timm loads the trained model by itself.
BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "vit_relpos_152m": (
        "vit_relpos_base_patch16_rpn_224",
        {"embed_dim": 1024, "num_heads": 16, "qk_norm": True},
    ),
}


@contextmanager
def explained(name: str, action: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # timm, the Hub's client and each model raise their own
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"Model {name} {action}: {cause}. {fix}.") from None


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Building a model draws its first weights, which must not disturb a run's own randomness."""
    with (
        explained(str(folder), "cannot be loaded", "Restore the folder from a copy"),
        torch.random.fork_rng([]),
    ):
        yield


class Backbone:
    """A model's definition, without its weights."""

    def __init__(self, name: str, args: dict[str, Any], size: tuple[int, int] | None) -> None:
        self.name = name
        source, built_in_args = BUILT_IN.get(name) or (_timm_source(name), {})
        wanted = {"img_size": size} if size else None
        with explained(name, "cannot be found", "Give a timm model's name, Hub name or folder"):
            self.arguments = resolve_model_input_args(source, wanted, **(built_in_args | args))
        self.config: dict[str, Any] = self.arguments["pretrained_cfg"]
        self.size: tuple[int, int] = size or tuple(self.config["input_size"][1:])
        places = ("hf_hub_id", "url", "file")
        self.has_weights = name not in BUILT_IN and any(self.config.get(place) for place in places)
        self._options: dict[frozenset[tuple[int, int]], dict[str, Any] | None] = {frozenset(): {}}

    def build(self, pretrained: bool, **options: Any) -> Any:
        fix = "Check model.args, model.drop_path and data.image_size"
        if pretrained:
            fix = "Check your network, `hf auth login` and model.args, or set model.pretrained=false"
        with explained(self.name, "cannot be built", fix):
            return timm.create_model(**(self.arguments | options), pretrained=pretrained)

    def definition(self) -> tuple[str, dict[str, Any]]:
        """timm's name and arguments, which name no file and no repository."""
        args = {key: value for key, value in self.arguments.items() if not key.startswith("pretrained_")}
        return args.pop("model_name"), args

    def revision(self) -> str | None:
        """The Hub commit that `build` took the weights from, which names their folder in the Hub's cache."""
        if place := self.config.get("hf_hub_id"):
            repository, _, branch = place.partition("@")
            for name in ("model.safetensors", self.config.get("hf_hub_filename") or "pytorch_model.bin"):
                if isinstance(file := try_to_load_from_cache(repository, name, revision=branch or None), str):
                    return Path(file).parent.name
        return None

    def pinned_to(self, revision: str) -> dict[str, Any]:
        """What `build` needs to take the weights from this Hub commit."""
        repository = self.config["hf_hub_id"].partition("@")[0]
        return {"pretrained_cfg": self.config | {"hf_hub_id": f"{repository}@{revision}"}}

    def skeleton(self, **options: Any) -> Any:
        """The model's shapes, in no memory."""
        with torch.device("meta"):
            return self.build(pretrained=False, **options)

    def options_for_sizes(self, sizes: list[tuple[int, int]]) -> dict[str, Any] | None:
        """What `build` needs for the model to take all these sizes. None if it cannot."""
        others = frozenset(sizes) - {self.size}
        if others not in self._options:
            options = {"dynamic_img_size": True} if self.config.get("fixed_input_size") else {}
            try:
                model = self.skeleton(**options)
                for size in others:
                    self.try_size(model, size)
                self._options[others] = options
            except InputError:
                self._options[others] = None
        return self._options[others]

    def try_size(self, skeleton: nn.Module, size: tuple[int, int]) -> None:
        problem = f"cannot take images of {size[0]}x{size[1]}"
        with explained(self.name, problem, "Set data.image_size"), torch.no_grad(), torch.device("meta"):
            output = skeleton.eval()(torch.empty(2, 3, *size))
        if getattr(output, "ndim", None) != 2:
            raise InputError(f"Model {self.name} does not give one score per class. Check model.args.")


def _timm_source(name: str) -> str:
    if Path(name).is_absolute() and Path(name).is_dir():
        return f"local-dir:{whole_folder(Path(name) / 'model') or name}"
    if name.startswith(("hf-hub:", "hf_hub:")):
        return name
    # timm's own Hub models are in its registry too, which needs no network.
    plain = name.removeprefix("timm/")
    if timm.is_model(plain):
        return plain
    if name.count("/") == 1 and not name.startswith((".", "/")):
        return f"hf-hub:{name}"
    hint = suggest(name, [*BUILT_IN, *timm.list_models()])
    raise InputError(f"model.name: {name} is not a timm model, a Hub name or a model's folder.{hint}")


def layers_by_depth(model: Any, head: list[str]) -> list[list[str]]:
    """The stem, each block, and last the head."""
    matcher = model.group_matcher(coarse=False) if hasattr(model, "group_matcher") else {}
    groups = [
        [name for name in names if name not in head] for names in group_parameters(model, matcher).values()
    ]
    return [*(names for names in groups if names), head]


def layers_by_stage(model: nn.Module, prefix: str, ends: list[str] | None = None) -> list[list[str]]:
    """The stages of the body at `prefix`, each of which ends in a map that it hands on; then all the rest."""
    body: Any = model.get_submodule(prefix)
    ends = ends or [entry["module"] for entry in getattr(body, "feature_info", [])]
    ends = [f"{end}.".replace(".", "_") for end in ends]  # timm flattens some lists into names like these
    stages: list[list[str]] = [[]]
    within = None
    for name, module in body.named_modules():
        flat = f"{name}.".replace(".", "_")
        if within and not flat.startswith(within):
            stages, within = [*stages, []], None
        within = within or (flat if flat in ends else None)
        path = f"{prefix}.{name}".rstrip(".")
        stages[-1] += [own for own, _ in module.named_parameters(path, recurse=False)]
    inside = {name for names in stages for name in names}
    return [*filter(None, stages), [name for name, _ in model.named_parameters() if name not in inside]]


def freeze(model: nn.Module, layers: list[list[str]]) -> None:
    for names in layers:
        for name in names:
            model.get_parameter(name).requires_grad_(False)


def load_folder(folder: Path, **options: Any) -> nn.Module:
    """A model in timm's format. Only safetensors are read, whatever else the folder holds."""
    with loading(folder):
        model = timm.create_model(f"local-dir:{folder}", pretrained=False, **options)
        load_weights(model, folder)
    return model
