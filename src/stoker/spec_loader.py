"""Builds a spec from a file and overrides, and tells its mistakes by file, line and key."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from stoker.errors import DataError, InputError, suggest
from stoker.spec import UPLOAD_KEYS, FileText, Spec
from stoker.tasks import registry
from stoker.tasks.registry import TASKS, spec_type

Override = str | Mapping[str, Any] | Iterable[str]

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 16
PUSHED_SPEC = "stoker.yaml"  # a folder with a spec.yaml is taken for a run
STORED_NAMES = ("spec.yaml", PUSHED_SPEC)
SECTIONS = ("data", "model", "train", "run")
# Names from other trainers that no spelling hint would find.
ALIASES = {
    "learning_rate": "train.lr",
    "accumulation": "run.micro_batch",
    "gradient_accumulation_steps": "run.micro_batch",
    "gradient_checkpointing": "run.recompute",
    "save_total_limit": "run.keep_checkpoints",
    "early_stopping": "train.patience",
    "ema": "train.average",
    "max_grad_norm": "train.clip",
    "output_dir": "run.dir",
    "trust_remote_code": "--trust",
    "max_seq_length": "data.max_length",
}


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise DataError(path, f"a spec is at most {MAX_BYTES >> 20} MB", "Give a YAML spec, not data")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(path, "not UTF-8 text", "Save it as UTF-8") from None
    except OSError as error:
        raise DataError(path, str(error.strerror).lower(), "Check the path") from None


class SpecFile:
    """YAML whose scalars stay text, so that the spec's types decide what `1e-3`, `no` or `007` mean."""

    def __init__(self, text: str, name: str, folder: Path) -> None:
        self.name = name
        self.lines: dict[str, int] = {}
        self._folder = folder
        self._values = 0
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            cause = f"not valid YAML: {getattr(error, 'problem', error)}"
            line = mark.line + 1 if mark else None
            raise DataError(name, cause, "Check its indentation, colons and brackets", line) from None
        except RecursionError:
            raise self._too_large() from None
        self.tree: Any = None if root is None else self._convert(root, ())

    @classmethod
    def read(cls, path: Path) -> "SpecFile":
        file = cls(read_text(path), str(path), path.parent.resolve())
        if not isinstance(file.tree, dict):
            raise DataError(path, "not a spec", "Write keys such as `task: classify`, one to a line")
        return file

    def _too_large(self) -> DataError:
        cause = f"more than {MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting"
        return DataError(self.name, cause, "Give a smaller spec")

    def _convert(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(keys) > MAX_DEPTH:
            raise self._too_large()
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*keys, str(index))) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for key_node, item in node.value:
                line = key_node.start_mark.line + 1
                if not isinstance(key_node, yaml.ScalarNode):
                    raise DataError(self.name, "a key is not a plain word", "Check the brackets", line)
                inner = (*keys, key_node.value)
                if key_node.value in mapping:
                    raise DataError(self.name, f"{'.'.join(inner)} is given twice", "Keep one", line)
                self.lines[".".join(inner)] = line
                mapping[key_node.value] = self._convert(item, inner)
            return mapping
        if node.tag.endswith(":null"):
            return None
        text = FileText(node.value)
        text.folder = self._folder
        return text


def parse_overrides(overrides: Iterable[Override]) -> dict[str, Any]:
    """Dotted keys and their values, from `key=value` words and mappings."""
    keys: dict[str, Any] = {}
    for override in overrides:
        if isinstance(override, Mapping):
            keys |= dotted(override)
        elif isinstance(override, str):
            key, _, value = override.partition("=")
            if not key or not value:
                raise InputError(f"{override!r} is not a setting. Write key=value, as in train.lr=1e-3.")
            is_yaml = value[:1] + value[-1:] in ("[]", "{}") or value == "null"
            keys |= dotted({key: SpecFile(value, key, Path.cwd()).tree if is_yaml else value})
        else:
            keys |= parse_overrides(override)
    return keys


def load_spec(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> Spec:
    """`source` is a task's name, a YAML file or a mapping."""
    file = None
    if isinstance(source, Mapping):
        base = dotted(source)
    elif source in TASKS:
        base = {"task": source}
    elif Path(source).is_file():
        file = SpecFile.read(Path(source))
        base = dotted(file.tree)
        if "run.trust" in base:
            line = file.lines.get("run.trust")
            raise DataError(file.name, "a file cannot set run.trust", "Remove it, and pass --trust", line)
    else:
        raise InputError(
            f"{source} is not a spec file, a run folder or a task ({', '.join(TASKS)})."
            + suggest(str(source), TASKS)
        )
    task = overrides.get("task", base.get("task"))
    if task is None:
        raise InputError(f"{file.name if file else 'The spec'} names no task. Add `task: classify`.")
    if task != base.get("task", task):
        raise InputError(f"The spec's task is {base['task']}, and task={task} contradicts it.")
    task = str(task) if ":" in str(task) else str(task).lower()
    # A run's own spec may come from a stranger.
    is_stored = file is not None and _is_stored(Path(file.name))
    is_trusted = not is_stored or str(overrides.get("run.trust")).lower() in ("true", "1", "yes")
    for key in () if is_trusted else UPLOAD_KEYS:
        base.pop(key, None)
    if registry.is_unasked_code(task):
        if not (is_trusted or "task" in overrides):
            raise InputError(
                f"This run's task is code of someone's own. To run it, add task={task} or --trust."
            )
        registry.import_own(task, Path(file.name).parent.resolve() if file and not is_stored else Path.cwd())
    schema = spec_type(task)

    for key, value in overrides.items():
        if value != base.get(key):
            for displaced in schema.displaces.get(key, ()):
                base.pop(displaced, None)
    tree: dict[str, Any] = {section: {} for section in SECTIONS}
    for key, value in [*base.items(), *overrides.items(), ("task", task)]:
        _assign(tree, key, value)
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error, schema, file, overrides)) from None


def _is_stored(path: Path) -> bool:
    """In a run, or in a copy of what `push` made of one."""
    return path.name in STORED_NAMES and any(
        path.with_name(name).exists() for name in ("summary.json", "metrics.jsonl")
    )


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in tree.items():
        if key in SECTIONS and (value is None or isinstance(value, Mapping)):
            keys |= {f"{key}.{inner}": item for inner, item in (value or {}).items()}
        else:
            keys[str(key)] = value
    return keys


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    # A third part may hold dots of its own: train.lr_groups.layer4.0.*
    *parents, last = key.split(".", 2)
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    if value is None or (isinstance(value, str) and value == "auto"):
        tree.pop(last, None)
    else:
        tree[last] = deepcopy(value)


def _known_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _known_keys(field.annotation, f"{prefix}{name}.")
    for inner in get_args(annotation):
        yield from _known_keys(inner, prefix)


def _hint(key: str, known: list[str]) -> str:
    last = key.rpartition(".")[2]
    same_name = [other for other in known if other.rpartition(".")[2] == last.lower()]
    by_meaning = [ALIASES[alias] for alias in difflib.get_close_matches(last, ALIASES, cutoff=0.8)]
    by_meaning = [meant for meant in by_meaning if meant in known or meant.startswith("--")]
    if meant := same_name or by_meaning:
        return suggest(key, meant) or f" Did you mean {meant[0]}?"
    return suggest(key, known)


def _explain(
    error: ValidationError, schema: type[Spec], file: SpecFile | None, overrides: Mapping[str, Any]
) -> str:
    known = list(_known_keys(schema))
    messages: dict[str, str] = {}
    for problem in error.errors():
        # Pydantic's locations also name list positions and the members of unions.
        key = ""
        for part in problem["loc"]:
            if (longer := f"{key}.{part}".lstrip(".")) in known:
                key = longer
        rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        rule = rule.partition(", unable to")[0]
        if problem["type"] == "extra_forbidden":
            key, value = f"{key}.{problem['loc'][-1]}".lstrip("."), problem["input"]
            full = f"{key}.{next(iter(value))}" if isinstance(value, dict) and value else key
            messages[key] = f"unknown key {full}.{_hint(full, known)}"
        elif problem["type"] == "missing" and key.endswith(str(problem["loc"][-1])):
            messages[key] = f"{key} is required. Add {key}=..."
        elif problem["type"] == "value_error":
            messages[key] = f"{rule}." if key in ("", *SECTIONS) else f"{key}: {rule}."
        elif key in messages:
            if (choice := rule.removeprefix("should be ")) not in messages[key]:
                messages[key] = f"{messages[key][:-1]}, or {choice}."
        else:
            messages[key] = f"{key} is {reprlib.repr(problem['input'])}, but {rule}."

    def place(key: str) -> str:
        if file is None or any(given.startswith(key) for given in overrides):
            return ""
        return f"{file.name}, line {file.lines[key]}: " if key in file.lines else f"{file.name}: "

    return "\n".join(place(key) + message for key, message in messages.items())
