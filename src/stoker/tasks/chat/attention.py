"""Causal attention over a packed row: a token sees the shared prefix and its own example."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from stoker.nn.attention import fused_attention
from stoker.tasks.chat.packing import MULTIPLE, Packing

TILE = {"cpu": 128, "cuda": 1024, "mps": 512}  # queries
MOST_KEPT_KEYS = 768  # with more, a tile's weights are computed again for the backward pass


class Rule(NamedTuple):
    scale: float
    window: int | None
    cap: float | None


class PackedAttention:
    """Serves all layers of one pass. Tensors are tokens by heads by features."""

    def __init__(self, packing: Packing, positions: Tensor, owners: Tensor) -> None:
        self._packing, self._positions, self._owners = packing, positions, owners
        self._tiles: dict[int | None, tuple[list[int], list[Tensor]]] = {}

    def __call__(self, layer: int, rule: Rule, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # On a CPU, plain products are some three times as fast as torch's kernel, which also has no cap.
        if rule.cap is None and prefers_kernel(queries):
            return self._by_example(rule, queries, keys, values)
        if rule.window not in self._tiles:
            self._tiles[rule.window] = self._plan_tiles(rule.window, queries.dtype)
        return _Tiled.apply(queries, keys, values, *self._tiles[rule.window], rule)

    def _by_example(self, rule: Rule, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """With equally many heads and no mask but the window's, every GPU has a fused kernel for this."""
        prefix, groups = self._packing.prefix, queries.shape[1] // keys.shape[1]
        wide = (queries, *(one.repeat_interleave(groups, 1) if groups > 1 else one for one in (keys, values)))
        shared, *examples = zip(*(one.split([prefix, *self._packing.lengths]) for one in wide), strict=True)
        outputs: list[Tensor] = []
        for own in (example for example in examples if len(example[0])):
            whole = [torch.cat(pair) for pair in zip(shared, own, strict=True)] if prefix else own
            length, mask = len(whole[0]), None
            if rule.window and length > rule.window:
                mask = (
                    torch.ones(length, length, dtype=torch.bool, device=queries.device)
                    .tril_()
                    .triu_(1 - rule.window)
                )
            query, key, value = (one.transpose(0, 1)[None] for one in whole)
            output = fused_attention(query, key, value, mask, is_causal=mask is None, scale=rule.scale)
            outputs.append(output[0].transpose(0, 1)[prefix if outputs else 0 :])
        return torch.cat(outputs)

    def _plan_tiles(self, window: int | None, dtype: torch.dtype) -> tuple[list[int], list[Tensor]]:
        """Four bounds and a mask for each tile. See `_Tile`."""
        prefix, starts, total = self._packing.prefix, self._packing.starts, len(self._positions)
        bounds: list[int] = []
        size, masks = TILE[self._positions.device.type], []
        for start in range(0, total, size):
            end = min(start + size, total)
            first = int(starts[np.searchsorted(starts, start, side="right") - 1]) if start >= prefix else 0
            first = max(first, start - window + 1) if window and first > prefix else first
            first -= -(prefix + end - first) % MULTIPLE
            tile = _Tile(start, end, *((prefix, first) if first > prefix else (0, 0)))
            distance = self._positions[start:end, None] - tile.seen(self._positions, 0)
            owners = tile.seen(self._owners, 0)
            allowed = (distance >= 0) & ((owners == self._owners[start:end, None]) | (owners < 0))
            if window:
                allowed &= distance < window
            bounds += tile
            masks.append(torch.where(allowed, 0.0, -torch.inf).to(dtype))
        return bounds, masks


def prefers_kernel(tensor: Tensor) -> bool:
    return not tensor.is_cpu


class _Tile(NamedTuple):
    """The queries from `start` to `end` see the keys before `prefix`, and those from `first` to `end`."""

    start: int
    end: int
    prefix: int
    first: int

    def seen(self, tensor: Tensor, dim: int = 1) -> Tensor:
        own = tensor.narrow(dim, self.first, self.end - self.first)
        return torch.cat([tensor.narrow(dim, 0, self.prefix), own], dim) if self.prefix else own.contiguous()

    def grouped(self, tensor: Tensor, heads: int) -> Tensor:
        """The rows of the queries that share a key head, one group after another."""
        return tensor[self.start : self.end].transpose(0, 1).reshape(heads, -1, tensor.shape[-1])

    def put(self, target: Tensor, grouped: Tensor) -> None:
        target[self.start : self.end] = grouped.view(target.shape[1], -1, target.shape[2]).transpose(0, 1)

    def add(self, target: Tensor, seen: Tensor) -> None:
        target[:, self.first : self.end] += seen[:, self.prefix :]
        if self.prefix:
            target[:, : self.prefix] += seen[:, : self.prefix]

    def is_kept(self, cap: float | None) -> bool:
        return cap is None and self.prefix + self.end - self.first <= MOST_KEPT_KEYS


def _tiles(bounds: list[int]) -> list[_Tile]:
    return [_Tile(*bounds[at : at + 4]) for at in range(0, len(bounds), 4)]


def _weights(queries: Tensor, keys: Tensor, mask: Tensor, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """Also the cap's slope."""
    scores, slope = torch.bmm(queries, keys.mT), None
    if cap is not None:
        bent = scores.float().div_(cap).tanh_()
        scores, slope = bent * cap, 1 - bent.square_()
    scores.view(-1, *mask.shape).add_(mask)
    return scores.softmax(-1).to(queries.dtype), slope


# One operation, so that sizing a pass need not walk through each tile of each layer.
@torch.library.custom_op("stoker::tiled_attention", mutates_args=())
def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: list[int], masks: list[Tensor], cap: float | None
) -> list[Tensor]:
    """The output, and the weights that are kept. Keys and values have their heads first."""
    results = [torch.empty_like(queries)]
    for tile, mask in zip(_tiles(bounds), masks, strict=True):
        weights, _ = _weights(tile.grouped(queries, len(keys)), tile.seen(keys), mask, cap)
        tile.put(results[0], torch.bmm(weights, tile.seen(values)))
        if tile.is_kept(cap):
            results.append(weights)
    return results


@_attend.register_fake
def _attend_in_shapes(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: list[int], masks: list[Tensor], cap: float | None
) -> list[Tensor]:
    kept = sum(mask.numel() for tile, mask in zip(_tiles(bounds), masks, strict=True) if tile.is_kept(cap))
    return [torch.empty_like(queries), queries.new_empty(kept * queries.shape[1])]


@register_flop_formula(torch.ops.stoker.tiled_attention)
def _operations(queries: Any, keys: Any, values: Any, bounds: Any, masks: Any, *_: Any, **__: Any) -> int:
    return 4 * queries[1] * queries[2] * sum(rows * columns for rows, columns in masks)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: list[int],
        masks: list[Tensor],
        rule: Rule,
    ) -> Tensor:
        inputs = queries * rule.scale, keys.transpose(0, 1).contiguous(), values.transpose(0, 1).contiguous()
        output, *kept = _attend(*inputs, bounds, masks, rule.cap)
        ctx.tiles, ctx.masks, ctx.rule = _tiles(bounds), masks, rule
        ctx.save_for_backward(*inputs, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *kept = ctx.saved_tensors
        heads, cap = len(keys), ctx.rule.cap
        of_queries = torch.empty_like(queries)
        of_keys, of_values = (torch.zeros_like(one, dtype=torch.float32) for one in (keys, values))
        for tile, mask in zip(ctx.tiles, ctx.masks, strict=True):
            own, seen, of_output = (
                tile.grouped(queries, heads),
                tile.seen(keys),
                tile.grouped(gradient, heads),
            )
            weights, slope = (kept.pop(0), None) if tile.is_kept(cap) else _weights(own, seen, mask, cap)
            of_weights = torch.bmm(of_output, tile.seen(values).mT)
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            if slope is not None:
                of_scores.mul_(slope)
            tile.put(of_queries, torch.bmm(of_scores, seen))
            tile.add(of_keys, torch.bmm(of_scores.mT, own))
            tile.add(of_values, torch.bmm(weights.mT, of_output))
        narrow = (
            one.transpose(0, 1).to(keys.dtype, memory_format=torch.contiguous_format)
            for one in (of_keys, of_values)
        )
        return of_queries.mul_(ctx.rule.scale), *narrow, None, None, None
