"""Splits of decoded images: where a sample lies, which ones are held out, and which occur twice."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath
from typing import Any, Generic, TypeVar

import numpy as np
from PIL import Image

from stoker.media.encoded import BadFile, Encoded
from stoker.media.images import decode_sized
from stoker.media.store import DecodedStore
from stoker.seeding import Stream, generator
from stoker.spec import Spec
from stoker.tasks.protocol import Samples, Step
from stoker.tasks.vision import size_at

SIZES_SAMPLED, SHOWN = 15, 4


@dataclass
class ImagePart:
    """The usable samples of one source."""

    images: DecodedStore
    positions: np.ndarray  # in the store
    weight: float

    def __len__(self) -> int:
        return len(self.positions)


PartType = TypeVar("PartType", bound=ImagePart)


class StoredImages(Samples, Generic[PartType]):
    sizes: Sequence[tuple[int, int]] = ((1, 1),)  # of the input, over the run

    def __init__(self, parts: Sequence[PartType]) -> None:
        self.parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.digests = np.concatenate([part.images.digests[part.positions] for part in parts])

    def __len__(self) -> int:
        return len(self.digests)

    def shards(self) -> np.ndarray:
        return np.concatenate([part.images.shards(part.positions) for part in self.parts])

    def sources(self) -> list[tuple[int, float]]:
        return [(len(part), part.weight) for part in self.parts]

    def mapped_bytes(self) -> int:
        return sum(
            part.images.mapped_bytes * len(part) // max(1, len(part.images.rows)) for part in self.parts
        )

    def cost(self, step: Step) -> float:
        return float(np.prod(size_at(self.sizes, step)) / np.prod(self.sizes[-1]))

    def name(self, index: int) -> str:
        part, position = self.locate(index)
        return part.images.files.name(part.images.rows[position])

    def picture(self, index: int) -> Image.Image | None:
        """As it is cached."""
        part, position = self.locate(index)
        with suppress(BadFile):
            return Image.fromarray(part.images.values(position))
        return None

    def is_shown(self, index: int) -> bool:
        """A few samples from all over the split illustrate a report."""
        return index % math.ceil(len(self) / SHOWN) == 0

    def short_name(self, index: int) -> str:
        return "/".join(PurePath(self.name(index)).parts[-2:])

    def locate(self, index: int) -> tuple[PartType, int]:
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.parts[number], int(self.parts[number].positions[index - self._starts[number]])


def typical_size(sources: Sequence[Encoded]) -> tuple[int, int] | None:
    """The median height and width of a few of the images."""
    sizes = []
    for images in sources:
        for row in np.unique(np.linspace(0, len(images) - 1, min(len(images), SIZES_SAMPLED)).astype(int)):
            with suppress(BadFile):
                sizes.append(decode_sized(images.read(row), lambda _: 1)[1])
    return tuple(np.median(sizes, 0).astype(int).tolist()) if sizes else None


def by_source(rows: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Rows of the joined sources, as sorted rows of each."""
    rows, starts = np.sort(rows), np.cumsum([0, *lengths])
    return [rows[(start <= rows) & (rows < end)] - start for start, end in pairwise(starts)]


def limited_rows(lengths: Sequence[int], spec: Spec) -> list[np.ndarray]:
    """The rows of each source that `data.limit` leaves."""
    return by_source(
        generator(spec.train.seed, Stream.LIMIT).permutation(sum(lengths))[: spec.data.limit], lengths
    )


def leaks(train: StoredImages[Any], splits: Mapping[str, Samples]) -> list[str]:
    warnings = []
    for role, word in (("val", "validation"), ("test", "test")):
        split = splits.get(role)
        if isinstance(split, StoredImages) and len(
            leaked := np.flatnonzero(np.isin(split.digests, train.digests))
        ):
            warnings.append(
                f"{len(leaked):,} of {len(split):,} {word} samples also occur in training, "
                f"so scores will be too high. One is {split.name(leaked[0])}."
            )
    return warnings


def holdout_note(held: np.ndarray, seed: int) -> str:
    return (
        f"No data.val was given: holding out {held.sum():,} of the {len(held):,} training images "
        f"for validation, chosen by seed {seed}."
    )


def spread(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order whose every beginning holds the classes in proportion, after one sample of each."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    rank = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[by_class]]
    place = np.empty(len(labels))
    place[by_class] = rank / sizes[labels[by_class]]
    return shuffled[np.argsort(place[shuffled], kind="stable")]


def choose_holdout(labels: np.ndarray, digests: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask over the samples. Copies of an image stay together, and each class keeps one to train on."""
    distinct, first = np.unique(digests, return_index=True)
    order = spread(labels[first], generator(seed, Stream.HOLDOUT))
    spare = order[len(np.unique(labels[first])) :]
    # The end of that order is as even as its beginning, which holds the sample that each class keeps.
    return np.isin(digests, distinct[spare[::-1][: max(1, round(share * len(distinct)))]])
