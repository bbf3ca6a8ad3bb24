"""The folder of decoded data, kept within a disk budget."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from stoker.errors import InputError


def cache_root() -> Path:
    root = os.environ.get("STOKER_CACHE") or platformdirs.user_cache_dir("stoker")
    return Path(root).expanduser().absolute()


class Cache:
    """Makes room by removing the entries unused for longest, but never one that this object handed out."""

    def __init__(self, budget_gb: float) -> None:
        self.folder = cache_root() / "decoded"
        self.budget_bytes = int(budget_gb * 1e9)
        self._in_use: set[str] = set()
        self._removable: list[tuple[Path, int]] = []
        self._room: float | None = None

    @contextmanager
    def entry(self, name: str) -> Iterator[Path]:
        """The place of an entry, which no other process fills or removes inside this block."""
        self._in_use.add(name)
        self._room = None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock(name):
                yield self.folder / name
                os.utime(self.folder / name)
        except OSError as error:
            raise InputError(
                f"The cache {self.folder} cannot be written: {error.strerror}. "
                "Set STOKER_CACHE to another folder."
            ) from None

    def reserve(self, size: int) -> bool:
        if self._room is None:
            self._room = self._survey()
        if size > self._room and size > self._room + sum(size for _, size in self._removable):
            return False
        while size > self._room and self._removable:
            folder, freed = self._removable.pop()
            with suppress(Timeout), self._lock(_entry_name(folder)).acquire(timeout=0):
                shutil.rmtree(folder, ignore_errors=True)
                self._room += freed
        if size > self._room:
            return False
        self._room -= size
        return True

    def _survey(self) -> float:
        entries = []
        for folder in self.folder.iterdir():
            with suppress(OSError):  # a lock file, or an entry that another process has just moved
                entries.append(
                    (folder.stat().st_mtime, folder, sum(file.stat().st_size for file in folder.iterdir()))
                )
        newest_first = sorted(entries, reverse=True)
        self._removable = [
            (folder, size) for _, folder, size in newest_first if _entry_name(folder) not in self._in_use
        ]
        used = sum(size for *_, size in entries)
        # Half of the disk stays free for checkpoints.
        return min(self.budget_bytes, (shutil.disk_usage(self.folder).free + used) / 2) - used

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / f"{name}.lock")


def _entry_name(folder: Path) -> str:
    """Also of an entry that is still being written beside its place."""
    return folder.name.lstrip(".").partition(".")[0]
