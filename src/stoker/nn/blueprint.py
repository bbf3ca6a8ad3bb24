"""Builds, saves and loads a spec's model, from its base and any adapter to start from."""

import copy
import json
import shutil
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from stoker.errors import InputError
from stoker.hardware import choose_device
from stoker.nn import adapters, assembly
from stoker.nn.adapters import Adapter, choose_targets, load_weights
from stoker.nn.pretrained import Pretrained, adapter_folder, model_folder, quiet
from stoker.nn.token_rows import add_token_rows
from stoker.seeding import Stream, torch_seed
from stoker.spec import Spec
from stoker.spec_tuning import TunedModel

RANK = 16
ALPHA_PER_RANK = 2


class Blueprint(ABC):
    """`saved` is the run's own model, if it has one. `revision` pins a base on the Hub."""

    peft_task: ClassVar[str | None] = None

    def __init__(self, spec: Spec, saved: Path | None, revision: str | None) -> None:
        assert isinstance(spec.model, TunedModel)
        self._spec, self._settings, self._saved, self._revision = spec, spec.model, saved, revision
        self.vocabulary_size = 0
        self.token_ids: list[int] = []
        self._signature = ""

    @staticmethod
    @abstractmethod
    def find_loader(name: str, config: Any) -> Any:
        """The transformers class that loads this config. Any other kind of model is refused."""

    @abstractmethod
    def linear_layers(self, model: Any) -> list[str]:
        """The names of those in the blocks."""

    def adaptable_layers(self, model: Any) -> list[str]:
        return self.linear_layers(model)

    @abstractmethod
    def trained_in_full(self, model: Any) -> set[Tensor]:
        """The weights that train where there is no adapter."""

    @abstractmethod
    def install(self, model: Any) -> bool:
        """Gives the model's blocks the task's own forward pass, if there is one. It needs projections."""

    def open(self, name: str | Path, revision: str | None = None) -> Pretrained:
        return Pretrained(str(name), revision, self._spec.run.trust, self.find_loader)

    @cached_property
    def start(self) -> tuple[Path, Adapter, dict[str, Tensor]] | None:
        """The adapter that tuning goes on from. It may be given as the model itself."""
        name = self._settings.adapter or self._settings.name
        if (folder := adapter_folder(name)) is None:
            if self._settings.adapter:
                raise InputError(
                    f"model.adapter: {name} has no {adapters.CONFIG}. Give a LoRA run or PEFT's folder."
                )
            return None
        return folder, *Adapter.read(folder, allows_pickle=not (Path(name) / "spec.yaml").exists())

    @cached_property
    def own(self) -> tuple[Adapter, dict[str, Tensor]] | None:
        is_adapter = self._saved and self._settings.lora
        return Adapter.read(self._saved, allows_pickle=False) if self._saved and is_adapter else None

    @cached_property
    def origin(self) -> Pretrained:
        """The model that the run begins with, or that its adapter goes on."""
        name, revision = model_folder(self._settings.name), self._revision
        if self.own:
            # A folder that holds a model may be the base in a new place. Its signature will tell.
            if not (Path(name) / "config.json").is_file():
                name, revision = self.own[0].base, self.own[0].revision
        elif self.start and not self._settings.adapter:
            name, revision = self.start[1].base, revision or self.start[1].revision
        return self.open(name, revision)

    @cached_property
    def base(self) -> Pretrained:
        """What gives the model its shape. A run with all weights of its own no longer needs its origin."""
        if self._saved and not self.own:
            return self.open(self._saved)
        return self.origin

    def fill_defaults(self) -> None:
        settings = self._settings
        settings.fill(pretrained=True)
        if not settings.pretrained and not settings.model_fields_set & {"lora", "quantize"}:
            settings.lora = None  # frozen, its random layers would stay random
        if self._saved or not (lora := settings.lora):
            return
        if self.start:
            earlier = self.start[1]
            for key, value in (("rank", earlier.rank), ("alpha", earlier.alpha)):
                if getattr(lora, key) not in (None, value):
                    raise InputError(f"The adapter has {key} {value:g}. Leave out model.lora.{key}.")
            lora.fill(rank=earlier.rank, alpha=earlier.alpha)
        lora.fill(rank=RANK)
        lora.fill(alpha=ALPHA_PER_RANK * (lora.rank or 0))

    @cached_property
    def empty(self) -> Any:
        """The untouched model, without weights. Building changes global state: keep it off threads."""
        with torch.device("meta"):
            model = self.base.random(torch.float32)
            assembly.grow_vocabulary(model, self.vocabulary_size)
        return model

    @cached_property
    def adapter(self) -> Adapter | None:
        if not (lora := self._settings.lora):
            return None
        if self.own:
            return self.own[0]
        assert lora.rank and lora.alpha
        layers, earlier = self.adaptable_layers(self.empty), self.start[1].targets if self.start else []
        is_all = lora.targets == ["all-linear"] or not (lora.targets or earlier)
        chosen = layers if is_all else choose_targets(layers, lora.targets or [])
        targets = list(dict.fromkeys([*chosen, *earlier]))
        return Adapter(
            self.base.name, self.base.revision, lora.rank, lora.alpha, lora.dropout, targets, self.token_ids
        )

    def build(self, initial_weights: bool) -> Any:
        if not initial_weights:
            return self._assembled(self.base.random(self._dtype))
        model = self.original()
        if self.start and not self.adapter:  # all weights train, from where the adapter left them
            adapted = self._assembled(self.original(), self.start[1])
            load_weights(adapted, self.start[2], self.start[1].token_ids)
            assembly.flatten_into(model, adapted, merged=True)
        model = self._assembled(model)
        if self.adapter and self.start:
            load_weights(model, self.start[2], self.start[1].token_ids)
        return model

    def original(self, dtype: torch.dtype | None = None) -> Any:
        """The base as transformers loads it, with room for new tokens."""
        if self._settings.pretrained:
            is_a_runs = (Path(self.origin.name).parent / "spec.yaml").exists()
            model = self.origin.load(dtype or self._dtype, allows_pickle=not is_a_runs)
        else:
            with torch.random.fork_rng([]):
                torch.manual_seed(torch_seed(self._spec.train.seed, Stream.INIT, 1))
                model = self.origin.random(self._dtype).to(dtype or self._dtype)
        if self.adapter and dtype is None:
            self._require_own_base(assembly.signature(model))
        assembly.grow_vocabulary(model, self.vocabulary_size)
        return model

    def save(self, weights: dict[str, Tensor], folder: Path, generation_config: Any) -> None:
        if self.adapter:
            notes = {"base_signature": self._signature}
            replace(self.adapter, base=self.base.name, notes=notes).save(
                self.empty, weights, folder, self.peft_task
            )
        else:
            model = copy.copy(self.empty)
            model.generation_config = generation_config
            with quiet():
                model.save_pretrained(folder, state_dict=dict(weights))
        generation_config.save_pretrained(folder)

    def save_merged(self, model: Any, folder: Path, dtype: torch.dtype) -> None:
        empty, weights = copy.deepcopy(self.empty).to(dtype), {}
        for name in assembly.untied_names(empty):
            weight = assembly.weight_of(model, name, merged=True)
            weights[name] = weight.to(dtype) if weight.is_floating_point() else weight
        empty.config.get_text_config().use_cache = True
        with quiet():
            empty.save_pretrained(folder, state_dict=weights, max_shard_size="5GB")
        shutil.copyfile(Path(self._saved or "") / "generation_config.json", folder / "generation_config.json")

    def require_other_place(self, out: Path) -> None:
        if out.resolve() in [
            Path(name) for name in (self.base.name, self._settings.name, self._settings.adapter) if name
        ]:
            raise InputError(f"{out} is the model that the run started from. Choose another --out.")

    def name_base_in(self, folder: Path) -> None:
        """The base may have moved since the adapter was saved."""
        config = json.loads((folder / adapters.CONFIG).read_text(encoding="utf-8"))
        config |= {"base_model_name_or_path": self.base.name, "revision": self.base.revision}
        (folder / adapters.CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")

    def load(self, folder: Path) -> Any:
        if not self.adapter:
            return self._assembled(self.open(folder).load(torch.float32, False))
        adapter, weights = Adapter.read(folder, allows_pickle=False)
        model = self._assembled(self.original())
        if missing := set(adapters.adapter_names(model)) - weights.keys():
            raise InputError(f"The adapter {folder} has no {min(missing)}. Restore its files.")
        load_weights(model, weights, adapter.token_ids)
        return model

    @cached_property
    def _quantizer(self) -> torch.device:
        """Any GPU that is there does it sooner, to the same bits."""
        place = choose_device("cpu" if self._spec.run.device == "cpu" else "auto").place
        return place if place.type == "cuda" else torch.device("cpu")

    @property
    def _dtype(self) -> torch.dtype:
        return self.base.dtype if self._settings.lora else torch.float32

    def _assembled(self, model: Any, adapter: Adapter | None = None) -> Any:
        assembly.grow_vocabulary(model, self.vocabulary_size)
        adapter, layers = adapter or self.adapter, self.linear_layers(model)
        trained = set() if adapter else self.trained_in_full(model)
        for weight in model.parameters():
            weight.requires_grad_(weight in trained)
            weight.data = weight.data.to(self._dtype if weight.ndim > 1 else torch.float32)
        quantize_on = self._quantizer if self._settings.quantize == "nf4" else None
        targets = [name for name in adapter.targets if name in layers] if adapter else []
        adapters.replace_layers(model, layers if self.install(model) or quantize_on else targets, quantize_on)
        if quantize_on:  # lets go of the files that the original weights were mapped from
            for weight in model.parameters():
                weight.data = weight.data.clone()
        if adapter:
            if not adapter.targets:
                raise InputError("The model's blocks have no linear layer for LoRA. Set model.lora=none.")
            adapter.attach(model)
            if adapter.token_ids:
                add_token_rows(model, adapter.token_ids)
        return model

    def _require_own_base(self, signature: str) -> None:
        self._signature = signature
        if self.own and self.own[0].notes.get("base_signature", signature) != signature:
            raise InputError(
                f"The weights of {self.base.name} are not those that the adapter was trained on. "
                "Restore that model, or give its new place as model.name=..."
            )
