"""Decodes each image or recording once: that scan finds the bad ones and fills a memory-mapped cache."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash
from rich.console import Console
from rich.progress import track

from stoker.files import write_folder
from stoker.hardware import core_count
from stoker.media.cache import Cache
from stoker.media.encoded import BadFile, Encoded

CACHE_VERSION = 3  # raise it when decoding gives other values
NOT_CACHED = -1
INDEX = np.dtype([("digest", "u8"), ("offset", "i8"), ("height", "i4"), ("width", "i4"), ("ends", "i4", 2)])
MAX_THREADS = 16


class Described(NamedTuple):
    values: np.ndarray
    facts: Any  # of the file, as JSON holds them


Fit = Callable[[bytes], np.ndarray | Described]


class Medium(NamedTuple):
    """What is decoded. An array has a height, a width and this `depth`."""

    name: str
    dtype: type
    depth: int
    per_thread: int  # files in flight at once, which bounds the scan's memory
    ends: Callable[[np.ndarray], tuple[int, int]] | None = None  # finds the empty rows at either end


IMAGES = Medium("images", np.uint8, 3, 16)


class DecodedStore:
    """Some rows of `files`, as `fit` makes them. What the budget leaves out is decoded on use."""

    def __init__(
        self, files: Encoded, rows: np.ndarray, fit: Fit, cache: Cache, medium: Medium = IMAGES
    ) -> None:
        self.files, self.rows, self._fit, self._medium = files, rows, fit, medium
        key = xxhash.xxh3_128(f"{CACHE_VERSION} {fit!r} {cache.budget_bytes}".encode())
        for row in rows:
            key.update(os.fsencode(files.stamp(row)) + b"\0")
        with cache.entry(f"{medium.name}-{key.hexdigest()}") as self._folder:
            # A fault may have been a passing one, such as a share that was not mounted.
            if not self._open() or any(not isinstance(self._decode(rows[bad]), str) for bad in self.causes):
                self._scan(cache.reserve)
                self._open()

    @property
    def digests(self) -> np.ndarray:
        """Equal for files of equal content, and 0 for unreadable ones."""
        return self._index["digest"]

    @property
    def extents(self) -> np.ndarray:
        """Each array's height, and the empty rows at its start and at its end."""
        return np.column_stack([self._index["height"], self._index["ends"]]).astype(np.int64)

    @property
    def mapped_bytes(self) -> int:
        return 0 if self._pixels is None else self._pixels.nbytes

    def facts(self) -> list[Any]:
        """What `fit` told of each file, or None."""
        return json.loads((self._folder / "scan.json").read_text(encoding="utf-8"))["facts"]

    def shards(self, positions: np.ndarray) -> np.ndarray:
        return self.files.shards(self.rows[positions])

    def keep_places(self, name: str, earlier: dict[str, str], now: dict[str, str]) -> None:
        """If these are the same files, those gone bad since stay in place, to be skipped on use.

        `earlier` holds the digests that a run began with, and `now` gets these.
        """
        digests, readable = np.frombuffer(bytes.fromhex(earlier.get(name, "")), "<u8"), self.digests != 0
        if len(digests) == len(self.rows) and np.array_equal(digests[readable], self.digests[readable]):
            for position in np.flatnonzero(~readable & (digests != 0)).tolist():
                self._index[position] = digests[position], NOT_CACHED, 0, 0, (0, 0)
                del self.causes[position]
        now[name] = self.digests.astype("<u8").tobytes().hex()

    def values(self, position: int) -> np.ndarray:
        """Height x width x depth. Raises BadFile."""
        digest, offset, height, width, _ = self._index[position].item()
        if offset != NOT_CACHED and self._pixels is not None:
            dtype, depth = self._medium.dtype, self._medium.depth
            size = height * width * depth * np.dtype(dtype).itemsize
            return self._pixels[offset : offset + size].view(dtype).reshape(height, width, depth)
        content = self.files.read(self.rows[position])
        if xxhash.xxh3_64_intdigest(content) != digest:
            raise BadFile("the file has changed since it was checked")
        return self._described(content).values.copy()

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
        causes, size, facts = {}, 0, [None] * len(self.rows)
        results = track(
            self._decode_all(),
            f"Reading {self._medium.name}",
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
                    digest, (pixels, facts[position]) = result
                    fits = reserve(pixels.nbytes)
                    ends = self._medium.ends(pixels) if self._medium.ends else (0, 0)
                    index[position] = digest, size if fits else NOT_CACHED, *pixels.shape[:2], ends
                    if fits:
                        size += file.write(pixels.data)
            np.save(draft / "index.npy", index, allow_pickle=False)
            scan = {"bytes": size, "causes": causes, "facts": facts}
            (draft / "scan.json").write_text(json.dumps(scan), encoding="utf-8")

    def _described(self, content: bytes) -> Described:
        fitted = self._fit(content)
        return fitted if isinstance(fitted, Described) else Described(fitted, None)

    def _decode(self, row: int) -> tuple[int, Described] | str:
        try:
            content = self.files.read(row)
            return xxhash.xxh3_64_intdigest(content), self._described(content)
        except BadFile as error:
            return str(error)

    def _decode_all(self) -> Iterator[tuple[int, Described] | str]:
        threads = min(MAX_THREADS, core_count())  # a machine's other processes wait for this one
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self.rows), threads * self._medium.per_thread):
                yield from pool.map(
                    self._decode, self.rows[start : start + threads * self._medium.per_thread]
                )
