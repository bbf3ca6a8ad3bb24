"""Whisper's log-mel features, for a batch, on its device."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from stoker.media.audio import FULL_SCALE, RATE

FRAME, HOP = 400, 160
DYNAMIC_RANGE = 8  # in powers of ten


@cache
def mel_filters(bands: int) -> np.ndarray:
    bank = mel_filter_bank(FRAME // 2 + 1, bands, 0.0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
    return np.ascontiguousarray(bank.T, np.float32)


def log_mel(audio: Tensor, filters: Tensor) -> Tensor:
    """From whole windows of int16 samples to bands by frames."""
    with torch.autocast(audio.device.type, enabled=False):
        window = torch.hann_window(FRAME, device=audio.device)
        spectrum = torch.stft(audio / FULL_SCALE, FRAME, HOP, window=window, return_complex=True)[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        levels = (filters @ power).clamp_(min=1e-10).log10_()
        return (levels.maximum(levels.amax((1, 2), keepdim=True) - DYNAMIC_RANGE) + 4) / 4


def masked(features: Tensor, frames: Tensor, bands: Tensor) -> Tensor:
    heights = torch.arange(features.shape[1], device=features.device) / features.shape[1]
    is_hidden = ((bands[..., :1] <= heights) & (heights < bands[..., 1:])).any(1)
    return features.masked_fill(frames[:, None] | is_hidden[..., None], 0)
