"""What may leave the machine with a run: no local path."""

import os
import re
from typing import Any

from stoker.spec import Spec

LOCAL = "(local)"
# Classes and tokens may look like paths, as /m/01g317 does.
WORDS = re.compile(r"(classes|labels?|label_names|tokens?|tokens_decoder|priors|class_weights)$")
PATH = re.compile(r"local-dir:|file:|(~|\.\.?)?[/\\]+[^/\s]|[A-Za-z]:[\\/]")


def without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: inner if WORDS.search(key) else without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    return LOCAL if isinstance(value, str) and _is_path(value) else value


def _is_path(text: str) -> bool:
    """A relative one looks like a Hub name, unless it is there."""
    return bool(PATH.match(text) or (re.fullmatch(r"[^/\n]+/[^\n]+", text) and os.path.exists(text)))  # noqa: PTH110 (Path's own raises for a long text)


def shared_spec(spec: Spec) -> dict[str, Any]:
    """What is computed, and nothing of where."""
    return without_paths(spec.model_dump(mode="json", exclude={"run"}))
