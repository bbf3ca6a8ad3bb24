"""The tasks by name. A task's spec loads without torch, so a misspelt key is told at once."""

import re
import sys
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stoker.errors import InputError, import_extra, suggest
from stoker.spec import OWN_MODEL
from stoker.spec_vision import VisionSpec

if TYPE_CHECKING:
    from stoker.spec import Spec
    from stoker.tasks.protocol import Earlier, Task

# Each is a package with the modules `spec`, `task` and `scoring`, and has an extra of its name.
TASKS = ("classify", "segment", "detect3d", "chat", "transcribe")


OWN_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_own: "dict[str, type[Task]]" = {}  # those that this process's user has asked for


def is_task(name: str) -> bool:
    return name in TASKS or bool(OWN_NAME.fullmatch(name) and not Path(name).exists())


def is_unasked_code(name: str) -> bool:
    return bool(OWN_NAME.fullmatch(name)) and name not in _own


def own_task(name: str) -> "type[Task] | None":
    return _own.get(name)


def register(task: Any, name: str | None = None) -> str:
    from stoker.tasks.protocol import Task

    name = name or f"{task.__module__}:{task.__name__}"
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise InputError(f"{name} is no task. Derive it from stoker.tasks.tensors.TensorTask.")
    if missing := sorted(task.__abstractmethods__):
        raise InputError(f"{name} lacks the methods {', '.join(missing)}.")
    _own[name] = task
    return name


def import_own(name: str, folder: Path) -> None:
    """From this folder, the working one, or wherever Python looks."""
    module, _, attribute = name.partition(":")
    sys.path += [place for place in dict.fromkeys((str(folder), str(Path.cwd()))) if place not in sys.path]
    invalidate_caches()
    try:
        found = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"There is no module {module}. Run stoker in the folder of {module}.py.") from None
    if not hasattr(found, attribute):
        raise InputError(f"{module} has no class {attribute}.{suggest(attribute, vars(found))}")
    register(getattr(found, attribute), name)


def spec_type(name: str) -> "type[Spec]":
    if name in _own:
        return _own[name].spec_type
    return getattr(import_module(f"{_package(name)}.spec"), f"{name.capitalize()}Spec")


def task_type(name: str) -> "type[Task]":
    return _own.get(name) or getattr(import_extra(f"{_package(name)}.task", name), name.capitalize())


def build_task(spec: "Spec", earlier: "Earlier | None" = None, module: Any = None) -> "Task":
    """`module` is the user's own network, which no run holds."""
    if not spec.model.name.startswith(OWN_MODEL):
        if module is not None:
            raise InputError(f"This run's model is {spec.model.name}, and not a module of your own.")
        return task_type(spec.task)(spec, earlier)
    from stoker.tasks.own_model import name_of

    if module is None or name_of(module) != spec.model.name:
        kind = spec.model.name.removeprefix(OWN_MODEL).rpartition("-")[0]
        raise InputError(
            f"This run's network is a {kind} from Python. Give one with the same layers as model=."
        )
    return own_parts(spec.task).WithOwnModel(spec, earlier, module)


def own_parts(name: str) -> ModuleType:
    """What lets a task take a module or a Dataset from Python."""
    if name not in TASKS or not issubclass(spec_type(name), VisionSpec):
        raise InputError(f"Only the tasks on images take a module or a Dataset, and {name} is none.")
    return import_extra(f"{_package(name)}.own", name)


def scorer(name: str) -> Callable[[Path, Path, dict[str, Any]], dict[str, Any]]:
    """Takes the truth, the predictions and the spec's `score_keys`."""
    return import_extra(f"{_package(name)}.scoring", name).score


def _package(name: str) -> str:
    if name not in TASKS:
        raise InputError(f"There is no task {name}. The tasks are: {', '.join(TASKS)}.{suggest(name, TASKS)}")
    return f"stoker.tasks.{name}"
