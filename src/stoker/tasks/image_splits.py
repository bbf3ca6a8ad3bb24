"""Splits of decoded images: where a sample lies, which ones are held out, and which occur twice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from stoker.media.store import DecodedStore
from stoker.seeding import Stream, generator
from stoker.tasks.protocol import Samples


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

    def name(self, index: int) -> str:
        part, position = self.locate(index)
        return part.images.files.name(part.images.rows[position])

    def locate(self, index: int) -> tuple[PartType, int]:
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.parts[number], int(self.parts[number].positions[index - self._starts[number]])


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
