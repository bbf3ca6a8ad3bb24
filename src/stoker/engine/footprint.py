"""What a pass costs, from one forward pass on tensors that have shapes and no memory."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from stoker.engine.batchnorm import batch_norms, is_frozen
from stoker.engine.network import Caller, recomputable
from stoker.engine.sharding import shardable
from stoker.engine.weights import frozen_names
from stoker.hardware import Device
from stoker.tasks.protocol import Batch, Task


@dataclass
class Cost:
    """Of a part of the model. Bytes and operations are per sample, except for `kept_weights`."""

    kept: float = 0  # for the backward pass
    kept_weights: float = 0  # narrowed copies, and whatever else no sample enters
    entering: float = 0
    forward: float = 0
    backward: float = 0
    calls: int = 0


class WeightKind(NamedTuple):
    shardable: bool
    trained: bool
    itemsize: int


@dataclass
class Footprint:
    blocks: list[Cost]  # those that can be recomputed
    rest: Cost = field(default_factory=Cost)
    widest: float = 0  # the largest single activation, per sample
    weights: Counter[WeightKind] = field(default_factory=Counter)
    block_weights: list[int] = field(default_factory=list)  # shardable ones
    trains_batch_norm: bool = False
    saves_frozen: bool = False  # with the best model
    unknown: str | None = None  # why the pass could not be traced


def trace(task: Task, model: nn.Module, batch: Batch, device: Device) -> Footprint:
    """`model` has meta parameters, and is of no use afterwards."""
    task.tune(model, device)
    blocks = recomputable(task, model)
    footprint = Footprint([Cost() for _ in blocks])
    divisible = shardable(model)
    for weight in model.parameters():
        footprint.weights[WeightKind(weight in divisible, weight.requires_grad, weight.itemsize)] += (
            weight.numel()
        )
    footprint.block_weights = [
        sum(weight.numel() for weight in block.parameters() if weight in divisible)
        for block in task.blocks(model)
    ]
    footprint.trains_batch_norm = not all(map(is_frozen, batch_norms(model)))
    footprint.saves_frozen = not set(task.saved_names(model)).isdisjoint(frozen_names(model))
    model.train()
    for norm in batch_norms(model):
        norm.train(batch.samples > 1 and not is_frozen(norm))
    try:
        _Tracer(footprint, batch.samples).run(task, Caller(model), blocks, batch, device)
    except Exception as error:  # such as a model that reads its own values. It may still train well.
        footprint.unknown = str(error).partition("\n")[0] or type(error).__name__
    return footprint


class _Tracer(TorchDispatchMode):
    def __init__(self, footprint: Footprint, samples: int) -> None:
        super().__init__()
        self._footprint, self._samples, self._cost = footprint, max(1, samples), footprint.rest
        # By id, and holding each storage so that its id is not used again.
        self._counted: dict[int, object] = {}
        self._from_samples: dict[int, object] = {}

    def run(self, task: Task, caller: Caller, blocks: list[nn.Module], batch: Batch, device: Device) -> None:
        self._largest_weight = max(caller.parameters(), key=Tensor.numel).shape
        for block, cost in zip(blocks, self._footprint.blocks, strict=True):
            block.forward = self._inside(cost)(block.forward)
            block.register_forward_pre_hook(self._note_input(cost))
        # A GPU that is only described has no kernels to choose from here. The CPU's keep much the same.
        place = device.place if device.place.type == "cuda" and torch.cuda.is_available() else "cpu"

        def fake(tensor: Tensor) -> Tensor:
            result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=place)
            return result.requires_grad_(tensor.requires_grad)

        with ExitStack() as stack:
            # It logs a traceback for each operation that it cannot size.
            log = logging.getLogger(FakeTensorMode.__module__)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            state = {name: fake(one) for name, one in [*caller.named_parameters(), *caller.named_buffers()]}
            tensors = {name: fake(tensor) for name, tensor in batch.tensors.items()}
            self._counted |= _storages(state)
            self._from_samples |= _storages(tensors)
            if device.precision != "fp32":
                stack.enter_context(torch.autocast(torch.device(place).type, device.dtype))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._keep, lambda kept: kept))
            with self:
                functional_call(caller, state, (task.loss, batch.facts | tensors))

    @contextmanager
    def _inside(self, cost: Cost) -> Iterator[None]:
        self._cost = cost
        yield
        self._cost = self._footprint.rest

    def _note_input(self, cost: Cost) -> Any:
        def note(_block: nn.Module, inputs: tuple[Any, ...]) -> None:
            cost.entering = sum(one.nbytes for one in inputs[:1] if isinstance(one, Tensor)) / self._samples

        return note

    def _keep(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in self._counted:
            self._counted[id(storage)] = storage
            if id(storage) in self._from_samples:
                self._cost.kept += storage.nbytes() / self._samples
            else:
                self._cost.kept_weights += storage.nbytes()
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or not (outputs := _storages(result)):
            return result
        self._cost.calls += 1
        if _storages((args, kwargs)).keys() & self._from_samples.keys():
            if getattr(result, "shape", None) != self._largest_weight:  # whose gradient a fused loss may take
                self._from_samples |= outputs
                largest = max(storage.nbytes() for storage in outputs.values()) / self._samples
                self._footprint.widest = max(self._footprint.widest, largest)
            if count := flop_registry.get(func.overloadpacket):
                operations = count(*args, **(kwargs or {}), out_val=result) / self._samples
                factors = [one for one in args if isinstance(one, Tensor) and one.ndim > 1]
                self._cost.forward += operations
                self._cost.backward += operations * min(2, sum(one.requires_grad for one in factors))
        return result


def _storages(tree: Any) -> dict[int, Any]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {id(storage): storage for storage in storages}
