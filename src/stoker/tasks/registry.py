"""The tasks by name. A task's spec loads without torch, so a misspelt key is told at once."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.errors import InputError, import_extra, suggest

if TYPE_CHECKING:
    from stoker.spec import Spec
    from stoker.tasks.protocol import Task

# Each is a package with the modules `spec`, `task` and `scoring`, and has an extra of its name.
TASKS = ("classify", "segment", "detect3d", "chat", "transcribe")


def spec_type(name: str) -> "type[Spec]":
    return getattr(import_module(f"{_package(name)}.spec"), f"{name.capitalize()}Spec")


def task_type(name: str) -> "type[Task]":
    return getattr(import_extra(f"{_package(name)}.task", name), name.capitalize())


def scorer(name: str) -> Callable[[Path, Path, dict[str, Any]], dict[str, Any]]:
    """Takes the truth, the predictions and the spec's `score_keys`."""
    return import_extra(f"{_package(name)}.scoring", name).score


def _package(name: str) -> str:
    if name not in TASKS:
        raise InputError(f"There is no task {name}. The tasks are: {', '.join(TASKS)}.{suggest(name, TASKS)}")
    return f"stoker.tasks.{name}"
