"""Writes that leave a file or folder whole or absent, whenever the process dies."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash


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
    draft = _aside(path, "new")
    draft.unlink(missing_ok=True)  # a link left in its place must not be followed
    draft.write_text(text, encoding="utf-8")
    _flush(draft)
    draft.replace(path)


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes `path`'s place once it is filled and flushed."""
    draft, previous = _aside(path, "new"), _aside(path, "old")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            # safetensors makes files that only their owner can read.
            file.chmod(draft.stat().st_mode & 0o666)
            _flush(file)
        _flush(draft)
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
        draft.rename(path)
        _flush(path.parent)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def whole_folder(path: Path) -> Path | None:
    """Where `write_folder` left `path`: aside, if it died between its two renames."""
    return next((place for place in (path, _aside(path, "old")) if place.is_dir()), None)


def _aside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
