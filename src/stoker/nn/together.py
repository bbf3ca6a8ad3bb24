"""A sharded model must be called equally often by every process."""

import torch
import torch.distributed as dist


def highest(count: int, place: torch.device) -> int:
    """Over all processes, each of which must ask."""
    if not dist.is_initialized():
        return count
    value = torch.tensor([count], device=place)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return int(value)
