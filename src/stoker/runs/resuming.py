"""Decides whether a command continues the run that its folder already holds."""

import reprlib
from typing import Any

from stoker.errors import InputError
from stoker.runs.folder import Run, given_keys
from stoker.spec import SPLITS, Spec

WAYS_OUT = "Pass --fresh to move it aside and start again, or choose another run.dir."


def continued_spec(run: Run, asked: Spec) -> Spec:
    """The run's own spec, so that its defaults stay as they were, at the place and pace now asked for."""
    stored = run.read_spec({})
    before, now = _comparable(stored), _comparable(asked)
    keys = dict.fromkeys(["task", *run.summary["given_keys"], *given_keys(asked)])
    changes = [
        f"  {key}: {_shown(before.get(key))} -> {_shown(now.get(key))}"
        for key in keys
        if before.get(key) != now.get(key)
    ]
    if changes:
        listing = "\n".join(changes)
        raise InputError(f"{run} holds a run with other settings:\n{listing}\n{WAYS_OUT}")
    for split in SPLITS:
        setattr(stored.data, split, getattr(asked.data, split))
    stored.train.eval_every = asked.train.eval_every or stored.train.eval_every
    stored.run = asked.run
    return stored


def require_same_data(run: Run, data: dict[str, dict[str, Any]]) -> None:
    before = run.summary["data"]
    for split, now in data.items():
        if (then := before.get(split, {})) != now:
            sizes = f"{then.get('samples', 0):,} samples then, {now['samples']:,} now"
            raise InputError(
                f"The {split} data is not what {run} began with ({sizes}): "
                f"files or labels have changed. {WAYS_OUT}"
            )


def _comparable(spec: Spec) -> dict[str, Any]:
    """Data is known by its content, so it may move."""
    keys = spec.computed()
    for split in SPLITS:
        if sources := getattr(spec.data, split):
            keys[f"data.{split}"] = (
                f"sources of weight {', '.join(f'{source.weight:g}' for source in sources)}"
            )
    return keys


def _shown(value: Any) -> str:
    if value is None:
        return "not given"
    return value if isinstance(value, str) else reprlib.repr(value)
