"""All that the engine and the commands know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stoker.errors import Fault, InputError
from stoker.hardware import Device
from stoker.nn.blocks import repeated_blocks
from stoker.nn.widths import load_weights, save_weights
from stoker.spec import Spec
from stoker.spec_own import OwnSpec

Metrics = dict[str, Any]  # numbers at the top level are logged; lists and mappings are detail


class Step(NamedTuple):
    number: int  # from 1
    total: int


class Unit(NamedTuple):
    """Samples that must share a pass: one image, a mixup pair, a packed row."""

    position: int  # within the step; seeds the unit's randomness
    indices: tuple[int, ...]
    # Where samples differ in size: this unit's share of the largest. A pass is then filled by size.
    size: float | None = None


@dataclass
class Batch:
    """The input of one forward pass."""

    tensors: dict[str, Tensor]
    samples: int  # 0 if none could be read
    counts: dict[str, float] = field(default_factory=dict)  # each loss term's denominator
    skipped: list[Fault] = field(default_factory=list)
    facts: dict[str, Any] = field(
        default_factory=dict
    )  # reach the task with the tensors, but stay on the host

    def pin_memory(self) -> "Batch":
        self.tensors = {name: tensor.pin_memory() for name, tensor in self.tensors.items()}
        return self

    def on(self, device: torch.device) -> dict[str, Any]:
        pinned = device.type == "cuda"
        return self.facts | {
            name: tensor.to(device, non_blocking=pinned) for name, tensor in self.tensors.items()
        }


class Samples(ABC):
    """One split. It is copied to loader workers, so it holds arrays, not Python objects per sample."""

    fingerprint: str  # changes with the content, not with its place
    ample_on_a_cpu: int | None = None  # the micro-batch past which a CPU gains no speed

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        """Loads these units: augmented for a training step, or as they are for validation."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Where the user finds this sample."""

    def mapped_bytes(self) -> int:
        """The size of the cache files that batches are read from."""
        return 0

    def largest(self, count: int) -> np.ndarray:
        """The samples that need the most memory. A plan must fit these, at the run's last step."""
        return np.arange(count) % len(self)

    def sources(self) -> list[tuple[int, float]]:
        """The size and weight of each source, in index order."""
        return [(len(self), 1.0)]

    def shards(self) -> np.ndarray | None:
        """Where sources are streamed: each sample's shard within its source, or -1 if it is at hand."""
        return None

    def units(self, indices: np.ndarray, step: Step | None) -> list[Unit]:
        """Groups a step's samples, without loading them."""
        return [Unit(position, (int(index),)) for position, index in enumerate(indices)]

    def cost(self, step: Step) -> float:
        """This step's work relative to that of the `largest` samples at the last step, for time estimates."""
        return 1.0

    def validation_pass(self, micro_batch: int) -> int:
        """How many samples are scored at a time, where this many units train."""
        return micro_batch

    def showcase(self) -> Batch | None:
        """The few samples that each validation illustrates."""
        return None


@dataclass
class Data:
    splits: dict[str, Samples] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)  # samples that cannot be used, and are left out
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(
        default_factory=dict
    )  # the run keeps these, and hands them back in `Earlier`
    findings: dict[str, Any] = field(default_factory=dict)  # more fields for `check`


class Earlier(NamedTuple):
    """What a run that has begun knows, so that it outlives its base model and a file that goes bad."""

    model: Path | None
    digests: dict[str, str]


class Export(NamedTuple):
    format: str
    dtype: str | None
    out: Path
    draft: Path  # the file or the empty folder to write, which then moves to `out` with the files beside it
    samples: Samples | None


class Predictor(ABC):
    """A trained model that stays in memory."""

    @abstractmethod
    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """One result per input, in order. That of an unreadable input holds `error`."""

    @abstractmethod
    def __call__(self, inputs: Any) -> Any:
        """The result for one input, or a list for several. An unreadable input raises."""

    def is_several(self, inputs: Any) -> bool:
        """Whether this is a collection of inputs. Text, bytes and the array of one image are not."""
        if hasattr(inputs, "shape"):
            return len(inputs.shape) not in (2, 3)
        return isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes)

    def configure(self, **options: Any) -> None:
        if options:
            raise InputError(f"This run's task has no option --{next(iter(options)).replace('_', '-')}.")

    def write_to(self, folder: Path) -> None:  # noqa: B027
        """From now on, each input's files go here, if the task has any."""

    def converse(self, lines: Iterable[str], write: Callable[[str], None]) -> None:
        """Answers each line as it comes."""
        raise InputError("Give something to predict, as in: stoker predict RUN photo.jpg")

    def predict_all(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        results = []
        for result in self.stream(inputs):
            if "error" in result:
                raise InputError(f"Input {result['input']}: {result['error']}.")
            results.append(result)
        return results


class Task(ABC):
    spec_type: ClassVar[type[Spec]] = OwnSpec  # of a task of the user's own
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)  # of the other metrics, more is
    scores_untuned: ClassVar[bool] = False  # whether the model is validated before its first step

    def __init__(self, spec: Spec, earlier: Earlier | None = None, module: nn.Module | None = None) -> None:
        self.module = module  # the user's own network
        self.spec, self.earlier = spec, earlier or Earlier(None, {})
        # The Hub commit of the initial weights. `build_model` loads this one if it is set, else sets it.
        self.revision: str | None = None

    @abstractmethod
    def prepare(self) -> Data:
        """Scans every split, and fills in the spec's open keys from the data and the model."""

    def read_validation(self) -> Data:
        """Scans just what validation needs. The spec is already filled in."""
        return self.prepare()

    @abstractmethod
    def build_model(self, initial_weights: bool) -> nn.Module:
        """Without `initial_weights` nothing is downloaded, and it works on the meta device."""

    def layers(self, model: nn.Module) -> list[list[str]]:
        """Parameter names by depth, input first. The last layer is the new, untrained one."""
        return [[name for name, _ in model.named_parameters()]]

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """What is sharded and recomputed one by one, input first. Each pass calls each of them once."""
        return repeated_blocks(model)

    def count_parameters(self, model: nn.Module) -> dict[str, int]:
        weights = list(model.parameters())
        return {
            "parameters": sum(weight.numel() for weight in weights),
            "trainable_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        }

    def tune(self, model: nn.Module, device: Device) -> None:  # noqa: B027
        """Picks layouts and kernels that give the same result sooner on this device."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each term summed over the batch, in fp32. The engine divides by the step's counts."""

    @abstractmethod
    def measure(self, model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Values that add up over batches with `+`: counts, sums, lists."""

    @abstractmethod
    def metrics(self, totals: dict[str, Any]) -> Metrics: ...

    def merit(self, metric: str, value: float) -> float:
        """Higher is better."""
        return -value if metric in self.lower_is_better else value

    def illustrate(self, model: nn.Module, batch: dict[str, Any]) -> list[dict[str, str]]:
        """The `input`, `expected` and `output` of each sample of a showcase. All processes run it alike."""
        return []

    def pictures(self, totals: dict[str, Any], samples: Any) -> list[dict[str, Any]]:
        """Thumbnails for the report, from what `measure` kept of these validation samples."""
        return []

    def saved_names(self, model: nn.Module) -> list[str]:
        """The tensors that `save_model` is given."""
        return list(model.state_dict())

    def save_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Runs on a thread beside training, so it must not draw from torch's global generator."""
        save_weights(weights, folder, is_pruned=False)

    def load_model(self, folder: Path) -> nn.Module:
        with torch.random.fork_rng([]):
            load_weights(model := self.build_model(initial_weights=False), folder)
        return model

    def predictor(self, model: nn.Module, device: Device, batch_size: int) -> Predictor:
        raise InputError(
            f"{type(self).__name__} has no `predictor`. Give it one, or load model/model.safetensors."
        )

    def export(self, model: nn.Module, job: Export) -> dict[str, Any]:
        """Writes a format of the task's own, and says how it compared in its `runtime`."""
        raise NotImplementedError

    @staticmethod
    def write_demo(folder: Path) -> tuple[dict[str, Any], list[Any]]:
        """Generates data. Returns the spec's keys for training on it, and inputs to predict."""
        raise NotImplementedError
