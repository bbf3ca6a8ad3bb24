"""Writes that leave a file or folder whole or absent, whenever the process dies."""

import errno
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from stoker.errors import StokerError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_text(path: Path, text: str) -> None:
    draft = draft_of(path)
    draft.unlink(missing_ok=True)  # a link left in its place must not be followed
    try:
        draft.write_text(text, encoding="utf-8")
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def full_disk_explained(place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors keeps only the text of the system's error.
        cause = next((text for text in map(os.strerror, NO_ROOM) if text in str(error)), None)
        if cause is None or isinstance(error, StokerError):
            raise
        raise StokerError(
            f"The disk of {place} is full: {cause}. All that was saved before is intact. "
            "Free some space, or move the run, and the same command resumes."
        ) from None


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `path`'s place once it is filled and flushed."""
    draft, previous = draft_of(path), _aside(path, "old")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            # safetensors makes files that only their owner can read.
            file.chmod(draft.stat().st_mode & 0o666)
            flush(file)
        flush(draft)
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
        draft.rename(path)
        flush(path.parent)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def draft_of(path: Path) -> Path:
    """Where `path` is written before it takes its place."""
    return _aside(path, "new")


def whole_folder(path: Path) -> Path | None:
    """Where `write_folder` left `path`: aside, if it died between its two renames."""
    return next((place for place in (path, _aside(path, "old")) if place.is_dir()), None)


def _aside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def flush(path: Path, uncache: bool = False) -> None:
    """With `uncache`, the next file reuses this one's pages, and does not push out the data's."""
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if uncache and sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
