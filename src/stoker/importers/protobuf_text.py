"""Parses protobuf's text format without a schema, which protobuf's own parser would need."""

import re
from collections import deque
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.spec_loader import MAX_DEPTH

TOKEN = re.compile(r"""#[^\n]*|"[^"\n]*"|'[^'\n]*'|[^\s{}\[\]:,;#"']+|\S""")


def parse(text: str, path: Path) -> dict[str, Any]:
    """Values stay text. A key that repeats holds a list."""
    tokens = deque(match for match in TOKEN.finditer(text) if match[0][0] not in "#,;")
    place = 0

    def fault(cause: str) -> DataError:
        return DataError(path, cause, "Check its braces, colons and quotes", text.count("\n", 0, place) + 1)

    def following() -> str:
        nonlocal place
        if not tokens:
            raise fault("it ends inside a block")
        place = tokens[0].start()
        return tokens.popleft()[0]

    def value(token: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise fault(f"more than {MAX_DEPTH} levels of nesting")
        if token == "{":
            return message(depth + 1)
        if token == "[":
            return [value(item, depth + 1) for item in iter(following, "]")]
        if token in ("}", "]", ":", '"', "'"):
            raise fault(f"a value is missing before {token}")
        return token[1:-1].replace("\\\\", "\\") if token[0] in "\"'" else token

    def message(depth: int) -> dict[str, Any]:
        fields: dict[str, list[Any]] = {}
        while (tokens or depth) and ((key := following()) != "}" or not depth):
            if not key.isidentifier() or (token := following()) not in (":", "{"):
                raise fault(f"{key[:40]} is no key with a colon or a block")
            fields.setdefault(key, []).append(value(following() if token == ":" else token, depth))
        return {key: values[0] if len(values) == 1 else values for key, values in fields.items()}

    return message(0)
