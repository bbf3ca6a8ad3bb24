"""Attention for sequences whose lengths vary."""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def fused_attention(*inputs: Any, **options: Any) -> Tensor:
    """Without cuDNN's kernel, which is built anew for each length."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(*inputs, **options)
