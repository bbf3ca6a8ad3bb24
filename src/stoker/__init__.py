"""Train, validate and export PyTorch models from one small spec."""

from stoker.api import (
    check,
    demo,
    eval,
    export,
    import_config,
    latency,
    load,
    predict,
    prune,
    push,
    report,
    schema,
    score,
    train,
)
from stoker.errors import InputError, StokerError, Stopped

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "StokerError",
    "Stopped",
    "check",
    "demo",
    "eval",
    "export",
    "import_config",
    "latency",
    "load",
    "predict",
    "prune",
    "push",
    "report",
    "schema",
    "score",
    "train",
]
