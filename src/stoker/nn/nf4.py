"""A frozen matrix in bitsandbytes' NF4 form, with its scales quantised in turn."""

import logging
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stoker.errors import import_extra

BLOCK, SCALE_BLOCK = 64, 256


@cache
def import_bitsandbytes() -> Any:
    # It warns of inference kernels that it could not fetch, and that nothing here uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return import_extra("bitsandbytes", "chat")


@cache
def _scale_levels() -> Tensor:
    return (
        import_bitsandbytes()
        .functional.quantize_blockwise(torch.ones(SCALE_BLOCK), blocksize=SCALE_BLOCK)[1]
        .code
    )


class NF4(nn.Module):
    """Plain tensors, so that they move, replicate and checksum like any other frozen weights."""

    levels: Tensor

    def __init__(self, weight: Tensor, place: torch.device) -> None:
        """`place` is where the work is done. The result is on the host."""
        super().__init__()
        self.shape = tuple(weight.shape)
        self.register_buffer("levels", _scale_levels(), persistent=False)
        parts = _empty(weight.numel()) if weight.is_meta else _quantised(weight.detach().to(place))
        self.codes, self.scale_codes, self.scale_scales, self.offset = (
            nn.Parameter(part, requires_grad=False) for part in parts
        )

    def dense(self, dtype: torch.dtype) -> Tensor:
        operations = torch.ops.bitsandbytes
        scales = operations.dequantize_blockwise(
            self.scale_codes, self.scale_scales, self.levels, SCALE_BLOCK, torch.float32
        )
        codes = self.codes.view(-1, 1)
        return operations.dequantize_4bit(codes, scales.add_(self.offset), BLOCK, "nf4", self.shape, dtype)


def _quantised(weight: Tensor) -> tuple[Tensor, ...]:
    functional = import_bitsandbytes().functional
    # A resume must find the same bits on any device. bitsandbytes' own kernels do not promise that.
    levels = functional.get_4bit_type("nf4", device=weight.device)
    blocks = pad(weight.flatten(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1).float()
    ratios = blocks * scales.clamp(min=1e-38).reciprocal()[:, None]
    nearest = torch.bucketize(ratios, (levels[1:] + levels[:-1]) / 2, out_int32=True).view(-1).to(torch.uint8)
    codes, scales = (nearest[::2] << 4 | nearest[1::2])[: math.ceil(weight.numel() / 2)].cpu(), scales.cpu()
    # Nor does torch's mean, which depends on the number of threads.
    offset = torch.tensor([scales.numpy().mean(dtype=np.float64)], dtype=torch.float32)
    scale_codes, state = functional.quantize_blockwise(scales - offset, blocksize=SCALE_BLOCK)
    return codes, scale_codes, state.absmax, offset


def _empty(count: int) -> tuple[Tensor, ...]:
    blocks = math.ceil(count / BLOCK)
    sizes = (math.ceil(count / 2), blocks, math.ceil(blocks / SCALE_BLOCK), 1)
    dtypes = (torch.uint8, torch.uint8, torch.float32, torch.float32)
    return tuple(
        torch.empty(size, dtype=dtype, device="meta") for size, dtype in zip(sizes, dtypes, strict=True)
    )
