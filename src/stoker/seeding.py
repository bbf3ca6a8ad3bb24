"""Randomness that comes from position, so that nothing random has to be saved."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The values are part of every run's results: never renumber them."""

    INIT = 0
    ORDER = 1
    AUGMENT = 2
    DROPOUT = 3
    HOLDOUT = 4
    LIMIT = 5
    SAMPLING = 6


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def torch_seed(seed: int, stream: Stream, *position: int) -> int:
    return int(generator(seed, stream, *position).integers(2**63))
