"""Scans a spec's sources into splits, and says what is wrong with them."""

import math
from collections.abc import Sequence

import numpy as np

from stoker import wording
from stoker.errors import DataError
from stoker.media.cache import Cache
from stoker.media.encoded import Encoded
from stoker.media.images import CenterCrop, Shrink
from stoker.media.store import DecodedStore, Fit
from stoker.seeding import Stream, generator
from stoker.spec import Source
from stoker.tasks.classify.labels import UNKNOWN, class_ids, find_classes
from stoker.tasks.classify.samples import LabelledImages, Part
from stoker.tasks.classify.sources import Listing, list_source, table_columns
from stoker.tasks.classify.spec import ClassifySpec
from stoker.tasks.image_splits import by_source, choose_holdout, holdout_note, leaks, spread
from stoker.tasks.protocol import Data

MAX_CACHED_ZOOM = 2  # smaller crops than a quarter of the picture are enlarged


class SplitReader:
    """Collects what it finds in `data`."""

    def __init__(self, spec: ClassifySpec, earlier_digests: dict[str, str]) -> None:
        self.data, self._earlier_digests = Data(), earlier_digests
        self._spec, self._cache = spec, Cache(spec.run.cache_gb)
        assert spec.data.image_size and spec.train.crop_area
        zoom = min(MAX_CACHED_ZOOM, 1 / math.sqrt(spec.train.crop_area))
        self._training_fit = Shrink(math.ceil(max(spec.data.image_size) * zoom))
        self._validation_fit = CenterCrop(spec.data.image_size, spec.data.val_crop)

    def read_training(self) -> list[Part]:
        """Also settles the classes, and holds out validation samples if the spec names none."""
        parts = self._read("train", self._training_fit)
        return self._hold_out(parts) if self._spec.data.val is None and len(LabelledImages(parts)) else parts

    def read_scored(self, role: str) -> None:
        if getattr(self._spec.data, role):
            self.data.splits[role] = LabelledImages(self._read(role, self._validation_fit))

    def review(self, train: LabelledImages) -> None:
        classes, warnings = self._spec.data.classes or [], self.data.warnings
        if absent := [classes[index] for index in np.setdiff1d(np.arange(len(classes)), train.labels)]:
            warnings.append(f"No training sample for {len(absent)} of the classes: {', '.join(absent[:5])}.")
        labels_of: dict[int, int] = {}
        pairs = enumerate(zip(train.digests.tolist(), train.labels.tolist(), strict=True))
        if torn := [
            index for index, (digest, label) in pairs if labels_of.setdefault(digest, label) != label
        ]:
            count = wording.counted(len(torn), "training image")
            warnings.append(f"Found {count} with a copy under another label, such as {train.name(torn[0])}.")
        warnings += leaks(train, self.data.splits)

    def _read(self, role: str, fit: Fit) -> list[Part]:
        data = self._spec.data
        sources: list[Source] = getattr(data, role)
        columns = table_columns(data.image_column, data.label_column)
        listings = [list_source(source, role, columns) for source in sources]
        if data.classes is None:
            data.classes = find_classes(listings, str(sources[0]))
        labels = [self._label_ids(listing) for listing in listings]
        parts = []
        for number, rows in enumerate(self._limit(labels)):
            source, listing, ids = sources[number], listings[number], labels[number]
            store = self._store(f"{role}.{number}", listing.images, rows, fit)
            self.data.faults += [
                listing.images.fault(rows[position], cause) for position, cause in store.causes.items()
            ]
            good = np.setdiff1d(np.arange(len(rows)), list(store.causes)).astype(np.int64)
            parts.append(Part(store, good, source.weight, ids[rows[good]]))
        return parts

    def _store(self, name: str, images: Encoded, rows: np.ndarray, fit: Fit) -> DecodedStore:
        store = DecodedStore(images, rows, fit, self._cache)
        store.keep_places(name, self._earlier_digests, self.data.digests)
        return store

    def _label_ids(self, listing: Listing) -> np.ndarray:
        classes = self._spec.data.classes or []
        self.data.faults += listing.faults
        self.data.warnings += listing.warnings
        ids = np.array(class_ids(listing.labels, classes), dtype=np.int64)
        read_as = {
            label: classes[index]
            for label, index in zip(listing.labels, ids, strict=True)
            if index != UNKNOWN
        }
        if merged := [f"{label!r} as {name!r}" for label, name in read_as.items() if label != name]:
            self.data.warnings.append(
                f"Reading {', '.join(merged[:5])}. List data.classes to keep them apart."
            )
        known = ", ".join(classes[:5]) + (", ..." if len(classes) > 5 else "")
        for row in np.flatnonzero(ids == UNKNOWN).tolist():
            label = listing.labels[row]
            cause = f"its label {label!r} is not one of the classes ({known})" if label else "it has no label"
            self.data.faults.append(listing.images.fault(row, cause))
        return ids

    def _limit(self, labels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The rows of each source to use: all that have a class, or `data.limit` of them over all classes."""
        joined = np.concatenate(labels)
        rows = np.flatnonzero(joined != UNKNOWN)
        if limit := self._spec.data.limit:
            rows = rows[spread(joined[rows], generator(self._spec.train.seed, Stream.LIMIT))[:limit]]
        return by_source(rows, list(map(len, labels)))

    def _hold_out(self, parts: list[Part]) -> list[Part]:
        whole, spec = LabelledImages(parts), self._spec
        held = choose_holdout(whole.labels, whole.digests, spec.data.holdout, spec.train.seed)
        if not held.any():
            raise DataError(
                spec.data.train[0], "too few images to hold any out", "Add more, or set data.val=none"
            )
        masks = np.split(held, np.cumsum([len(part.positions) for part in parts])[:-1])
        validation = []
        for number, (part, mask) in enumerate(zip(parts, masks, strict=True)):
            rows = part.images.rows[part.positions[mask]]
            store = self._store(f"holdout.{number}", part.images.files, rows, self._validation_fit)
            validation.append(Part(store, np.arange(len(rows)), 1.0, part.labels[mask]))
        self.data.splits["val"] = LabelledImages(validation)
        self.data.notes.append(holdout_note(held, spec.train.seed))
        return [part.subset(~mask) for part, mask in zip(parts, masks, strict=True)]


def class_counts(parts: Sequence[Part], classes: int) -> np.ndarray:
    return np.sum([part.weight * np.bincount(part.labels, minlength=classes) for part in parts], axis=0)
