"""The spec's types as a JSON Schema for editors, and as a page of reference."""

import json
from collections.abc import Iterator
from typing import Any

from stoker.spec import Spec
from stoker.tasks.registry import TASKS, spec_type

DRAFT = "https://json-schema.org/draft/2020-12/schema"
UNSET = {"enum": ["auto", None]}
LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"string": "text", "integer": "whole number", "boolean": "true or false"}


def json_schema(task: str | None = None) -> dict[str, Any]:
    """Of one task, or of all, where a file's `task` picks."""
    if task:
        return {"$schema": DRAFT, "title": f"A spec of {task}"} | _lenient(_inlined(spec_type(task)))
    cases = [
        {
            "if": {"properties": {"task": {"const": name}}, "required": ["task"]},
            "then": _lenient(_inlined(spec_type(name))),
        }
        for name in TASKS
    ]
    task_name = {"anyOf": [{"enum": list(TASKS)}, {"type": "string", "pattern": r"^[\w.]+:\w+$"}]}
    return {
        "$schema": DRAFT,
        "title": "A stoker spec",
        "properties": {"task": task_name},
        "required": ["task"],
        "allOf": cases,
    }


def _inlined(kind: type[Spec]) -> dict[str, Any]:
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs")

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        node = definitions.get(node.get("$ref", "").rpartition("/")[2], {}) | node
        return {key: inline(value) for key, value in node.items() if key not in ("$ref", "title", "format")}

    schema = inline(schema)
    del schema["properties"]["run"]["properties"]["trust"]  # no file can set it
    schema["required"] = [
        "task",
        *(name for name, own in schema["properties"].items() if own.get("required")),
    ]
    return schema


def _lenient(schema: dict[str, Any]) -> dict[str, Any]:
    """`auto` or `null` restores any default."""
    for section in (own for own in schema["properties"].values() if "properties" in own):
        for name, own in section["properties"].items():
            if name not in section.get("required", ()):
                default = {"default": own.pop("default")} if "default" in own else {}
                section["properties"][name] = {"anyOf": [*own.get("anyOf", [own]), UNSET]} | default
    return schema


def keys_of(task: str) -> list[str]:
    return [key for key, *_ in _rows(_inlined(spec_type(task))) if key != "task"]


def reference() -> str:
    tables = {name: list(_rows(_inlined(spec_type(name)))) for name in TASKS}
    common = [row for row in tables[TASKS[0]] if all(row in rows for rows in tables.values())]
    sections = {"All tasks": common} | {
        name: [row for row in rows if row not in common] for name, rows in tables.items()
    }
    lines = [
        "# Spec reference",
        "",
        "Every key, with its type. `stoker schema --markdown` writes this page from the code.",
        "[The spec](spec.md) and each task's page say what the keys mean.",
        "Where no default is shown, a key is off or follows from the data and the model.",
    ]
    for title, rows in sections.items():
        lines += ["", f"## {title}", "", "| key | type | default |", "| --- | --- | --- |"]
        lines += [f"| `{key}` | {kind} | {default} |" for key, kind, default in rows]
    return "\n".join(lines) + "\n"


def _rows(schema: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, own in schema["properties"].items():
        if "properties" not in own:
            default = (
                "" if own.get("default") in (None, "") else f"`{json.dumps(own['default'])}`".replace('"', "")
            )
            yield (
                prefix + name,
                _described(own),
                "required" if name in schema.get("required", ()) else default,
            )
        for inner in (inner for inner in own.get("anyOf", [own]) if "properties" in inner):
            if name not in ("val", "test") or not prefix:  # a source's keys stand once
                yield from _rows(inner, f"{prefix}{name}.")


def _described(node: dict[str, Any]) -> str:
    if "anyOf" in node:
        return "; or ".join(
            dict.fromkeys(_described(own) for own in node["anyOf"] if own.get("type") != "null")
        )
    if "enum" in node or "const" in node:
        return ", ".join(f"`{value}`" for value in node.get("enum") or [node["const"]])
    if "prefixItems" in node:
        return f"{len(node['prefixItems'])} of: {_described(node['prefixItems'][0])}"
    if node.get("type") == "array":
        return f"list of ({_described(node['items'])})"
    if node.get("type") == "object":
        return (
            f"mapping to ({_described(own)})"
            if isinstance(own := node.get("additionalProperties"), dict)
            else "mapping"
        )
    limits = " and ".join(f"{sign} {node[name]:g}" for name, sign in LIMITS.items() if name in node)
    return f"{KINDS.get(node.get('type', ''), node.get('type', 'any'))} {limits}".rstrip()
