"""The keys and values of answers that are being generated on the fast path."""

import numpy as np
import torch
from torch import Tensor

from stoker.nn.attention import fused_attention
from stoker.tasks.chat.attention import PackedAttention, Rule
from stoker.tasks.chat.packing import Packing

GROWTH = 128  # positions


class KeyValueCache:
    """The prompts all end in the same column, so that each new token takes one more."""

    def __init__(self, packing: Packing, positions: Tensor, owners: Tensor, limit: int) -> None:
        self._attention = PackedAttention(packing, positions, owners)
        places = [packing.places(number) for number in range(len(packing.lengths) - 1)]
        self._width, self._room = max(map(len, places)), min(limit, GROWTH)
        padded = [np.pad(own, (self._width - len(own), self._room), "edge") for own in places]
        self._sources = torch.from_numpy(np.stack(padded)).to(positions.device)
        self._firsts = torch.tensor([self._width - len(own) for own in places], device=positions.device)
        self._layers: list[list[Tensor]] = []  # rows by heads by positions by features
        self._allowed = torch.empty(0)

    def attend_to_prompts(
        self, layer: int, rule: Rule, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        self._layers.append([one[self._sources].transpose(1, 2).contiguous() for one in (keys, values)])
        return self._attention(layer, rule, queries, keys, values)

    def is_worth_narrowing(self, going: int) -> bool:
        return going <= len(self._firsts) * 3 / 4

    def narrow(self, rows: list[int]) -> None:
        self._firsts = self._firsts[rows]
        for pair in self._layers:
            pair[:] = [one[rows] for one in pair]

    def advance(self) -> Tensor:
        """Makes room for one more token in each row, and returns their positions."""
        self._width += 1
        for pair in self._layers:
            if pair[0].shape[2] < self._width:
                pair[:] = [
                    torch.cat([one, one.new_zeros(*one.shape[:2], GROWTH, one.shape[3])], 2) for one in pair
                ]
        columns = torch.arange(self._width, device=self._firsts.device)
        self._allowed = (columns >= self._firsts[:, None])[:, None, None]
        return self._width - 1 - self._firsts

    def attend(self, layer: int, rule: Rule, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        first = max(0, self._width - (rule.window or self._width))
        for stored, new in zip(self._layers[layer], (keys, values), strict=True):
            stored[:, :, self._width - 1] = new
        keys, values = (stored[:, :, first : self._width] for stored in self._layers[layer])
        # The heads that share a key head take the place of positions.
        grouped, allowed = queries.view(*keys.shape[:2], -1, keys.shape[3]), self._allowed[..., first:]
        if rule.cap is None:
            return fused_attention(grouped, keys, values, allowed, scale=rule.scale).flatten(1, 2)
        scores = (grouped.float() @ keys.float().mT).mul_(rule.scale / rule.cap).tanh_().mul_(rule.cap)
        weights = scores.masked_fill_(~allowed, -torch.inf).softmax(-1)
        return (weights @ values.float()).to(values.dtype).flatten(1, 2)
