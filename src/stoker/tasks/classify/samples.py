"""A split of labelled images, and the batches that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from stoker.errors import Fault
from stoker.media.encoded import BadFile
from stoker.nn.augment import mix_pair, rand_augment, random_crop
from stoker.nn.pixels import stack
from stoker.seeding import Stream, generator
from stoker.tasks.classify.spec import ClassifyTrain
from stoker.tasks.image_splits import ImagePart, StoredImages
from stoker.tasks.protocol import Batch, Step, Unit
from stoker.tasks.vision import size_at


@dataclass
class Part(ImagePart):
    labels: np.ndarray

    def subset(self, chosen: np.ndarray) -> "Part":
        return Part(self.images, self.positions[chosen], self.weight, self.labels[chosen])


class LabelledImages(StoredImages[Part]):
    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(parts)
        self.labels = np.concatenate([part.labels for part in parts])
        self.fingerprint = xxhash.xxh3_128_hexdigest(self.digests.tobytes() + self.labels.tobytes())

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        skipped: list[Fault] = []
        images, indices = self._read([index for unit in units for index in unit.indices], skipped)
        if not images:
            return Batch({}, 0, skipped=skipped)
        tensors = {"images": stack(images), "labels": torch.tensor(self.labels[indices].tolist())}
        return Batch(tensors, len(images), skipped=skipped, facts={"indices": indices})

    def _read(self, indices: Sequence[int], skipped: list[Fault]) -> tuple[list[Tensor], list[int]]:
        """Also the indices of those that could be read."""
        images, read = [], []
        for index in indices:
            part, position = self.locate(index)
            store = part.images
            try:
                images.append(torch.from_numpy(store.values(position)).permute(2, 0, 1))
                read.append(index)
            except BadFile as error:
                skipped.append(store.files.fault(store.rows[position], str(error)))
        return images, read


class TrainingImages(LabelledImages):
    def __init__(
        self,
        parts: Sequence[Part],
        train: ClassifyTrain,
        sizes: list[tuple[int, int]],
        class_weights: np.ndarray,
    ) -> None:
        super().__init__(parts)
        self._train, self.sizes, self._class_weights = train, sizes, class_weights

    def units(self, indices: np.ndarray, step: Step | None) -> list[Unit]:
        if not (self._train.mixup or self._train.cutmix):
            return super().units(indices, step)
        return [
            Unit(start, tuple(indices[start : start + 2].tolist())) for start in range(0, len(indices), 2)
        ]

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        assert step
        train, size = self._train, size_at(self.sizes, step)
        skipped: list[Fault] = []
        images: list[Tensor] = []
        partners: list[int] = []
        labels, kept = [], []
        for unit in units:
            rng = generator(train.seed, Stream.AUGMENT, step.number, unit.position)
            originals, read = self._read(unit.indices, skipped)
            unit_labels = self.labels[read].tolist()
            augmented, share = [self._augment(image, size, rng) for image in originals], 1.0
            if len(augmented) == 2:
                pair = stack(augmented)
                augmented, share = list(pair), mix_pair(pair, train.mixup, train.cutmix, rng)
            images += augmented
            labels += unit_labels
            partners += reversed(unit_labels)
            kept += [share] * len(augmented)
        if not images:
            return Batch({}, 0, skipped=skipped)
        tensors = {
            "images": stack(images),
            "labels": torch.tensor(labels),
            "partners": torch.tensor(partners),
            "kept": torch.tensor(kept),
            "class_weights": torch.tensor(self._class_weights, dtype=torch.float32),
        }
        # Mixing moves weight between the two of a pair, and leaves their sum as it is.
        counts = {"class": float(self._class_weights[labels].sum()), "teacher": len(images)}
        return Batch(tensors, len(images), counts, skipped)

    def _augment(self, image: Tensor, size: tuple[int, int], rng: np.random.Generator) -> Tensor:
        image = random_crop(image, size, self._train.crop_area or 1, rng)
        if self._train.flip and rng.random() < 0.5:
            image = image.flip(2)
        return rand_augment(image, self._train.randaugment, rng) if self._train.randaugment else image
