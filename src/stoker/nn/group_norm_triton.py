"""Group norm of channels-last maps on a GPU: each way, one pass for the sums and one for the result."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192  # values that a program holds at a time
MOST_PARTS = 64  # of an image, each summed by one program
MOST_PROGRAMS = 256  # that write an image


@triton.jit
def _tile(start, pixels, channels, ROWS: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    rows, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    places = (tl.program_id(1).to(tl.int64) * pixels + rows) * channels + columns
    return places, (rows < pixels) & (columns < channels)


@triton.jit
def _sum(  # type: ignore[no-untyped-def]
    maps, gradient, statistics, sums, pixels, channels, size,
    IS_BACKWARD: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Per channel. Forward, of values and their squares; backward, of gradients and their products."""
    image, columns = tl.program_id(1), tl.arange(0, WIDTH)
    if IS_BACKWARD:
        centre = tl.load(statistics + image * 2 * channels + columns, columns < channels, 0.0)
    else:
        centre = _first_values(maps, pixels, channels, size, WIDTH)
    firsts, seconds = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS):
        places, inside = _tile(start, pixels, channels, ROWS, WIDTH)
        values = tl.where(inside, tl.load(maps + places, inside, 0.0).to(tl.float32) - centre[None, :], 0.0)
        factors = values
        if IS_BACKWARD:
            factors = tl.load(gradient + places, inside, 0.0).to(tl.float32)
        firsts += factors
        seconds += factors * values
    own = sums + (image * tl.num_programs(0) + tl.program_id(0)) * 2 * channels + columns
    tl.store(own, tl.sum(firsts, 0), columns < channels)
    tl.store(own + channels, tl.sum(seconds, 0), columns < channels)


@triton.jit
def _first_values(maps, pixels, channels, size, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Sums are taken around a value of the group, so that a large mean does not swallow the variance."""
    columns = tl.arange(0, WIDTH)
    places = tl.program_id(1).to(tl.int64) * pixels * channels + columns // size * size
    return tl.load(maps + places, columns < channels, 0.0).to(tl.float32)


@triton.jit
def _totals(sums, parts, channels, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, WIDTH)
    firsts, seconds = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, parts, 8):
        rows = start + tl.arange(0, 8)[:, None]
        own = sums + (tl.program_id(1) * parts + rows) * 2 * channels + columns[None, :]
        inside = (rows < parts) & (columns[None, :] < channels)
        firsts += tl.sum(tl.load(own, inside, 0.0), 0)
        seconds += tl.sum(tl.load(own + channels, inside, 0.0), 0)
    return firsts, seconds


@triton.jit
def _group_means(values, pixels, size: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of sums over the pixels, for each channel of the group."""
    groups = tl.reshape(values, (WIDTH // size, size))
    return tl.reshape(tl.broadcast_to(tl.sum(groups, 1)[:, None], groups.shape), (WIDTH,)) / pixels / size


@triton.jit
def _normalize(  # type: ignore[no-untyped-def]
    maps, weight, bias, sums, statistics, result, parts, pixels, channels, eps,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, WIDTH)
    firsts, seconds = _totals(sums, parts, channels, WIDTH)
    offset = _group_means(firsts, pixels, SIZE, WIDTH)
    scale = tl.rsqrt(tl.maximum(_group_means(seconds, pixels, SIZE, WIDTH) - offset * offset, 0.0) + eps)
    mean = offset + _first_values(maps, pixels, channels, SIZE, WIDTH)
    if tl.program_id(0) == 0:
        own = statistics + tl.program_id(1) * 2 * channels + columns
        tl.store(own, mean, columns < channels)
        tl.store(own + channels, scale, columns < channels)
    gain = scale * tl.load(weight + columns, columns < channels, 0.0).to(tl.float32)
    shift = tl.load(bias + columns, columns < channels, 0.0).to(tl.float32)
    for start in range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS):
        places, inside = _tile(start, pixels, channels, ROWS, WIDTH)
        values = tl.load(maps + places, inside, 0.0).to(tl.float32) - mean[None, :]
        tl.store(result + places, values * gain[None, :] + shift[None, :], inside)


@triton.jit
def _differentiate(  # type: ignore[no-untyped-def]
    maps, gradient, weight, sums, statistics, result, by_image, parts, pixels, channels,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, WIDTH)
    own = tl.program_id(1) * 2 * channels + columns
    mean = tl.load(statistics + own, columns < channels, 0.0)
    scale = tl.load(statistics + own + channels, columns < channels, 0.0)
    totals, products = _totals(sums, parts, channels, WIDTH)
    if tl.program_id(0) == 0:
        tl.store(by_image + own, products * scale, columns < channels)
        tl.store(by_image + own + channels, totals, columns < channels)
    gain = scale * tl.load(weight + columns, columns < channels, 0.0).to(tl.float32)
    slope = _group_means(products * gain, pixels, SIZE, WIDTH) * scale * scale
    shift = _group_means(totals * gain, pixels, SIZE, WIDTH)
    for start in range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS):
        places, inside = _tile(start, pixels, channels, ROWS, WIDTH)
        values = tl.load(maps + places, inside, 0.0).to(tl.float32) - mean[None, :]
        factors = tl.load(gradient + places, inside, 0.0).to(tl.float32)
        tl.store(result + places, factors * gain[None, :] - values * slope[None, :] - shift[None, :], inside)


def _summed(maps: Tensor, gradient: Tensor | None, statistics: Tensor, size: int) -> tuple[Any, ...]:
    """Also the grid, and the arguments, that the second pass takes."""
    count, channels, height, width = maps.shape
    pixels, padded = height * width, 1 << (channels - 1).bit_length()
    rows = max(1, TILE // padded)
    tiles = -(-pixels // rows)
    parts = min(MOST_PARTS, -(-tiles // 4))
    sums = statistics.new_empty(count, parts, 2, channels)
    _sum[parts, count](
        maps,
        gradient,
        statistics,
        sums,
        pixels,
        channels,
        size,
        gradient is not None,
        rows,
        padded,
        num_warps=8,
    )
    shape = {"SIZE": size, "ROWS": rows, "WIDTH": padded, "num_warps": 8}
    return sums, (min(MOST_PROGRAMS, -(-tiles // 4)), count), (parts, pixels, channels), shape


class GroupNorm(torch.autograd.Function):
    """A group's size is a power of two."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        result, ctx.size = torch.empty_like(maps), maps.shape[1] // groups
        statistics = maps.new_empty(len(maps), 2, maps.shape[1], dtype=torch.float32)
        sums, grid, sizes, shape = _summed(maps, None, statistics, ctx.size)
        _normalize[grid](maps, weight, bias, sums, statistics, result, *sizes, eps, **shape)
        ctx.save_for_backward(maps, weight, statistics)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, statistics = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        result, by_image = torch.empty_like(maps), torch.empty_like(statistics)
        sums, grid, sizes, shape = _summed(maps, gradient, statistics, ctx.size)
        _differentiate[grid](maps, gradient, weight, sums, statistics, result, by_image, *sizes, **shape)
        return result, *by_image.sum(0), None, None
