"""Scans a spec's sources into splits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from stoker.errors import DataError, Fault
from stoker.media.cache import Cache
from stoker.media.encoded import Files
from stoker.media.store import DecodedStore
from stoker.tasks.detect3d import layout
from stoker.tasks.detect3d.framing import Keep, Size
from stoker.tasks.detect3d.kitti import NUMBERS, SOLID, Objects, Scenes, read_camera, read_objects
from stoker.tasks.detect3d.layout import FrameFiles
from stoker.tasks.detect3d.samples import Frames, Part
from stoker.tasks.detect3d.spec import Detect3dSpec, class_key
from stoker.tasks.image_splits import choose_holdout, holdout_note, limited_rows, typical_size
from stoker.tasks.protocol import Data

MOST_YAW = 2.5 * np.pi  # converters leave some angles unwrapped
NOTHING = Objects(np.zeros(0, str), np.zeros((0, NUMBERS)))


class SplitReader:
    """Collects what it finds in `data`. `frames` makes a split, once the priors are known."""

    def __init__(
        self, spec: Detect3dSpec, earlier_digests: dict[str, str], frames: Callable[[list[Part]], Frames]
    ) -> None:
        self.data, self._earlier_digests, self._frames = Data(), earlier_digests, frames
        self._spec, self._cache = spec, Cache(spec.run.cache_gb)
        self._listings: dict[str, list[list[FrameFiles]]] = {}
        self._held: list[Part] = []

    def typical_size(self) -> Size | None:
        return typical_size([_images(frames) for frames in self._list("train")])

    def read_training(self) -> list[Part]:
        parts = self._read("train")
        return self._hold_out(parts) if self._spec.data.val is None and any(map(len, parts)) else parts

    def read_scored(self, role: str) -> None:
        if parts := self._held if role == "val" and self._held else self._read(role):
            self.data.splits[role] = self._frames(parts)

    def _list(self, role: str) -> list[list[FrameFiles]]:
        if role not in self._listings:
            self._listings[role], root = [], self._spec.data.root
            for path in (source.path for source in getattr(self._spec.data, role) or ()):
                found = list(layout.list_frames(path, root, role))
                self._listings[role].append([one for one in found if isinstance(one, FrameFiles)])
                self.data.faults += [one for one in found if isinstance(one, Fault)]
                own = layout.root_above(path) if root and path.is_file() else None
                if root and own and not (own.is_relative_to(root) or root.is_relative_to(own)):
                    self.data.warnings.append(f"{path} lies in {own}, but its frames are read from {root}.")
        return self._listings[role]

    def _read(self, role: str) -> list[Part]:
        listings, sources = self._list(role), getattr(self._spec.data, role) or ()
        chosen = limited_rows(list(map(len, listings)), self._spec)
        return [
            self._part(f"{role}.{number}", frames, rows, source.weight)
            for number, (frames, rows, source) in enumerate(zip(listings, chosen, sources, strict=True))
        ]

    def _part(self, name: str, frames: list[FrameFiles], rows: np.ndarray, weight: float) -> Part:
        assert self._spec.data.image_size
        images = DecodedStore(_images(frames), rows, Keep(self._spec.data.image_size), self._cache)
        images.keep_places(name, self._earlier_digests, self.data.digests)
        objects, cameras, good = [NOTHING] * len(rows), np.zeros((len(rows), 3, 4)), []
        for position, row in enumerate(rows):
            try:
                if position in images.causes:
                    raise DataError(
                        frames[row].image, images.causes[position], "Replace it, or drop the frame"
                    )
                cameras[position], objects[position] = (
                    read_camera(frames[row].camera),
                    self._labels(frames[row]),
                )
                good.append(position)
            except DataError as error:
                self.data.faults.append(error.fault)
        sizes = np.array([size or (1, 1) for size in images.facts()], int).reshape(-1, 2)
        return Part(images, np.array(good, int), weight, Scenes.of(objects), cameras, sizes)

    def _labels(self, frame: FrameFiles) -> Objects:
        objects = read_objects(frame.labels)
        is_wanted = np.isin(objects.types, list(map(class_key, self._spec.data.classes)))
        for at in np.flatnonzero(is_wanted & (objects.values[:, SOLID][:, :3] <= 0).any(1)):
            cause = f"object {at + 1}, a {objects.types[at]}, has no height, width or length"
            raise DataError(frame.labels, cause, "Label it in 3D, or call it DontCare")
        for at in np.flatnonzero(is_wanted & (np.abs(objects.values[:, SOLID][:, 6]) > MOST_YAW)):
            raise DataError(
                frame.labels, f"the yaw of object {at + 1} is more than a full turn", "Write radians"
            )
        return objects

    def _hold_out(self, parts: list[Part]) -> list[Part]:
        spec = self._spec
        digests = np.concatenate([part.images.digests[part.positions] for part in parts])
        held = choose_holdout(np.zeros(len(digests), int), digests, spec.data.holdout, spec.train.seed)
        if not held.any() and (spec.data.skip_bad or not self.data.faults):
            raise DataError(
                spec.data.train[0], "too few frames to hold any out", "Add more, or set data.val=none"
            )
        pairs = list(zip(parts, np.split(held, np.cumsum(list(map(len, parts)))[:-1]), strict=True))
        self._held = [
            replace(part, positions=part.positions[mask], weight=1) for part, mask in pairs if mask.any()
        ]
        self.data.notes.append(holdout_note(held, spec.train.seed))
        self.data.warnings.append(
            "Frames of one video look alike, so a random holdout may leak, and score too high. "
            "List the frames of other drives in data.val."
        )
        return [replace(part, positions=part.positions[~mask]) for part, mask in pairs]


def _images(frames: Sequence[FrameFiles]) -> Files:
    return Files([str(frame.image) for frame in frames])
