"""Checkpoints: whole or absent, written beside training, verified when read, and free of pickles."""

import json
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from stoker.engine import shards
from stoker.engine.background import Background
from stoker.engine.shards import State
from stoker.engine.team import Team
from stoker.errors import InputError, StokerError
from stoker.files import checksum, draft_of, whole_folder, write_folder
from stoker.spec import RunSection

FORMAT = 1
MANIFEST = "checkpoint.json"
AUTO_SECONDS = 60
AUTO_STALL_SHARE = 0.02  # of the run, at most, waits for saves
AUTO_WRITING_SHARE = 0.1  # and this much has one going on beside it
WARNING_SECONDS = 15  # before a save, its buffers are made
DAMAGE = (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError)


@dataclass
class Progress:
    """All of a run's state that is not a tensor. The data's position is `step`."""

    step: int = 0
    samples: int = 0
    step_seconds: float = 0.0
    data_seconds: float = 0.0  # of those, spent waiting for samples
    validation_seconds: float = 0.0
    seconds: float = 0.0  # with validation and saving
    checkpoint_seconds: float = 0.0  # that training waited for saves
    peak_memory_bytes: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    skipped_files: list[str] = field(default_factory=list)
    validated: list[tuple[int, float]] = field(default_factory=list)  # step, seconds
    untuned: dict[str, float] = field(default_factory=dict)  # the metrics at step 0
    # If the frozen weights are left out: their model's `name` and `revision`, and their `checksum`.
    base: dict[str, Any] | None = None


class Checkpoint(NamedTuple):
    folder: Path
    progress: Progress


def find_latest(folder: Path, team: Team, damaged: Callable[[Path, str], None]) -> Checkpoint | None:
    """The newest one that is whole. The processes divide the reading among them."""
    for name in team.from_leader(lambda: [path.name for path in _newest_first(folder)]):
        path, cause = whole_folder(folder / name) or folder / name, None
        try:
            progress = _verify(path, team)
        except DAMAGE as error:
            cause = str(error)
        except OSError as error:  # may pass, and going back would cost the steps since the one before
            raise StokerError(
                f"{path} cannot be read: {error}. Try again, or delete it to go back."
            ) from None
        if not (causes := list(filter(None, team.gather(cause)))):
            return Checkpoint(path, progress)
        damaged(folder / name, f"Checkpoint {name} is damaged and is not used: {causes[0]}")
    return None


class Checkpoints:
    """Saves a run's checkpoints. `unusable` ones go as soon as there is a newer good one."""

    def __init__(
        self,
        folder: Path,
        run: RunSection,
        team: Team,
        background: Background,
        unusable: list[Path],
        copies: bool,
    ) -> None:
        self._folder, self._run, self._team, self.background = folder, run, team, background
        self._unusable, self._copies = set(unusable), copies
        self._due_at = time.monotonic() + AUTO_SECONDS
        self._buffers: State = {}
        self._job: Future[None] | None = None

    def due(self, step: int) -> bool:
        """The first process's answer is the one that counts."""
        every = self._run.checkpoint_every
        return time.monotonic() >= self._due_at if every == "auto" else step % every == 0

    def prepare(self, steps: int, state: Callable[[], State]) -> None:
        """Makes the buffers in the background, once it is clear that a run of `steps` will need them."""
        every = self._run.checkpoint_every
        is_coming = time.monotonic() >= self._due_at - WARNING_SECONDS if every == "auto" else every < steps
        if is_coming and self._copies and self._job is None:
            live = self._own(state())
            self._job = self.background.submit(lambda: self._buffers.update(shards.host_buffers(live)))

    def save(self, progress: Progress, state: State, goes_on: bool) -> None:
        """If training goes on and there is room, this waits only for a copy in memory, else for the disk."""
        began, content, state = time.monotonic(), asdict(progress), self._own(state)
        if is_copied := goes_on and self._copies:
            if self._job:
                self._job.result()
            self._buffers = self._buffers or shards.host_buffers(state)
            shards.copy_into(self._buffers, state)
            state = self._buffers
        stall, self._due_at = time.monotonic() - began, float("inf")

        def write() -> None:
            self._write(content, state)
            writing = time.monotonic() - began
            waiting = stall if is_copied else writing
            self._due_at = began + max(AUTO_SECONDS, waiting / AUTO_STALL_SHARE, writing / AUTO_WRITING_SHARE)

        self._job = self.background.submit(write)
        if not is_copied:
            self.background.finish()

    def _own(self, state: State) -> State:
        """This process's rows, and its turns among the tensors that all hold whole."""
        whole = [name for name, piece in state.items() if piece.shape is None]
        whole.sort(key=lambda name: state[name].values.nbytes)
        others = set(whole) - set(whole[self._team.rank :: self._team.size])
        return {name: piece for name, piece in state.items() if name not in others}

    def _write(self, progress: dict[str, Any], state: State) -> None:
        team, path = self._team, self._folder / f"step-{progress['step']:08d}"
        if team.leads:
            self._remove_drafts()  # those of killed saves may hold the room that this one needs
        with write_folder(path) if team.leads else nullcontext(draft_of(path)) as draft:
            team.gather("the folder is there", team.saving)
            own = shards.write(state, draft, team, self._after_file)
            files = {name: value for part in team.gather(own, team.saving) for name, value in part.items()}
            if not team.leads:
                return
            content = {"progress": progress, "files": files}
            manifest = {"format": FORMAT, "checksum": _digest(content)} | content
            (draft / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        self._unusable.discard(path)
        usable = [other for other in _newest_first(self._folder) if other not in self._unusable]
        for other in [*usable[self._run.keep_checkpoints :], *self._unusable]:
            # Renamed first, so that a kill leaves nothing that looks like a damaged checkpoint.
            while found := whole_folder(other):
                found.rename(draft_of(other))
                self._remove_drafts()
        self._unusable.clear()

    def _remove_drafts(self) -> None:
        for draft in self._folder.glob(draft_of(Path("step-*")).name):
            shutil.rmtree(draft, ignore_errors=True)

    def _after_file(self) -> None:
        self._team.pulse.beat()
        if self.background.abandoned.is_set():
            raise InterruptedError


def _newest_first(folder: Path) -> list[Path]:
    """Also of one that a kill caught between the two renames of being saved again."""
    found = (re.fullmatch(r"(step-\d{8})|\.(step-\d{8})\.old", path.name) for path in folder.glob("*"))
    return sorted({folder / (match[1] or match[2]) for match in found if match}, reverse=True)


def _digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _verify(path: Path, team: Team) -> Progress:
    manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
    if manifest["format"] > FORMAT:
        raise InputError(f"{path} has format {manifest['format']}, from a newer stoker. Upgrade to open it.")
    if manifest["checksum"] != _digest({key: manifest[key] for key in ("progress", "files")}):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    present = {file.name for file in path.iterdir() if file.name.endswith(".safetensors")}
    if odd := sorted(present ^ manifest["files"].keys()):
        raise ValueError(f"{odd[0]} is {'not part of it' if odd[0] in present else 'missing'}")
    for name in sorted(present)[team.rank :: team.size]:
        if manifest["files"][name] != checksum(path / name):
            raise ValueError(f"{name} does not match its checksum")
        team.pulse.beat()
    return Progress(**manifest["progress"])
