"""Decodes each image once: that scan finds the bad ones and fills a memory-mapped cache."""

import json
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from rich.console import Console
from rich.progress import track

from stoker.errors import Fault
from stoker.files import write_folder
from stoker.hardware import core_count
from stoker.media.cache import Cache
from stoker.media.images import BadImage, read_file

CACHE_VERSION = 1  # raise it when decoding gives other pixels
NOT_CACHED = -1
INDEX = np.dtype([("digest", "u8"), ("offset", "i8"), ("height", "i4"), ("width", "i4")])
IMAGES_PER_THREAD = 16  # in flight at once, which bounds the scan's memory
MAX_THREADS = 16

Fit = Callable[[bytes], np.ndarray]


class Images(ABC):
    """Encoded images, wherever they lie."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> bytes:
        """Raises BadImage."""

    @abstractmethod
    def stamp(self, index: int) -> str:
        """Cheap, and different whenever the image may be."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    def fault(self, index: int, cause: str) -> Fault:
        return Fault(self.name(index), cause, "Replace or remove it")


class ImageFiles(Images):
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


class ImageStore:
    """Some rows of `images`, as `fit` makes them. What the budget leaves out is decoded on use."""

    def __init__(self, images: Images, rows: np.ndarray, fit: Fit, cache: Cache) -> None:
        self.images, self.rows, self._fit = images, rows, fit
        key = xxhash.xxh3_128(f"{CACHE_VERSION} {fit!r} {cache.budget_bytes}".encode())
        for row in rows:
            key.update(os.fsencode(images.stamp(row)) + b"\0")
        with cache.entry(f"images-{key.hexdigest()}") as self._folder:
            # A fault may have been a passing one, such as a share that was not mounted.
            if not self._open() or any(not isinstance(self._decode(rows[bad]), str) for bad in self.causes):
                self._scan(cache.reserve)
                self._open()

    @property
    def digests(self) -> np.ndarray:
        """Equal for files of equal content, and 0 for unreadable ones."""
        return self._index["digest"]

    @property
    def mapped_bytes(self) -> int:
        return 0 if self._pixels is None else self._pixels.nbytes

    def keep_places(self, digests: np.ndarray) -> None:
        """If these are the same images, those gone bad since stay in place, to be skipped on use."""
        readable = self.digests != 0
        if len(digests) == len(self.rows) and np.array_equal(digests[readable], self.digests[readable]):
            for position in np.flatnonzero(~readable & (digests != 0)).tolist():
                self._index[position] = digests[position], NOT_CACHED, 0, 0
                del self.causes[position]

    def pixels(self, position: int) -> np.ndarray:
        """Height x width x 3, uint8. Raises BadImage."""
        digest, offset, height, width = self._index[position].item()
        if offset != NOT_CACHED and self._pixels is not None:
            return self._pixels[offset : offset + height * width * 3].reshape(height, width, 3)
        content = self.images.read(self.rows[position])
        if xxhash.xxh3_64_intdigest(content) != digest:
            raise BadImage("the file has changed since it was checked")
        return self._fit(content).copy()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pixels": None}  # a spawned worker maps the file itself

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state.copy()
        self._open()
        self._index = state["_index"]

    def _open(self) -> bool:
        try:
            self._index = np.load(self._folder / "index.npy", allow_pickle=False)
            scan = json.loads((self._folder / "scan.json").read_text(encoding="utf-8"))
            self.causes = {int(position): cause for position, cause in scan["causes"].items()}
            pixels = self._folder / "pixels"
            if pixels.stat().st_size != scan["bytes"]:
                return False
            self._pixels = np.asarray(np.memmap(pixels, mode="c")) if scan["bytes"] else None
        except (OSError, ValueError, EOFError):
            return False
        return True

    def _scan(self, reserve: Callable[[int], bool]) -> None:
        index = np.zeros(len(self.rows), INDEX)
        causes, size = {}, 0
        results = track(
            self._decode_all(),
            "Reading images",
            total=len(self.rows),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        with write_folder(self._folder) as draft:
            with (draft / "pixels").open("wb") as file:
                for position, result in enumerate(results):
                    if isinstance(result, str):
                        causes[position] = result
                        continue
                    digest, pixels = result
                    fits = reserve(pixels.nbytes)
                    index[position] = digest, size if fits else NOT_CACHED, *pixels.shape[:2]
                    if fits:
                        size += file.write(pixels.data)
            np.save(draft / "index.npy", index, allow_pickle=False)
            (draft / "scan.json").write_text(json.dumps({"bytes": size, "causes": causes}), encoding="utf-8")

    def _decode(self, row: int) -> tuple[int, np.ndarray] | str:
        try:
            content = self.images.read(row)
            return xxhash.xxh3_64_intdigest(content), self._fit(content)
        except BadImage as error:
            return str(error)

    def _decode_all(self) -> Iterator[tuple[int, np.ndarray] | str]:
        threads = min(MAX_THREADS, core_count())  # a machine's other processes wait for this one
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self.rows), threads * IMAGES_PER_THREAD):
                yield from pool.map(self._decode, self.rows[start : start + threads * IMAGES_PER_THREAD])
