"""Keeps the books of an import: each key of the old config is converted, has no effect, or is refused."""

import json
import re
import reprlib
import textwrap
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from stoker.errors import DataError, Fault, InputError
from stoker.importers.reading import Config
from stoker.importers.shell import Unexpanded
from stoker.spec import absolute_path
from stoker.spec_loader import SECTIONS
from stoker.wording import printable

WIDTH = 110
REQUIRED: Any = object()
LAX = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


def flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted name. A list of mappings has numbered parts, and any other list is one value."""
    if isinstance(tree, list) and tree and all(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if isinstance(tree, dict) and (tree or not prefix):
        for key, value in tree.items():
            yield from flattened(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], None if tree in ({}, [], "") else tree


def local_path(text: str | None) -> str | None:
    """The old tools start from the working folder, and a spec from its own."""
    return text and str(absolute_path(str(text)))


def name_or_folder(text: str | None) -> str | None:
    return local_path(text) if text and (text.startswith((".", "~", "/")) or Path(text).is_dir()) else text


class Conversion:
    def __init__(self, config: Config, gpus: int | None) -> None:
        self.task, self.tool, self._first = "", "", config
        self.keys: dict[str, Any] = {"train.recipe": "plain"}
        self.notes: list[str] = []
        self.aliases: Mapping[str, str] = {}  # the file's own names for the keys that are asked for
        self._gpus = gpus or config.gpus
        self._values: dict[str, Any] = {}
        self._configs: dict[str, Config] = {}
        self._left: dict[str, None] = {}
        self._taken: list[str] = []  # since the last `put`
        self._origins: dict[str, list[str]] = {}
        self._idle: dict[str, list[str]] = {}
        self._refused: list[Fault] = []
        self.add(config)

    def add(self, config: Config, prefix: str = "") -> None:
        self.notes += config.notes
        for key, value in flattened(config.tree, prefix):
            self._values[key], self._configs[key], self._left[key] = value, config, None

    def batch(self, per_gpu: int) -> int:
        if self._gpus is None:
            self.note(
                "The old batch is per GPU. This one is for one GPU: give --gpus N if the old run had more."
            )
        return per_gpu * self.gpus

    @property
    def gpus(self) -> int:
        return self._gpus or 1

    def has(self, key: str) -> bool:
        key = self.aliases.get(key, key)
        return self._values.get(key) is not None or any(name.startswith(f"{key}.") for name in self._values)

    def items(self, key: str) -> list[str]:
        """The prefix of each mapping under a key that may repeat."""
        found = (re.match(rf"{re.escape(key)}\.(\d+\.)?", name) for name in self._values)
        return list(dict.fromkeys(match[0] for match in found if match))

    def require(self, key: str) -> None:
        if self._values.get(key) is None:
            raise DataError(self._first.path, f"it has no {key}", "Add it")

    def take(self, key: str, kind: Any = str, default: Any = None) -> Any:
        key = self.aliases.get(key, key)
        if (value := self._values.get(key)) is None:
            if default is REQUIRED:
                self.require(key)
            return default
        if key in self._left:
            del self._left[key]
            self._taken.append(key)
        if isinstance(value, Unexpanded):
            raise InputError(
                str(
                    self._fault(
                        key, f"{key} depends on the shell, which is never run", "Write the value itself"
                    )
                )
            )
        try:
            return TypeAdapter(kind, config=LAX).validate_python(value)
        except ValidationError as error:
            rule = error.errors()[0]["msg"].partition(", unable")[0].replace("Input should", "should")
            fault = self._fault(key, f"{key} is {reprlib.repr(value)}, but {rule}", "Write the value itself")
            raise InputError(str(fault)) from None

    def choose(self, key: str, choices: Mapping[str, Any], default: str) -> Any:
        value = self.take(key, str, default).lower()
        if value not in choices:
            self.refuse(key, f"stoker has no {value}", f"Choose {', '.join(choices)}")
        return choices.get(value, choices[default])

    def put(self, key: str, value: Any) -> None:
        """It is credited to the old keys that were taken since the last one."""
        taken, self._taken = self._taken, []
        if value is None:
            self._idle.setdefault("stoker's default holds", []).extend(taken)
        else:
            self.keys[key] = value
            self._origins.setdefault(key, []).extend(taken)

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def idle(self, reason: str, patterns: str) -> None:
        """Keys that have no effect, with all that lies under them."""
        for pattern in patterns.split():
            for key in [
                key for key in self._left if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")
            ]:
                if self._values[key] is not None:
                    del self._left[key]
                    self._idle.setdefault(reason, []).append(key)

    def only(self, key: str, kind: Any, *harmless: Any) -> None:
        """A key that stoker has no match for, unless it asks for what stoker does anyway."""
        taken, self._taken = self._taken, []
        if self.take(key, kind, harmless[0]) not in harmless:
            self.refuse(key, "stoker has nothing like this value", f"Remove it, or set it to {harmless[0]}")
        self._idle.setdefault("stoker does the same", []).extend(self._taken)
        self._taken = taken

    def refuse(self, key: str, cause: str, fix: str) -> None:
        key = self.aliases.get(key, key)
        self._left.pop(key, None)
        self._refused.append(self._fault(key, f"{key}: {cause}", fix))

    def finish(self) -> None:
        self.put("", None)
        for key in list(self._left):
            if self._values[key] is None:
                self._idle.setdefault("they are empty", []).append(key)
            else:
                self.refuse(
                    key, f"stoker has no match for this key of {self.tool}", "Remove it to go without"
                )
        if self._refused:
            raise InputError(printable("\n".join(map(str, self._refused))))

    def _fault(self, key: str, cause: str, fix: str) -> Fault:
        config = self._configs.get(key, self._first)
        return Fault(str(config.path), cause, fix, config.line_of(key.rpartition(".")[2]))

    def text(self) -> str:
        lines = _comment(f"From {self._first.path.name}, a config of {self.tool}.")
        lines += [line for note in self.notes for line in _comment(f"- {note}")]
        lines.append(f"task: {self.task}")
        for section in SECTIONS:
            own = [key for key in self.keys if key.startswith(f"{section}.")]
            lines += [f"{section}:"] * bool(own)
            for key in own:
                origins = _one_line(", ".join(self._origins.get(key, ())))
                lines.append(
                    f"  {key.partition('.')[2]}: {_flow(self.keys[key])}{origins and '  # '}{origins}"
                )
        for reason, keys in self._idle.items():
            lines += _comment(f"No effect, as {reason}: {', '.join(keys)}.") if keys else []
        return "\n".join(lines) + "\n"


def _flow(value: Any) -> str:
    plain = json.loads(json.dumps(value))  # without tuples, and without what the YAML reader added to texts
    text = yaml.safe_dump(
        [plain], default_flow_style=True, sort_keys=False, allow_unicode=True, width=1 << 30
    )
    return json.dumps(plain) if len(text.splitlines()) > 1 else text.strip()[1:-1]


def _one_line(text: str) -> str:
    """Or a key with a line break could end its comment."""
    return printable(" ".join(text.split()))


def _comment(text: str) -> list[str]:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(_one_line(text), WIDTH, initial_indent="# ", subsequent_indent="#   ", **options)
