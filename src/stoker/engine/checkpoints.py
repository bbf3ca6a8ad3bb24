"""Checkpoints: whole or absent, verified when read, and free of pickles."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

from stoker.engine.best import portable
from stoker.errors import InputError
from stoker.files import checksum, write_folder

FORMAT = 1
TENSORS, MANIFEST = "state.safetensors", "checkpoint.json"
KEPT = 2
AUTO_SECONDS = 60
AUTO_TIME_SHARE = 0.02  # of the run, at most, goes into saving


@dataclass
class Progress:
    """All of a run's state that is not a tensor. The data's position is `step`."""

    step: int = 0
    samples: int = 0
    step_seconds: float = 0.0
    seconds: float = 0.0  # with validation and saving
    peak_memory_bytes: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    skipped_files: list[str] = field(default_factory=list)
    validated: list[tuple[int, float]] = field(default_factory=list)  # step, seconds


class Checkpoint(NamedTuple):
    progress: Progress
    tensors: dict[str, Tensor]


class Checkpoints:
    def __init__(self, folder: Path, every: int | Literal["auto"] = "auto") -> None:
        self._folder, self._every = folder, every
        self._due_at = time.monotonic() + AUTO_SECONDS

    def due(self, step: int) -> bool:
        return time.monotonic() >= self._due_at if self._every == "auto" else step % self._every == 0

    def save(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        began = time.monotonic()
        path = self._folder / f"step-{progress.step:08d}"
        with write_folder(path) as draft:
            save_file(portable(tensors, progress.step), draft / TENSORS)
            content = {"progress": asdict(progress), "files": {TENSORS: checksum(draft / TENSORS)}}
            manifest = {"format": FORMAT, "checksum": _digest(content)} | content
            (draft / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        # Any later one was damaged, or the run would have resumed from it.
        kept = [other for other in self._newest_first() if other <= path][:KEPT]
        for other in [*self._folder.glob(".step-*"), *self._newest_first()]:
            if other not in kept:
                shutil.rmtree(other, ignore_errors=True)
        now = time.monotonic()
        self._due_at = now + max(AUTO_SECONDS, (now - began) / AUTO_TIME_SHARE)

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        for path in self._newest_first():
            try:
                return _read(path)
            except (OSError, ValueError, KeyError, TypeError) as error:
                warn(f"Checkpoint {path.name} is damaged and is not used: {error}")
        return None

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-" + "[0-9]" * 8), reverse=True)


def _digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _read(path: Path) -> Checkpoint:
    manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
    if manifest["format"] > FORMAT:
        raise InputError(f"{path} has format {manifest['format']}, from a newer stoker. Upgrade to open it.")
    if manifest["checksum"] != _digest({key: manifest[key] for key in ("progress", "files")}):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    if manifest["files"][TENSORS] != checksum(path / TENSORS):
        raise ValueError(f"{TENSORS} does not match its checksum")
    return Checkpoint(Progress(**manifest["progress"]), load_file(path / TENSORS))
