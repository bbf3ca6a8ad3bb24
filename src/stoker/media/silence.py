"""Finds the silence at a recording's two ends."""

import numpy as np

FRAME = 320
BELOW_THE_LOUDEST = 10 ** (-30 / 10)  # in power
MARGIN = 6  # frames, for soft beginnings and endings


def silent_ends(samples: np.ndarray) -> tuple[int, int]:
    """How many samples at the start, and at the end, are safe to leave out."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    power = np.square(frames, dtype=np.float32).sum(1)
    if not len(loud := np.flatnonzero(power > power.max(initial=0) * BELOW_THE_LOUDEST)):
        return 0, 0
    return max(0, loud[0] - MARGIN) * FRAME, max(0, len(power) - 1 - loud[-1] - MARGIN) * FRAME
