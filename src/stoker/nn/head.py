"""From final states to logits and the loss, a few rows at a time, so that all logits never exist at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear

LOGITS_AT_A_TIME = {"cpu": 1 << 24, "cuda": 1 << 26, "mps": 1 << 25}


class Head(NamedTuple):
    """`rows` replace the matrix's own for the tokens `ids`."""

    matrix: Tensor
    rows: Tensor | None
    ids: Tensor | None
    cap: float | None

    def narrowed(self, dtype: torch.dtype) -> "Head":
        return self._replace(
            matrix=self.matrix.to(dtype), rows=None if self.rows is None else self.rows.to(dtype)
        )

    def spans(self, states: Tensor) -> Iterator[slice]:
        size = max(32, LOGITS_AT_A_TIME[states.device.type] // len(self.matrix) // 32 * 32)
        return (slice(start, start + size) for start in range(0, len(states), size))

    def logits(self, states: Tensor) -> Tensor:
        logits = linear(states, self.matrix)
        if self.rows is not None and self.ids is not None:
            logits.index_copy_(1, self.ids, linear(states, self.rows))
        return logits if self.cap is None else logits.float().div_(self.cap).tanh_().mul_(self.cap)

    def loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """The sum over the rows."""
        return _CrossEntropy.apply(states, self.matrix, self.rows, self, targets, torch.is_grad_enabled())


def likeliest(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # numpy's is ten times as fast
        return torch.from_numpy(logits.float().numpy().argmax(-1))
    return logits.argmax(-1)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part.float() if total is None else total.add_(part)


def tie_sparsely(table: Any, head: Any) -> None:
    """The head's gradient is dense, and the few rows of a tied embedding's are then added to it in place."""
    table.sparse = table.weight is head.weight and not dist.is_initialized()  # DDP would expect a sparse sum


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each span's logits are there."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, matrix: Tensor, rows: Any, head: Head, targets: Tensor, trains: bool
    ) -> Tensor:
        head, total = head.narrowed(states.dtype), states.new_zeros((), dtype=torch.float32)
        of_states = torch.empty_like(states)
        of_matrix = of_rows = None
        for span in head.spans(states):
            logits, wanted = head.logits(states[span]), targets[span, None]
            log_odds = logits.log_softmax(-1, dtype=torch.float32)
            own = log_odds.gather(1, wanted)
            total -= own.sum()
            if not trains:
                continue
            gradient = log_odds.exp_().scatter_(1, wanted, own.expm1_())
            if head.cap is not None:
                gradient.mul_(1 - logits.div_(head.cap).square_())
            gradient, from_rows = gradient.to(states.dtype), None
            if head.rows is not None and head.ids is not None:
                from_rows = gradient[:, head.ids]
                gradient.index_fill_(1, head.ids, 0)
            torch.mm(gradient, head.matrix, out=of_states[span])
            if from_rows is not None and head.rows is not None:
                of_states[span].addmm_(from_rows, head.rows)
                if ctx.needs_input_grad[2]:
                    of_rows = _added(of_rows, from_rows.T @ states[span])
            if ctx.needs_input_grad[1]:
                of_matrix = _added(of_matrix, gradient.T @ states[span])
        ctx.save_for_backward(of_states, of_matrix, of_rows)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        of_states, *of_weights = ctx.saved_tensors
        # In fp32: fp16 could not hold the loss scale, and bf16 would round the factor.
        scaled = [None if gradient is None else gradient.mul_(factor) for gradient in of_weights]
        return of_states.float().mul(factor).to(of_states.dtype), *scaled, None, None, None
