"""Finds the training command in a shell script, and reads its flags. Nothing in it is run."""

import json
import math
import re
import shlex
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from stoker.errors import DataError

PER_MACHINE = ("nproc_per_node", "num_gpus")
LAUNCHERS = (
    "torchrun",
    "deepspeed",
    "accelerate",
    "torch.distributed.launch",
    "torch.distributed.run",
    "llamafactory-cli",
    "axolotl",
)
CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
OTHER_VERBS = ("preprocess", "inference", "merge-lora", "export", "chat")
MAX_WORD = 10_000


class Unexpanded(str):
    """A value that only a shell could give."""


class Command(NamedTuple):
    flags: dict[str, Any]
    config_file: str | None
    gpus: int | None
    has_others: bool


def training_command(text: str, path: Path) -> Command:
    variables = {"HOME": "~"}
    found, others = [], 0
    for line in re.sub(r"\\[ \t]*\n", " ", text).splitlines():
        for words in _commands(line, path):
            words = [Template(word).safe_substitute(variables)[:MAX_WORD] for word in words]
            while words and (words[0] == "export" or re.match(r"\w+=", words[0])):
                name, _, variables[name] = words.pop(0).partition("=")
            program = next((at for at, word in enumerate(words) if _is_program(word)), None)
            if program is not None and _is_training(words[program + 1 :]):
                found.append(
                    (words[: program + 1], words[program + 1 :], variables.get("CUDA_VISIBLE_DEVICES"))
                )
            else:
                others += bool(words)
    if len(found) != 1:
        cause = f"it has {len(found)} commands that give a trainer --model_name_or_path or a config file"
        raise DataError(path, cause, "Import a script with one")
    launcher, arguments, visible = found[0]
    flags, files = _flags(arguments)
    flags |= dict(word.split("=", 1) for word in files if "=" in word)  # LLaMA-Factory's overrides
    flags = dict(_understood(name, value) for name, value in flags.items())
    files = [
        word
        for word in [*files, flags.pop("train_args_file", "")]
        if word not in ("", "train") and "=" not in str(word)
    ]
    if len(files) > 1 or not all(str(word).endswith(CONFIG_SUFFIXES) for word in files):
        raise DataError(path, f"{files[-1]} is neither a flag nor a config file", "Remove it")
    return Command(flags, next(iter(files), None), _gpus(launcher, visible), others > 0)


def _understood(name: str, value: Any) -> tuple[str, Any]:
    if value is True and name.startswith("no_"):
        return name.removeprefix("no_"), False
    if re.search(r"[$`]", str(value)):
        return name, Unexpanded(value)
    with suppress(ValueError, RecursionError):
        if str(value).startswith("{"):
            return name, json.loads(value)
    return name, value


def _commands(line: str, path: Path) -> list[list[str]]:
    """Without redirections."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|<>")
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if not word or word.strip(";&|<>"):
                commands[-1].append(word)
            elif word.strip(";&|"):
                next(lexer, None)
                if len(commands[-1]) > 1 and commands[-1][-1] in ("1", "2") and commands[-1][-2][:2] != "--":
                    commands[-1].pop()
            else:
                commands.append([])
    except ValueError as error:
        raise DataError(
            path, f"{str(error).lower()} in: {line[:40]}", "Keep the training command alone"
        ) from None
    return commands


def _is_program(word: str) -> bool:
    return word.endswith((".py", "llamafactory-cli", "axolotl", "axolotl.cli.train"))


def _is_training(arguments: list[str]) -> bool:
    return not set(arguments[:1]) & set(OTHER_VERBS) and any(
        word.startswith("--model_name_or_path") or word.endswith(CONFIG_SUFFIXES) for word in arguments
    )


def _flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Also the words that belong to no flag."""
    flags: dict[str, Any] = {}
    loose, name = [], None
    for word in words:
        if word.startswith("--"):
            name, is_joined, value = word[2:].partition("=")
            flags[name := name.replace("-", "_")] = value if is_joined else True
        elif name is None:
            loose.append(word)
        else:
            earlier = flags[name]
            flags[name] = (
                word if earlier is True else [*(earlier if isinstance(earlier, list) else [earlier]), word]
            )
    return flags, loose


def _gpus(launcher: list[str], visible: str | None) -> int | None:
    flags = {name: str(own[0] if isinstance(own, list) else own) for name, own in _flags(launcher)[0].items()}
    each = next((flags[name] for name in PER_MACHINE if name in flags), None)
    if re.fullmatch(r"localhost:[\d,]+", flags.get("include", "")):
        visible = flags["include"].partition(":")[2]
    if each is None and visible and any(word.endswith(LAUNCHERS) for word in launcher):
        each = str(len(visible.split(","))) if re.fullmatch(r"[\d,]+", visible) else None
    counts = [each or "", flags.get("nnodes", flags.get("num_nodes", "1"))]
    counts = [flags["num_processes"]] if "num_processes" in flags else counts
    return (
        math.prod(map(int, counts)) if all(re.fullmatch(r"[1-9]\d{0,4}", count) for count in counts) else None
    )
