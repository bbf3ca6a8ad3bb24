"""Finds the frames of a KITTI folder, in each of the ways that such folders are laid out."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from stoker.errors import DataError, Fault
from stoker.media.encoded import is_clutter
from stoker.media.images import is_image
from stoker.tasks.detect3d.kitti import read_ids

IMAGES, LABELS, CAMERAS = ("image_2", "images"), ("label_2", "labels"), ("calib", "calibs", "calibration")
LEVELS_ABOVE_A_LIST = 3
NOT_FRAMES = ("classes", "readme")


def frame_key(name: str) -> str:
    """A spreadsheet drops the zeros of 000007."""
    return (name.lstrip("0") or "0") if name.isdecimal() else name.casefold()


def child(folder: Path, *names: str) -> Path | None:
    """The folder inside that has one of these names, in any letter case."""
    spellings = (spelling for name in names for spelling in (name, name.capitalize(), name.upper()))
    return next((folder / spelling for spelling in spellings if (folder / spelling).is_dir()), None)


def find_folder(root: Path, names: tuple[str, ...], half: str = "training") -> Path | None:
    """KITTI's archives may have been unpacked into one folder, or each into its own."""
    for top in filter(None, (root, child(root, "object"), child(root, f"data_object_{names[0]}"))):
        for base in filter(None, (child(top, half), top if half == "training" else None)):
            if found := child(base, *names):
                return found
    return None


def cameras_beside(images: Path) -> Path | None:
    half = images.parent
    unpacked_apart = half.parent.parent / "data_object_calib" / half.name
    return child(half, *CAMERAS) or child(images, *CAMERAS) or child(unpacked_apart, *CAMERAS)


class Folder:
    """The images or the text files of a folder, by frame."""

    def __init__(self, path: Path, holds_images: bool = False) -> None:
        self.path, self._holds_images = path, holds_images

    @cached_property
    def files(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        try:
            names = sorted(os.listdir(self.path))  # noqa: PTH208 (a Path for each would take longer than all else)
        except OSError as error:
            raise DataError(self.path, str(error.strerror).lower(), "Check the path") from None
        for name in names:
            key = frame_key(name.rpartition(".")[0])
            is_wanted = is_image(name) if self._holds_images else name.lower().endswith(".txt")
            if is_wanted and not is_clutter(name) and key not in NOT_FRAMES:
                files.setdefault(key, []).append(name)
        return files

    def file(self, frame: str, what: str, fix: str = "Add it") -> Path:
        """Raises DataError."""
        names = self.files.get(frame_key(frame), [])
        exact = [name for name in names if name.rpartition(".")[0] == frame] or names
        if not exact:
            raise DataError(self.path / frame, f"this frame has no {what}", fix)
        if len(exact) > 1:
            raise DataError(self.path / exact[0], f"{exact[1]} is the same frame", "Remove one")
        return self.path / exact[0]

    def frames(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[0] for names in self.files.values() for name in names))


def listed_frames(path: Path, *folders: Folder) -> list[tuple[int, str]]:
    """The line and id of each frame, once. A list may hold the frames' file names, and a title."""
    frames: dict[str, tuple[int, str]] = {}
    for number, (line, entry) in enumerate(read_ids(path)):
        if entry.lower().endswith(".txt") or is_image(entry):
            entry = PureWindowsPath(entry).stem
        files = next(
            (folder.files[frame_key(entry)] for folder in folders if frame_key(entry) in folder.files), []
        )
        is_title = not frames and (" " in entry or (number == 0 and not any(map(str.isdecimal, entry))))
        if files or not is_title:
            frames.setdefault(files[0] if len(files) == 1 else entry, (line, entry))
    if not frames:
        raise DataError(
            path, f"it lists no frame of {folders[0].path}", "Write one id to a line, as in 000007"
        )
    return list(frames.values())


class FrameFiles(NamedTuple):
    image: Path
    labels: Path
    camera: Path


def root_above(listing: Path) -> Path | None:
    return next((root for root in listing.parents[:LEVELS_ABOVE_A_LIST] if find_folder(root, IMAGES)), None)


def list_frames(source: Path, root: Path | None, role: str) -> Iterator[FrameFiles | Fault]:
    """`source` is a list of frames in `root`, or a KITTI folder."""
    if not source.exists():
        raise DataError(source, "no such file or folder", f"Check data.{role}")
    if source.is_dir():
        root = source.parent if source.name.lower() in (*IMAGES, *LABELS) else source
    elif (root := root or root_above(source)) is None:
        raise DataError(source, "no KITTI folder lies around this list", "Name it with data.root")
    # The ids of KITTI's test frames start at 0 again, so they also name training frames.
    is_unlabelled = source.stem.lower() == "test" and find_folder(root, IMAGES, "testing")
    half = "testing" if source.is_file() and is_unlabelled else "training"
    images, labels, cameras = (_required(root, names, half, role) for names in (IMAGES, LABELS, CAMERAS))
    if source.is_dir():
        own = {frame_key(frame) for frame in images.frames()}
        frames = [(0, frame) for frame in images.frames()]
        frames += [(0, frame) for frame in labels.frames() if frame_key(frame) not in own]
    else:
        frames = listed_frames(source, images, labels)
    for line, frame in frames:
        way_out = f"or remove line {line} of {source}" if line else "or remove the frame"
        try:
            yield FrameFiles(
                images.file(frame, "image", f"Add it, {way_out}"),
                labels.file(frame, "label file", f"Add one, empty if nothing is in view, {way_out}"),
                cameras.file(frame, "calibration", f"Add it, {way_out}"),
            )
        except DataError as error:
            yield error.fault


def _required(root: Path, names: tuple[str, ...], half: str, role: str) -> Folder:
    if found := find_folder(root, names, half):
        return Folder(found, holds_images=names == IMAGES)
    fix = f"Give a folder with image_2, label_2 and calib in data.root or data.{role}"
    if half == "testing" and names == LABELS:
        fix = f"KITTI's test frames have no labels: leave them out of data.{role}, and use `stoker predict`"
    raise DataError(root, f"it has no {half}/{names[0]}" if root.is_dir() else "no such folder", fix)
