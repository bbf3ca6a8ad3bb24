"""Which samples a step sees: a function of the seed and the step's number alone."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.media.encoded import AT_HAND, SHARDS_AT_A_TIME
from stoker.seeding import Stream, generator

LEAST_BATCH_SHARE = 0.25


class SampleOrder:
    """An epoch shuffles all samples; a source of weight w appears in it w times.

    An epoch's last batch takes what is left. If that is very little, it takes some of the batch before.
    Streamed samples come a few shuffled `shards` at a time, mixed with each other and with those at hand.
    """

    def __init__(
        self,
        sources: Sequence[tuple[int, float]],
        batch_size: int,
        seed: int,
        shards: np.ndarray | None = None,
    ) -> None:
        self._sources = [(size, max(1, round(size * weight))) for size, weight in sources if size]
        self._seed, self._shards = seed, None
        if shards is not None and (shards != AT_HAND).any():
            source = np.repeat(np.arange(len(sources)), [size for size, _ in sources])
            self._shards = np.where(shards == AT_HAND, AT_HAND, source * (shards.max() + 1) + shards)
        self._shuffled: tuple[int, np.ndarray] | None = None
        self.epoch_size = sum(drawn for _, drawn in self._sources)
        self.batch_size = min(batch_size, self.epoch_size)
        self._bounds = np.append(np.arange(0, self.epoch_size, self.batch_size), self.epoch_size)
        self.steps_per_epoch = len(self._bounds) - 1
        fewest = min(max(2, math.ceil(self.batch_size * LEAST_BATCH_SHARE)), (self.batch_size + 1) // 2)
        self._bounds[-2] = min(self._bounds[-2], self.epoch_size - fewest)

    def indices(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, self._shuffle(epoch)
        return self._shuffled[1][self._bounds[batch] : self._bounds[batch + 1]]

    def _shuffle(self, epoch: int) -> np.ndarray:
        rng = generator(self._seed, Stream.ORDER, epoch)
        parts, offset = [], 0
        for size, drawn in self._sources:
            parts.append(offset + np.resize(rng.permutation(size), drawn))
            offset += size
        order = rng.permutation(np.concatenate(parts))
        if self._shards is None:
            return order
        names, own = np.unique(self._shards[order], return_inverse=True)
        is_fetched = names != AT_HAND
        windows = np.zeros(len(names), int)
        windows[is_fetched] = rng.permutation(is_fetched.sum()) // SHARDS_AT_A_TIME
        window = np.where(is_fetched[own], windows[own], rng.integers(windows.max() + 1, size=len(order)))
        return order[np.argsort(window, kind="stable")]
