"""Moves whole weights into and out of a model that may be sharded, one tensor at a time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from stoker.engine.network import Network
from stoker.engine.optimizers import narrow_weights
from stoker.engine.sharding import local
from stoker.errors import StokerError
from stoker.media.spill import spill
from stoker.tasks.protocol import Task

Weights = dict[str, Tensor]


@contextmanager
def _parameters_moved(move: Callable[[nn.Parameter], Tensor | None]) -> Iterator[None]:
    """Moves each parameter as it is made. Buffers are left alone: only building can fill some of them."""

    def moved(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not weight.is_meta and (tensor := move(weight)) is not None:
            other = nn.Parameter(tensor, weight.requires_grad)
            vars(other).update(vars(weight))  # transformers marks the loaded ones, and randomises all others
            torch.utils.swap_tensors(weight, other)

    with register_module_parameter_registration_hook(moved):
        yield


def skeleton(task: Task) -> nn.Module:
    """The task's model with its parameters on the meta device."""
    with _parameters_moved(lambda weight: weight.detach().to("meta")), torch.random.fork_rng([]):
        model = task.build_model(initial_weights=False)
    narrow_weights(model, task.spec.train)
    return model


def spilled(build: Callable[[], nn.Module]) -> Weights:
    """The weights of a model that is built in mapped files, so it need not fit in memory."""

    def is_mapped(weight: Tensor) -> bool:
        return weight.is_shared() or not weight.untyped_storage().resizable()

    with _parameters_moved(lambda weight: None if is_mapped(weight) else spill(weight)):
        return _all_tensors(build())


def _all_tensors(model: nn.Module) -> Weights:
    return dict(model.named_buffers()) | model.state_dict()


def frozen_names(model: nn.Module) -> list[str]:
    return [
        name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad
    ]


def digest(weights: Weights, like: nn.Module, names: Collection[str]) -> str:
    """Of these weights as the model would hold them."""
    state, result = like.state_dict(), xxhash.xxh3_128()
    for name in names:
        if name in weights:
            values = weights[name].to("cpu", state[name].dtype).contiguous()
            result.update(values.view(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()


def fill(network: Network, weights: Weights, names: Collection[str]) -> None:
    """Only the first process holds `weights`, and gives them up as it goes."""
    team, place, state = network.team, network.device.place, _all_tensors(network.model)
    for name in names:
        target, own = state[name], local(state[name])
        if team.leads:
            whole = weights.pop(name).to(place, target.dtype).contiguous()
        else:
            whole = torch.empty(target.shape, dtype=target.dtype, device=place)
        if team.size > 1:
            dist.broadcast(whole, 0)
        if isinstance(target, DTensor):
            rows = -(-len(whole) // team.size)
            whole = whole[team.rank * rows : (team.rank + 1) * rows]
        own.copy_(whole)
        team.pulse.beat()


def collect(network: Network) -> Weights:
    """A copy on the first process's host of all that the task saves."""
    weights, state = {}, network.model.state_dict()
    for name in network.task.saved_names(network.model):
        if isinstance(tensor := state[name], DTensor):
            whole = tensor.to(network.device.place).full_tensor()  # type: ignore[attr-defined]
            if network.team.leads:
                weights[name] = spill(whole)
        elif network.team.leads:
            weights[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        network.team.pulse.beat()
    return weights


def require_finite(network: Network, step: int) -> None:
    state, frozen = network.model.state_dict(), set(frozen_names(network.model))
    tensors = [local(state[name]) for name in state.keys() - frozen if state[name].is_floating_point()]
    extremes = [torch.stack(tensor.aminmax()).float() for tensor in tensors if tensor.numel()]
    by_place = [[pair for pair in extremes if pair.is_cpu == on_host] for on_host in (True, False)]
    if network.team.highest(not all(torch.cat(pairs).isfinite().all() for pairs in by_place if pairs))[0]:
        raise StokerError(
            f"The weights are not finite after step {step}, and were not saved. Lower train.lr."
        )
