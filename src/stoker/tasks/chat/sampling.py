"""Chooses each next token, and knows when an answer has ended."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stoker.nn.head import likeliest


@dataclass
class Answers:
    """Each row has a generator of its own, so its answer does not depend on the others in its batch."""

    limits: Sequence[int]
    stops: Collection[int]
    temperature: float = 0.0
    top_p: float = 1.0
    generators: Sequence[np.random.Generator] = ()
    on_token: Callable[[list[int]], None] | None = None  # is given the answer so far
    in_step: bool = False  # all rows run to the limit, so that sharded processes make equally many passes
    tokens: list[list[int]] = field(init=False)  # without the stop token
    stopped: list[bool] = field(init=False)
    rounds: int = 0

    def __post_init__(self) -> None:
        self.tokens, self.stopped = [[] for _ in self.limits], [False] * len(self.limits)

    @property
    def limit(self) -> int:
        return max(self.limits)

    def going(self, rows: Sequence[int]) -> list[int]:
        """The places in `rows` of those that need another token."""
        if self.in_step:
            return list(range(len(rows) * (self.rounds < self.limit)))
        return [place for place, row in enumerate(rows) if not self._has_ended(row)]

    def choose(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        chosen = self._sample(rows, logits) if self.temperature else likeliest(logits)
        self.rounds += 1
        for row, token in zip(rows, chosen.tolist(), strict=True):
            if self._has_ended(row):
                continue
            if token in self.stops:
                self.stopped[row] = True
            else:
                self.tokens[row].append(token)
                if self.on_token:
                    self.on_token(self.tokens[row])
        return chosen

    def _has_ended(self, row: int) -> bool:
        return self.stopped[row] or len(self.tokens[row]) >= self.limits[row]

    def _sample(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        logits = logits.float()
        odds = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p < 1:
            ordered = odds.sort(-1, descending=True).values
            count = (ordered.cumsum(-1) < self.top_p).sum(-1, keepdim=True).clamp_(max=odds.shape[1] - 1)
            odds = odds * (odds >= ordered.gather(1, count))
        sums = odds.cumsum(-1)
        draws = torch.tensor([[1 - self.generators[row].random()] for row in rows]).to(sums)
        return torch.searchsorted(sums, draws * sums[:, -1:]).clamp_(max=odds.shape[1] - 1)[:, 0]
