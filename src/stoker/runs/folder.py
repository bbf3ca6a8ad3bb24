"""The run folder: where its files are, who may write to it, and whether a command belongs to it."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
import yaml
from filelock import FileLock, Timeout

from stoker.errors import InputError
from stoker.files import to_json, whole_folder, write_text
from stoker.spec import Spec
from stoker.spec_loader import load_spec

FORMAT = 1
LENGTH_KEYS = ("train.epochs", "train.steps")
LOCK_SECONDS = 1  # the processes of a run that was just killed take a moment to go
_summary_writer = threading.Lock()


class Origin(NamedTuple):
    """What a run began with. A resume is held to it. Only the length ever changes."""

    given_keys: list[str]
    settings: dict[str, Any]
    digests: dict[str, str]

    def at_length_of(self, spec: Spec) -> "Origin":
        length = {key: spec.computed()[key] for key in LENGTH_KEYS}
        if length.items() <= self.settings.items():
            return self
        given = [key for key in self.given_keys if key not in length] + [key for key in length if length[key]]
        decay = {"train.decay_steps": spec.train.decay_steps}
        return Origin(given, self.settings | length | decay, self.digests)


class Run:
    """A run folder. Any function that takes a run takes one of these, or its path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.spec_file = self.path / "spec.yaml"
        self.summary_file = self.path / "summary.json"
        self.origin_file = self.path / "origin.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.log_file = self.path / "train.log"
        self.report_file = self.path / "report.html"
        self.exhibits_file = self.path / "exhibits.json"
        self.model_folder = self.path / "model"
        self.checkpoints_folder = self.path / "checkpoints"
        self.tensorboard_folder = self.path / "tensorboard"

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)

    def __repr__(self) -> str:
        return f"Run({str(self)!r})"

    @classmethod
    def named_after(cls, spec: Spec) -> "Run":
        given = spec.computed(only_given=True)
        digest = xxhash.xxh3_64_hexdigest(json.dumps(given, sort_keys=True).encode())
        return cls(Path("runs") / f"{spec.task.rpartition(':')[2].lower()}-{digest[:8]}")

    def exists(self) -> bool:
        return self.spec_file.is_file() and self.summary_file.is_file()

    @property
    def summary(self) -> dict[str, Any]:
        if not self.exists():
            raise InputError(
                f"{self} is not a run: it has no spec.yaml and summary.json. Give a run.dir of `train`."
            )
        try:
            summary = json.loads(self.summary_file.read_text(encoding="utf-8"))
            newer = summary["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.summary_file} is damaged ({error}). Restore it from a copy.") from None
        if newer:
            raise InputError(
                f"{self} has format {summary['format']}, from a newer stoker. Upgrade to open it."
            )
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        with _summary_writer:  # the thread that watches the other processes may write too
            write_text(self.summary_file, to_json({"format": FORMAT} | summary, indent=2) + "\n")

    @property
    def origin(self) -> Origin:
        try:
            return Origin(**json.loads(self.origin_file.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self.origin_file} is damaged ({error}). Restore it from a copy.") from None

    def write_origin(self, origin: Origin) -> None:
        write_text(self.origin_file, to_json(origin._asdict()))

    def read_spec(self, overrides: Mapping[str, Any]) -> Spec:
        _ = self.summary  # refuses a folder that is no run, or a newer one
        return load_spec(self.spec_file, overrides)

    def write_spec(self, spec: Spec) -> None:
        # Without run.dir the folder can be moved, and training from this file starts a run of its own.
        tree = spec.model_dump(mode="json", exclude={"run": {"dir"}})
        write_text(self.spec_file, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    def best_model(self) -> Path:
        if (folder := whole_folder(self.model_folder)) is None:
            raise InputError(f"{self} has no model yet. Resume it with: stoker train {self}")
        return folder

    def require_usable(self, free: bool) -> None:
        """Refuses a place that holds something else and, if it must be `free`, a run that is in use."""
        if self.exists():
            with self.locked() if free else nullcontext():
                return
        # A first start may have died before it wrote its summary.
        own = {self.origin_file.name, self.spec_file.name} if (self.path / ".lock").exists() else set()
        if self.path.is_file() or any(
            not item.name.startswith(".") and item.name not in own for item in self.path.glob("*")
        ):
            raise InputError(f"{self} exists and is not a run. Choose another run.dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        path = self.path / ".lock"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Nothing that a run writes may lead out of its folder.
            for item in (
                path,
                self.metrics_file,
                self.log_file,
                self.checkpoints_folder,
                self.tensorboard_folder,
            ):
                if item.is_symlink():
                    raise InputError(f"{item} is a link. Replace it with what it points to.")
            lock = FileLock(path).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise InputError(
                f"{self} is in use by another process. Stop that, or choose another run.dir."
            ) from None
        except OSError as error:
            raise InputError(f"{self} cannot be written: {error.strerror}. Choose another run.dir.") from None
        with lock:
            yield

    def move_aside(self) -> "Run":
        names = (self.path.with_name(f"{self.path.name}.old-{number}") for number in count(1))
        return Run(self.path.rename(next(name for name in names if not name.exists())))


def given_keys(spec: Spec) -> list[str]:
    """The keys of what is computed that the user set. Ask before any default is filled in."""
    return list(spec.computed(only_given=True))
