"""Finds and reads the files that hold images and recordings."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from stoker.errors import Fault

MAX_FILE_BYTES = 1 << 30
AT_HAND = -1  # in place of a shard
SHARDS_AT_A_TIME = 4  # whose samples an epoch mixes


class BadFile(Exception):
    """Its text is the cause."""


def is_clutter(name: str) -> bool:
    """Left by a file manager, an archiver or a notebook."""
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def walk_files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every file below a folder, in a fixed order, through links but not in circles."""
    if (real := folder.resolve()) in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = sorted(
            (entry for entry in listing if not is_clutter(entry.name)), key=lambda entry: entry.name
        )
    for entry in entries:
        if entry.is_dir():
            yield from walk_files(Path(entry.path), ancestors | {real})
        else:
            yield entry.path


def read_file(path: str | Path) -> bytes:
    file = Path(path)
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BadFile(f"the file is larger than {MAX_FILE_BYTES >> 30} GB")
        if not file.is_file():
            raise BadFile("not a file")
        return file.read_bytes()
    except (OSError, ValueError) as error:
        raise BadFile(getattr(error, "strerror", str(error)).lower()) from None


class Encoded(ABC):
    """Encoded images or recordings, wherever they lie."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> bytes:
        """Raises BadFile."""

    @abstractmethod
    def stamp(self, index: int) -> str:
        """Cheap, and different whenever the content may be."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    def path(self, index: int) -> str:
        """What other tools call it."""
        return self.name(index)

    def fault(self, index: int, cause: str) -> Fault:
        return Fault(self.name(index), cause, "Replace or remove it")

    def shards(self, indices: np.ndarray) -> np.ndarray:
        """The shard that must be fetched to read each of these."""
        return np.full(len(indices), AT_HAND)


class Files(Encoded):
    """`listing` is the table that named the files, with the line of each."""

    def __init__(self, paths: Sequence[str], listing: tuple[Path, Sequence[int]] | None = None) -> None:
        self._paths = np.array([os.fsencode(path) for path in paths], dtype=bytes)
        self._listing = listing and (listing[0], np.array(listing[1]))

    def __len__(self) -> int:
        return len(self._paths)

    def name(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def read(self, index: int) -> bytes:
        return read_file(self.name(index))

    def stamp(self, index: int) -> str:
        return file_stamp(self.name(index))

    def fault(self, index: int, cause: str) -> Fault:
        if not self._listing:
            return super().fault(index, cause)
        table, lines = self._listing
        fix = f"Replace it, or mend line {lines[index]} of {table}"
        return Fault(self.name(index), cause, fix)


def file_stamp(path: str) -> str:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return f"{path} missing"
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
