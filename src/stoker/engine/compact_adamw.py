"""bitsandbytes' AdamW: states in 8 bits, or paged between a GPU and its host, or both."""

from typing import Any

import torch

from stoker.nn.nf4 import import_bitsandbytes
from stoker.spec import TrainSection

Optimizer2State: Any = import_bitsandbytes().optim.optimizer.Optimizer2State


class CompactAdamW(Optimizer2State):
    """Keeps the step in a tensor, where a checkpoint finds it."""

    def __init__(self, groups: list[dict[str, Any]], train: TrainSection) -> None:
        super().__init__(
            "adam",
            groups,
            betas=train.betas,
            eps=train.eps,
            optim_bits=8 if train.optimizer.endswith("8bit") else 32,
            is_paged=train.optimizer.startswith("paged") and groups[0]["params"][0].is_cuda,
        )

    def update_step(self, group: dict[str, Any], weight: torch.Tensor, *position: int) -> None:
        state = self.state[weight]
        state["step"] = int(state["step"])
        super().update_step(group, weight, *position)
        state["step"] = torch.tensor(state["step"])
