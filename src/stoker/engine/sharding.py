"""Divides a model's parameters among the processes, and finds each process's part of a tensor."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from stoker.engine.plan import Layout
from stoker.engine.team import Team
from stoker.hardware import Device


def shardable(model: nn.Module) -> set[nn.Parameter]:
    """Norms, biases and position tables are small, and stay whole and in fp32 on every device.

    So does all that is frozen in a quantised model: it is small enough, and gathering it would be slow.
    """
    is_quantised = not all(weight.is_floating_point() for weight in model.parameters())
    return {
        weight
        for weight in model.parameters()
        if weight.ndim > 1 and len(weight) > 1 and (weight.requires_grad or not is_quantised)
    }


def local(tensor: Tensor) -> Tensor:
    """This process's part, in the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def materialize(module: nn.Module, place: torch.device, contiguous: Collection[Tensor] = ()) -> None:
    """Moves a module, and gives its meta tensors memory. Tied parameters stay tied."""
    for weight in module.parameters():
        if weight.is_meta:
            layout = torch.contiguous_format if weight in contiguous else torch.preserve_format
            empty = torch.empty_like(weight, device=place, memory_format=layout)
            torch.utils.swap_tensors(weight, nn.Parameter(empty, weight.requires_grad))
        elif not isinstance(weight, DTensor):
            weight.data = weight.data.to(place)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(
                owner, name, torch.empty_like(buffer, device=place) if buffer.is_meta else buffer.to(place)
            )


def shard(root: nn.Module, blocks: list[nn.Module], layout: Layout, device: Device, team: Team) -> None:
    """Takes a model with meta parameters. No more than one block is ever whole."""
    mesh = init_device_mesh(device.place.type, (team.size,))
    users = Counter(weight for block in blocks for weight in block.parameters())
    # A weight that blocks share cannot come and go with any one of them.
    whole = set(root.parameters()) - {weight for weight in shardable(root) if users[weight] <= 1}
    # Autocast would narrow these weights anyway. Gathering them narrow halves the traffic.
    precision = MixedPrecisionPolicy(device.dtype, torch.float32, cast_forward_inputs=False)
    offload = OffloadPolicy()
    if layout.offload == "optimizer":
        offload = CPUOffloadPolicy(pin_memory=device.place.type == "cuda")
    for module in [*blocks, root]:
        own = {weight for weight in module.parameters() if weight not in whole}
        if own or module is root:
            materialize(module, device.place, contiguous=own)
            fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=layout.strategy == "fsdp" and module is not root,
                mp_policy=precision,
                offload_policy=offload,
                ignored_params=whole,
            )
