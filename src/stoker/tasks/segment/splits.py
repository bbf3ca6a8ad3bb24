"""Scans a spec's sources into splits, and says what is wrong with them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stoker import wording
from stoker.errors import DataError, Fault
from stoker.media.cache import Cache
from stoker.media.encoded import BadFile
from stoker.media.store import DecodedStore
from stoker.tasks.image_splits import choose_holdout, holdout_note, leaks, limited_rows, typical_size
from stoker.tasks.protocol import Data
from stoker.tasks.segment.classes import IGNORED, ClassMap, UnknownValue, settle
from stoker.tasks.segment.framing import Frame, Size
from stoker.tasks.segment.masks import MASKS, Contents, ReadMask
from stoker.tasks.segment.polygons import Yolo
from stoker.tasks.segment.samples import MaskedImages, Part
from stoker.tasks.segment.sources import Listing, list_source
from stoker.tasks.segment.spec import SegmentSpec

RARE_SHARE = 1e-5


class _Scan(NamedTuple):
    """Some rows of a source, before their classes are known."""

    listing: Listing
    images: DecodedStore
    masks: DecodedStore
    sizes: list[Size | None]
    contents: list[Contents | None]


class SplitReader:
    """Collects what it finds in `data`."""

    def __init__(self, spec: SegmentSpec, earlier_digests: dict[str, str]) -> None:
        self.data, self._earlier_digests = Data(), earlier_digests
        self._spec, self._cache = spec, Cache(spec.run.cache_gb)
        self._listings: dict[str, list[Listing]] = {}

    @cached_property
    def _classes(self) -> ClassMap:
        return ClassMap(self._spec.data)

    def typical_size(self) -> Size | None:
        return typical_size([listing.images for listing in self._list("train")])

    def read_training(self) -> list[Part]:
        """Also settles the classes, and holds out validation samples if the spec names none."""
        spec = self._spec
        assert spec.train.zoom
        scans = self._scan_all("train", self._list("train"), max(1, *spec.train.zoom))
        self._settle_classes(scans)
        parts = [self._part(scan, source.weight) for scan, source in zip(scans, spec.data.train, strict=True)]
        return self._hold_out(parts) if spec.data.val is None and any(map(len, parts)) else parts

    def _settle_classes(self, scans: list[_Scan]) -> None:
        data = self._spec.data
        place = (data.train_masks or data.train)[0]
        if data.classes is None and len({scan.listing.is_drawn for scan in scans}) > 1:
            fix = "Join their values, as in data.classes={background: [0, background], cat: [1, cat]}"
            raise DataError(place, "some sources have masks and others polygons", fix)
        if data.limit and data.classes is None:  # a trial's few images may lack a class
            roles = [role for role in ("val", "test") if getattr(data, role)]
            scans = scans + [scan for role in roles for scan in self._scan_all(role, self._list(role), None)]
        pairs = [pair for scan in scans for pair in zip(scan.contents, scan.sizes, strict=True)]
        masks = [mask for mask, size in pairs if mask and tuple(mask.size) == size]
        if not (masks := masks or [mask for mask, _ in pairs if mask]):
            causes = ((scan.masks, *item) for scan in scans for item in scan.masks.causes.items())
            for store, position, cause in causes:
                raise DataError(store.files.name(store.rows[position]), cause, "Check data.train_masks")
            raise DataError(data.train[0], "no sample can be used", "Check data.train")
        self.data.notes += settle(data, masks, scans[0].listing, place)

    def read_scored(self, role: str) -> None:
        if getattr(self._spec.data, role):
            parts = [self._part(scan, 1.0) for scan in self._scan_all(role, self._list(role), None)]
            self.data.splits[role] = MaskedImages(parts, self._spec.data)

    def review(self, train: MaskedImages) -> None:
        names, warnings = self._classes.names, self.data.warnings
        splits = {"train": train} | {
            role: split for role, split in self.data.splits.items() if isinstance(split, MaskedImages)
        }
        shares = {}
        for role, split in splits.items():
            counts = np.sum([part.pixels() for part in split.parts], axis=0)
            own = (counts / max(1, np.sum(counts))).tolist()
            shares[role] = dict(zip(names, own, strict=False)) | {"(ignored)": own[IGNORED]}
            if absent := [name for name in names if len(split) and not shares[role][name]]:
                warnings.append(f"No {role} pixel for {len(absent)} of the classes: {', '.join(absent[:5])}.")
            is_refused = self.data.faults and not self._spec.data.skip_bad  # and those tell the cause
            if len(split) and len(names) - len(absent) < 2 and not is_refused:
                place = (getattr(self._spec.data, role) or self._spec.data.train)[0]
                fix = "Check the masks and data.ignore_index, or give more images"
                raise DataError(place, f"the {role} masks show fewer than two classes", fix)
        if rare := [name for name in names if 0 < shares["train"][name] < RARE_SHARE]:
            warnings.append(
                f"Hardly any pixel has these classes: {', '.join(rare[:5])}. "
                "If they come of blurred edges or slips, add them to data.ignore_index."
            )
        self.data.findings["pixel_shares"] = shares
        warnings += leaks(train, self.data.splits)

    def _list(self, role: str) -> list[Listing]:
        if role in self._listings:
            return self._listings[role]
        data = self._spec.data
        sources = getattr(data, role)
        masks = getattr(data, f"{role}_masks") or [None] * len(sources)
        listings = [list_source(source, own, role, data) for source, own in zip(sources, masks, strict=True)]
        for listing in listings:
            self.data.faults += listing.faults
            self.data.notes += listing.notes
            if unpaired := listing.unpaired:
                count = wording.counted(len(unpaired), "mask")
                self.data.warnings.append(f"No {role} image for {count}: {', '.join(unpaired[:3])}.")
        return self._listings.setdefault(role, listings)

    def _scan_all(self, role: str, listings: Sequence[Listing], zoom: float | None) -> list[_Scan]:
        chosen = limited_rows([len(listing.images) for listing in listings], self._spec)
        return [
            self._scan(f"{role}.{number}", listings[number], rows, zoom) for number, rows in enumerate(chosen)
        ]

    def _scan(self, name: str, listing: Listing, rows: np.ndarray, zoom: float | None) -> _Scan:
        assert self._spec.data.image_size
        frame = Frame(self._spec.data.image_size, self._spec.data.scale, zoom)
        images = DecodedStore(listing.images, rows, frame, self._cache)
        images.keep_places(name, self._earlier_digests, self.data.digests)
        sizes = [size and tuple(size) for size in images.facts()]
        if isinstance(listing.masks, Yolo):
            listing.masks.sizes[rows] = np.reshape([size or (0, 0) for size in sizes], (-1, 2))
        reader = ReadMask(listing.is_drawn, frame if zoom else None)
        masks = DecodedStore(listing.masks, rows, reader, self._cache, MASKS)
        masks.keep_places(f"{name}.masks", self._earlier_digests, self.data.digests)
        return _Scan(listing, images, masks, sizes, [facts and Contents(*facts) for facts in masks.facts()])

    def _part(self, scan: _Scan, weight: float) -> Part:
        classes, good, tables, pixels = self._classes, [], [], []
        for position, (row, size, mask) in enumerate(
            zip(scan.images.rows, scan.sizes, scan.contents, strict=True)
        ):
            table, fault = np.zeros(0, np.uint8), None
            if position in scan.images.causes:
                fault = scan.listing.images.fault(row, scan.images.causes[position])
            elif position in scan.masks.causes:
                fault = scan.listing.masks.fault(row, scan.masks.causes[position])
            elif size and mask and (cause := size_mismatch(mask, size, scan.listing.images.name(row))):
                fault = Fault(scan.listing.masks.name(row), cause, "Save it at the size of the upright image")
            elif mask:  # or it has gone bad since the run began
                try:
                    table = classes.table(mask)
                except UnknownValue as error:
                    fault = Fault(scan.listing.masks.name(row), str(error), error.fix)
                except BadFile as error:
                    fault = Fault(
                        scan.listing.masks.name(row), str(error), "Save it as a PNG like the others"
                    )
            self.data.faults += [fault] if fault else []
            good += [] if fault else [position]
            tables.append(table)
            pixels += mask.pixels[: len(table)] if mask else []
        sizes = np.reshape([size or (0, 0) for size in scan.sizes], (-1, 2))
        starts, classes_of = (
            np.cumsum([0, *map(len, tables)]),
            np.concatenate([np.zeros(0, np.uint8), *tables]),
        )
        return Part(
            scan.images, np.array(good, int), weight, scan.masks, sizes, starts, classes_of, np.array(pixels)
        )

    def _hold_out(self, parts: list[Part]) -> list[Part]:
        whole, spec = MaskedImages(parts, self._spec.data), self._spec
        held = self._chosen(whole)
        if not held.any() and self.data.faults and not spec.data.skip_bad:
            return parts
        if not held.any():
            raise DataError(
                spec.data.train[0], "too few images to hold any out", "Add more, or set data.val=none"
            )
        masks, validation = np.split(held, np.cumsum(list(map(len, parts)))[:-1]), []
        for number, (part, mask) in enumerate(zip(parts, masks, strict=True)):
            scan = self._scan(
                f"holdout.{number}", self._list("train")[number], part.images.rows[part.positions[mask]], None
            )
            validation.append(self._part(scan, 1.0))
        self.data.splits["val"] = MaskedImages(validation, spec.data)
        self.data.notes.append(holdout_note(held, spec.train.seed))
        return [
            replace(part, positions=part.positions[~mask]) for part, mask in zip(parts, masks, strict=True)
        ]

    def _chosen(self, whole: MaskedImages) -> np.ndarray:
        """Images go by their rarest class. A run keeps its choice, which a mask gone bad would change."""
        earlier = np.frombuffer(bytes.fromhex(self._earlier_digests.get("held", "")), bool)
        if len(earlier) != len(whole):
            counts = np.sum([part.pixels() for part in whole.parts], axis=0)
            tables = (part.table(position).tolist() for part in whole.parts for position in part.positions)
            rarest = np.array([min(table, key=counts.__getitem__, default=0) for table in tables])
            earlier = choose_holdout(rarest, whole.digests, self._spec.data.holdout, self._spec.train.seed)
        self.data.digests["held"] = earlier.tobytes().hex()
        return earlier


def size_mismatch(mask: Contents, size: Size, image: str) -> str | None:
    if tuple(mask.size) == tuple(size):
        return None
    return f"the mask is {mask.size[1]}x{mask.size[0]}, and {image} is {size[1]}x{size[0]}"
