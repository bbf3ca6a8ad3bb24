import ast
import re
from pathlib import Path

import pytest

from stoker.spec_loader import SECTIONS
from stoker.tasks.registry import TASKS, spec_type

ROOT = Path(__file__).parents[1]
ABOVE = ("stoker.cli", "stoker.api", "stoker.commands")
EACH_TASK = tuple(f"stoker.tasks.{name}" for name in TASKS)
FORBIDDEN = {
    "engine": (*ABOVE, "stoker.runs", "stoker.deploy", *EACH_TASK, "stoker.tasks.registry"),
    "tasks": (*ABOVE, "stoker.runs", "stoker.deploy", "stoker.engine"),
    "media": (*ABOVE, "stoker.runs", "stoker.engine", "stoker.tasks"),
    "nn": (*ABOVE, "stoker.runs", "stoker.engine", "stoker.tasks"),
    "runs": (*ABOVE, "stoker.engine", *EACH_TASK),
    "deploy": (*ABOVE, *EACH_TASK),
    "importers": (*ABOVE, "stoker.runs", "stoker.engine", "stoker.tasks", "torch"),
    "reporting": (*ABOVE, "stoker.engine", "stoker.tasks", "torch"),
} | {f"tasks/{name}": tuple(other for other in EACH_TASK if not other.endswith(name)) for name in TASKS}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    imported = {
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for file in (ROOT / "src/stoker" / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert imported
    assert not [name for name in imported if name.startswith(FORBIDDEN[package])]


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize("task", TASKS)
def test_the_manual_names_every_key(task, section):
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("spec", task, "scaling"))
    keys = spec_type(task).model_fields[section].annotation.model_fields
    assert not [key for key in keys if not re.search(rf"`({section}\.)?{key}`", manual)]
