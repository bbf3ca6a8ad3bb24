"""Recognises a row's format by its keys, and turns it into messages."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from stoker.media.tables import plain_name

Message = dict[str, Any]

MAX_CHARACTERS = 10_000_000
MAX_MESSAGES = 2000
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "functioncall": "call",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
# A column map turns any table into Alpaca's keys.
MAPPED = {"prompt": "instruction", "response": "output"}
# In this order: Alpaca's own files also have `text`, and many chat sets also have `prompt`.
FORMATS = {
    "preference": ("chosen", "rejected"),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "firefly": ("conversation",),
    "alpaca": ("instruction", "output"),
    "dolly": ("instruction", "response"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
MEND = "Mend or remove the row"


class BadRow(Exception):
    """`spoils_the_file` if the other rows are likely to be the same."""

    def __init__(self, cause: str, fix: str = MEND, spoils_the_file: bool = False) -> None:
        self.cause, self.fix, self.spoils_the_file = cause, fix, spoils_the_file


@dataclass
class Conversation:
    """A message that is not to be learnt has `weight` 0. A row of plain text has no messages."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    text: str | None = None
    is_raw: bool = False  # text that was not written for a chat template


def format_of(keys: Iterable[str], columns: Mapping[str, str], needs_answer: bool = True) -> str | None:
    fields = _renamed(dict.fromkeys(keys, ""), columns)
    present = (fields if needs_answer else _with_open_answer(fields)).keys()
    return next((name for name, needed in FORMATS.items() if present >= set(needed)), None)


def parse(row: Any, columns: Mapping[str, str], needs_answer: bool = True) -> Conversation:
    if isinstance(row, list):
        row, columns = {"messages": row}, {}
    if not isinstance(row, dict):
        raise BadRow("the row is not an object", "Write one object with named fields for each example")
    if absent := [name for name in columns.values() if plain_name(name) not in map(plain_name, row)]:
        is_needed = any(columns.get(role) in absent for role in ("prompt", "messages", "text"))
        if is_needed:
            raise BadRow(f"there is no column {absent[0]} ({_found(row)})", "Check data.columns", True)
    keys, fields = list(row), _renamed(row, columns)
    if not needs_answer:
        fields = _with_open_answer(fields)
    # Tables give every row every column.
    filled = [key for key, value in fields.items() if value is not None]
    kind = format_of(filled, {}) or format_of(fields, {})
    if kind == "preference":
        raise BadRow(
            "this is preference data (chosen and rejected)", "Give examples of good answers only", True
        )
    if kind is None:
        raise BadRow(
            f"its keys are of no known chat format ({_found(keys)})",
            "Name them, as in data.columns.prompt=question data.columns.response=answer",
            True,
        )
    if any(str(fields.get(key)).lower() == "false" for key in ("label", "ktotag")):
        raise BadRow("it is marked as a bad answer, as in KTO's preference data", "Keep only the good rows")
    conversation = _read(kind, fields)
    _check(conversation, needs_answer)
    return conversation


def _found(keys: Iterable[str]) -> str:
    return f"found: {', '.join(keys)[:200] or 'nothing'}"


def _renamed(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    fields = {plain_name(key): value for key, value in row.items()}
    if not columns:
        return fields
    mapped = {MAPPED.get(role, role): fields.get(plain_name(name)) for role, name in columns.items()}
    is_absent = {MAPPED.get(role, role) for role, name in columns.items() if plain_name(name) not in fields}
    mapped = {key: value for key, value in mapped.items() if key not in is_absent}
    if not columns.keys() & {"prompt", "response", "messages", "text"}:
        return fields | mapped
    # The map says what the row is. Only the parts that it leaves open go by their usual names.
    usual = {"system": ["system"], "tools": ["tools"]}
    if columns.keys() & {"prompt", "response"}:
        usual |= {"instruction": ["instruction", "prompt"], "output": ["output", "response", "completion"]}
    taken = set(map(plain_name, columns.values()))
    kept = {
        key: fields[name] for key, names in usual.items() for name in names if name in fields.keys() - taken
    }
    return kept | mapped


def _with_open_answer(fields: dict[str, Any]) -> dict[str, Any]:
    if "instruction" in fields and not fields.keys() & {"output", "response"}:
        return fields | {"response" if "context" in fields else "output": ""}
    return {"completion": ""} | fields if "prompt" in fields else fields


def _read(kind: str, fields: dict[str, Any]) -> Conversation:
    is_raw = False
    if kind == "text":
        return Conversation([], text=_text(fields["text"], "text"), is_raw=True)
    if kind in ("messages", "sharegpt", "firefly"):
        (key,) = FORMATS[kind]
        messages = _messages(fields[key], key)
    elif kind == "completion":
        prompt, completion = fields["prompt"], fields["completion"]
        is_raw = not _holds_messages(prompt)
        before = _messages(prompt, "prompt") if not is_raw else [_said("user", prompt, "prompt")]
        after = (
            _messages(completion, "completion")
            if _holds_messages(completion)
            else [_said("assistant", completion, "completion")]
        )
        messages = [message | {"weight": 0} for message in before] + after
    else:
        extra, gap = ("input", "\n") if kind == "alpaca" else ("context", "\n\n")
        parts = [
            _text(fields.get(key), key) for key in dict.fromkeys(("instruction", extra, "context", "input"))
        ]
        messages = [
            _said(role, text, "history")
            for pair in _decoded(fields.get("history") or [], "history", list)
            for role, text in zip(("user", "assistant"), _pair(pair), strict=True)
        ]
        answer = FORMATS[kind][1]
        question = gap.join(part for part in parts if part.strip())
        messages += [_said("user", question, "instruction"), _said("assistant", fields[answer], answer)]
    if (
        (system := _text(fields.get("system"), "system")).strip()
        and messages[:1]
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": system})
    tools = [
        _tool(tool) for tool in _decoded(fields.get("tools") or fields.get("functions") or [], "tools", list)
    ]
    return Conversation(_with_call_ids(messages), tools or None, is_raw=is_raw)


def _holds_messages(value: Any) -> bool:
    """In a table's cell they are JSON text."""
    if isinstance(value, str):
        return bool(re.match(r'\[\s*\{\s*"(role|content)"', value)) and value.rstrip().endswith("]")
    return isinstance(value, list)


def _pair(pair: Any) -> list[Any]:
    if not isinstance(pair, list) or len(pair) != 2:
        raise BadRow("history is not a list of [prompt, reply] pairs")
    return pair


def _said(role: str, value: Any, key: str) -> Message:
    return {"role": role, "content": _text(value, key)}


def _text(value: Any, key: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes a gap
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if odd := [part["type"] for part in value if not str(part["type"]).endswith("text")]:
            raise BadRow(f"{key} has a part of type {odd[0]}, and only text is trained on")
        return "".join(_text(part.get("text"), key) for part in value)
    if not isinstance(value, str):
        raise BadRow(f"{key} holds a {type(value).__name__}, not text")
    return value


def _decoded(value: Any, key: str, kind: Any) -> Any:
    """Tables and some formats keep lists and objects as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRow(f"{key} is not valid JSON") from None
    if not isinstance(value, kind):
        raise BadRow(f"{key} is not {'a list' if kind is list else 'an object'}")
    return value


def _messages(turns: Any, key: str) -> list[Message]:
    turns = _decoded(turns, key, list)
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"it has more than {MAX_MESSAGES:,} messages", "Split the conversation")
    return [message for turn in turns for message in _turn(_decoded(turn, f"a turn of {key}", dict))]


def _turn(turn: dict[str, Any]) -> Iterator[Message]:
    fields = {plain_name(key): value for key, value in turn.items() if value is not None}
    if "human" in fields:
        yield _said("user", fields["human"], "human")
        yield _said("assistant", fields.get("assistant"), "assistant")
        return
    given = fields.get("role", fields.get("from"))
    if (role := ROLES.get(plain_name(str(given)))) is None:
        cause = "a message has no role" if given is None else f"the role {str(given)[:40]!r} is unknown"
        raise BadRow(cause, "Use system, user, assistant or tool")
    content, calls = (
        fields.get("content", fields.get("value")),
        fields.get("toolcalls", fields.get("functioncall")),
    )
    if role == "call":
        role, content, calls = "assistant", "", content
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message = _said(role, content, "a message")
    if calls and role == "assistant":
        calls = _decoded(calls, "a tool call", list | dict)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    for key in ("name", "tool_call_id", "reasoning_content", "thinking"):
        if fields.get(plain_name(key)):
            message[key] = _text(fields[plain_name(key)], key)
    if fields.get("weight") == 0:
        message["weight"] = 0
    yield message


def _function(value: Any, what: str) -> dict[str, Any]:
    value = _decoded(value, what, dict)
    function = _decoded(value.get("function") or value, what, dict)
    if not isinstance(function.get("name"), str):
        raise BadRow(f"{what} has no name")
    return function


def _tool(tool: Any) -> dict[str, Any]:
    return {"type": "function", "function": _function(tool, "a tool")}


def _call(call: Any) -> dict[str, Any]:
    call = _decoded(call, "a tool call", dict)
    function = _function(call, "a tool call")
    arguments = _decoded(function.get("arguments") or {}, "a tool call's arguments", dict)
    return {
        "id": call.get("id") or None,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls anew, since no model can learn a random id. Mistral's take nine characters."""
    waiting: list[tuple[Any, dict[str, Any]]] = []
    numbers = count(1)
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call["id"], call) for call in calls]
            for call in calls:
                call["id"] = f"call{next(numbers):05d}"
        elif message["role"] == "tool" and waiting:
            given = [id for id, _ in waiting]
            _, call = waiting.pop(
                given.index(message["tool_call_id"]) if message.get("tool_call_id", "") in given else 0
            )
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return messages


def trained_turns(messages: list[Message], only_last: bool = False) -> list[int]:
    """A greeting that answers nothing is context, not an answer."""
    first = next(
        (number for number, message in enumerate(messages) if message["role"] == "user"), len(messages)
    )
    turns = [
        number
        for number, message in enumerate(messages)
        if number > first and message["role"] == "assistant" and message.get("weight", 1)
    ]
    return turns[-1:] if only_last else turns


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.get("tool_calls"))


def _check(conversation: Conversation, needs_answer: bool) -> None:
    messages = conversation.messages
    try:
        size = len(
            json.dumps(
                [messages, conversation.tools, conversation.text], ensure_ascii=False, default=str
            ).encode()
        )
    except UnicodeEncodeError:
        raise BadRow("it holds half of a surrogate pair, which is not text") from None
    except RecursionError:
        raise BadRow("it is nested too deeply") from None
    if size > MAX_CHARACTERS:
        raise BadRow(f"it is larger than {MAX_CHARACTERS // 10**6} MB", "Split it")
    if conversation.text is not None:
        if not conversation.text.strip():
            raise BadRow("the text is empty")
    elif all(is_empty(message) for message in messages if message["role"] == "user"):
        raise BadRow("it has no prompt")
    elif needs_answer and not (turns := trained_turns(messages)):
        raise BadRow("it has no answer to learn")
    elif needs_answer and any(is_empty(messages[turn]) for turn in turns):
        raise BadRow("an answer is empty")
