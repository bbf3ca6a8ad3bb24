"""Reads a config file of any of the known syntaxes into plain values."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.importers import protobuf_text, shell
from stoker.spec_loader import MAX_DEPTH, SpecFile, read_text


@dataclass
class Config:
    path: Path
    text: str
    tree: dict[str, Any]
    gpus: int | None = None  # where the file says
    notes: list[str] = field(default_factory=list)

    def line_of(self, word: str) -> int | None:
        match = re.search(rf"(?m)^[^#\n]*?(?<!\w){re.escape(word)}(?!\w)", self.text)
        return self.text.count("\n", 0, match.start()) + 1 if match else None


def find_file(name: str, beside: Path) -> Path:
    """From the working folder, as the old tools do, or else from the file that names it."""
    for path in (Path(name).expanduser(), beside.parent / name):
        if path.is_file():
            return path
    raise DataError(
        beside, f"it names {name}, which does not exist", "Import it from the folder that it ran in"
    )


def read_config(path: Path) -> Config:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".py":
        fix = "Start from examples/reference/classify.yaml, which stands for the FSDP scripts"
        raise DataError(path, "Python is never run, and so cannot be imported", fix)
    if suffix in (".sh", ".bash", ".slurm", ".sbatch") or (
        text.startswith("#!") and suffix not in shell.CONFIG_SUFFIXES
    ):
        return _from_script(path, text)
    if re.search(r"(?m)^[ \t]*(model|dataset|training)_config[ \t]*:?\s*\{", text):
        return Config(path, text, protobuf_text.parse(text, path))
    tree = _json(text, path) if suffix == ".json" else SpecFile(text, str(path), Path.cwd()).tree
    if not isinstance(tree, dict):
        raise DataError(path, "not a spec", "Write keys such as `task: classify`, one to a line")
    return Config(path, text, tree)


def _json(text: str, path: Path) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if seen.setdefault(key, value) != value:
                raise DataError(path, f"{key} is given twice", "Keep one")
        return seen

    try:
        level = [tree := json.loads(text, object_pairs_hook=mapping)]
    except (ValueError, RecursionError) as error:
        cause, line = getattr(error, "msg", "it is too large"), getattr(error, "lineno", None)
        raise DataError(path, f"not valid JSON: {cause}", "Check its commas and quotes", line) from None
    for _ in range(MAX_DEPTH):
        lists = (
            own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list)
        )
        level = [item for own in lists for item in own]
    if level:
        raise DataError(path, f"more than {MAX_DEPTH} levels of nesting", "Give a trainer's config")
    return tree


def _from_script(path: Path, text: str) -> Config:
    command = shell.training_command(text, path)
    notes = [f"Only the training command of {path.name} is read."] * command.has_others
    if not command.config_file:
        return Config(path, text, command.flags, command.gpus, notes)
    inner = read_config(find_file(command.config_file, path))
    return Config(inner.path, inner.text, inner.tree | command.flags, command.gpus, notes)
