"""A split of images with masks, and the batches that it makes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from stoker.errors import Fault
from stoker.media.encoded import BadFile
from stoker.media.store import DecodedStore
from stoker.nn.pixels import stack
from stoker.seeding import Stream, generator
from stoker.tasks.image_splits import ImagePart, StoredImages
from stoker.tasks.protocol import Batch, Step, Unit
from stoker.tasks.segment.augment import augment
from stoker.tasks.segment.classes import IGNORED
from stoker.tasks.segment.framing import Frame, Size, cut
from stoker.tasks.segment.spec import SegmentData, SegmentSpec
from stoker.tasks.vision import size_at


@dataclass
class Part(ImagePart):
    masks: DecodedStore
    sizes: np.ndarray  # of each original
    # Mask after mask, from `starts`: the class of each of its values, and how many pixels have it.
    starts: np.ndarray
    classes: np.ndarray
    counts: np.ndarray

    def table(self, position: int) -> np.ndarray:
        return self.classes[self.starts[position] : self.starts[position + 1]]

    def pixels(self) -> np.ndarray:
        """By class, up to IGNORED."""
        used = np.repeat(np.isin(np.arange(len(self.sizes)), self.positions), np.diff(self.starts))
        return np.bincount(self.classes[used], self.counts[used], minlength=IGNORED + 1)


class _Sample(NamedTuple):
    unit: Unit
    pixels: np.ndarray
    codes: np.ndarray
    table: np.ndarray
    original: Size


class MaskedImages(StoredImages[Part]):
    """For validation: each image as tiles, and its mask at its own size."""

    def __init__(self, parts: Sequence[Part], data: SegmentData) -> None:
        super().__init__(parts)
        self._data = data
        masks = np.concatenate([part.masks.digests[part.positions] for part in parts])
        self.fingerprint = xxhash.xxh3_128_hexdigest(self.digests.tobytes() + masks.tobytes())

    def mapped_bytes(self) -> int:
        return super().mapped_bytes() + sum(part.masks.mapped_bytes for part in self.parts)

    def validation_pass(self, micro_batch: int) -> int:
        return 1 if self._data.scale else micro_batch

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        skipped: list[Fault] = []
        images, tiles, labels, shown, count = [], [], [], [], 0
        for sample in self._read(units, skipped):
            count += 1
            for image, tile in cut(sample.pixels, sample.original, self._data):
                images.append(image)
                tiles.append(tile)
                shown.append(sample.unit.indices[0] if self.is_shown(sample.unit.indices[0]) else None)
                labels.append(sample.table.take(sample.codes[tile.target]).ravel())
        if not count:
            return Batch({}, 0, skipped=skipped)
        tensors = {"images": stack(images), "labels": torch.from_numpy(np.concatenate(labels))}
        return Batch(
            tensors, count, skipped=skipped, facts={"tiles": tiles, "samples": count, "shown": shown}
        )

    def truth(self, index: int) -> np.ndarray | None:
        samples = self._read([Unit(0, (index,))], [])
        return next((sample.table.take(sample.codes) for sample in samples), None)

    def _read(self, units: Sequence[Unit], skipped: list[Fault]) -> Iterator[_Sample]:
        for unit in units:
            part, position = self.locate(unit.indices[0])
            arrays = []
            for store in (part.images, part.masks):
                try:
                    arrays.append(store.values(position))
                except BadFile as error:
                    skipped.append(store.files.fault(store.rows[position], str(error)))
                    break
            else:
                height, width = part.sizes[position].tolist()
                yield _Sample(unit, arrays[0], arrays[1][..., 0], part.table(position), (height, width))


class TrainingImages(MaskedImages):
    def __init__(
        self, parts: Sequence[Part], spec: SegmentSpec, sizes: list[Size], weights: np.ndarray
    ) -> None:
        super().__init__(parts, spec.data)
        self._spec, self.sizes, self._weights = spec, sizes, weights

    def crops_per_image(self) -> float:
        if not (self._data.scale and len(self)):
            return 1.0
        areas = np.concatenate([part.sizes[part.positions].prod(1) for part in self.parts])
        return float(areas.mean() * self._data.scale**2 / np.prod(self.sizes[-1]))

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        assert step
        size, full = size_at(self.sizes, step), self.sizes[-1]
        skipped: list[Fault] = []
        images, labels = [], []
        for sample in self._read(units, skipped):
            rng = generator(self._spec.train.seed, Stream.AUGMENT, step.number, sample.unit.position)
            height, width = Frame(full, self._data.scale).size_of(sample.original)
            whole = round(height * size[0] / full[0]), round(width * size[1] / full[1])
            image, own = augment(sample.pixels, sample.codes, sample.table, whole, size, self._spec, rng)
            images.append(image)
            labels.append(own)
        if not images:
            return Batch({}, 0, skipped=skipped)
        pixels = np.stack(
            [own.flatten().bincount(minlength=IGNORED + 1)[: len(self._weights)] for own in labels]
        )
        tensors = {
            "images": stack(images),
            "labels": torch.stack(labels),
            "pixels": torch.tensor(pixels, dtype=torch.float32),
            "class_weights": torch.tensor(self._weights, dtype=torch.float32),
        }
        weighted = pixels @ self._weights
        counts = {"pixel": float(weighted.sum()), "dice": float((weighted > 0).sum()), "teacher": len(images)}
        return Batch(tensors, len(images), counts, skipped)
