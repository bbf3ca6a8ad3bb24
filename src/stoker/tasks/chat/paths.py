"""Chooses how a model is run."""

from typing import Any

from stoker.tasks.chat.fast import FastPath, is_fast
from stoker.tasks.chat.plain import PlainPath


def path_for(model: Any) -> FastPath | PlainPath:
    return FastPath(model) if is_fast(model.config) else PlainPath(model)
