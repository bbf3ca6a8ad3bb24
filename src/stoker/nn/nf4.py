"""A frozen matrix in bitsandbytes' NF4 form, with its scales quantised in turn."""

import logging
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.shape = tuple(weight.shape)
        self.register_buffer("levels", _scale_levels(), persistent=False)
        parts = _empty(weight.numel()) if weight.is_meta else _quantised(weight.detach())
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
    codes, state = functional.quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
    # torch's own mean depends on the number of threads, and a resume must find the same bits.
    offset = torch.tensor([state.absmax.numpy().mean(dtype=np.float64)], dtype=torch.float32)
    scale_codes, scale_state = functional.quantize_blockwise(state.absmax - offset, blocksize=SCALE_BLOCK)
    return codes.flatten(), scale_codes, scale_state.absmax, offset


def _empty(count: int) -> tuple[Tensor, ...]:
    blocks = math.ceil(count / BLOCK)
    sizes = (math.ceil(count / 2), blocks, math.ceil(blocks / SCALE_BLOCK), 1)
    dtypes = (torch.uint8, torch.uint8, torch.float32, torch.float32)
    return tuple(
        torch.empty(size, dtype=dtype, device="meta") for size, dtype in zip(sizes, dtypes, strict=True)
    )
