"""Decides whether a command continues the run that its folder already holds."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import InputError
from stoker.runs.folder import LENGTH_KEYS, Run, given_keys
from stoker.spec import SPLITS, Spec
from stoker.spec_loader import load_spec
from stoker.tasks.registry import own_task

WAYS_OUT = "Pass --fresh to move it aside and start again, or choose another run.dir."


@dataclass(frozen=True)
class Job:
    """What a `train` command asks for. It holds for each process, and for each start after a failure."""

    run: Run
    asked: Spec
    replaces: int | None = None  # the stamp of the run that --fresh moves aside, which it does only once
    layout: dict[str, Any] | None = None  # the one to take, after another has run out of memory
    module: Any = None  # the user's own network
    own_task: Any = None  # the class, for processes that have yet to meet it

    @classmethod
    def of(cls, run: Run, asked: Spec, fresh: bool, module: Any = None) -> "Job":
        job = cls(run, asked, _stamp(run) if fresh else None, module=module, own_task=own_task(asked.task))
        job.spec()  # refuses other settings at once
        return job

    def resumes(self) -> bool:
        return _stamp(self.run) not in (None, self.replaces)

    def spec(self) -> Spec:
        asked = self.asked.model_copy(deep=True)
        return continued_spec(self.run, asked) if self.resumes() else asked


def _stamp(run: Run) -> int | None:
    return run.spec_file.stat().st_mtime_ns if run.exists() else None


def permissions(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the user's keys that let a run's spec run code or upload."""
    return {key: keys[key] for key in ("task", "run.trust") if key in keys}


def asked_again(run: Run, overrides: Mapping[str, Any]) -> Spec:
    """What the run's user asked for, with any edits to `spec.yaml` and no filled-in defaults."""
    stored, origin = run.read_spec(permissions(overrides)), run.origin
    keys = {
        key: value
        for key, value in stored.computed().items()
        if key in ("task", *origin.given_keys) or value != origin.settings.get(key, value)
    }
    where = stored.run.model_dump() | {"dir": run.path}
    return load_spec(keys | {"run": where, "train.eval_every": stored.train.eval_every}, overrides)


def continued_spec(run: Run, asked: Spec) -> Spec:
    """The run's own spec, so that its defaults stay as they were, at the place and pace now asked for."""
    stored, origin = run.read_spec({}), run.origin
    keys = dict.fromkeys(["task", *origin.given_keys, *given_keys(asked)])
    before = _comparable(load_spec(origin.settings | {"task": stored.task}, {}))
    now = _comparable(stored) | {key: value for key, value in _comparable(asked).items() if key in keys}
    length = {key: now[key] for key in LENGTH_KEYS}
    if asked.train.epochs or asked.train.steps:
        # `lengthening` judges this, once it is known how many steps an epoch has.
        length = {key: asked.computed()[key] for key in LENGTH_KEYS}
        now |= {key: before[key] for key in LENGTH_KEYS}
    if "train.decay_steps" not in keys:  # its default follows the length
        now["train.decay_steps"], stored.train.decay_steps = before["train.decay_steps"], None
    changes = [
        f"  {key}: {_shown(before.get(key))} -> {_shown(now[key])}"
        for key in now
        if before.get(key) != now[key]
    ]
    if changes:
        listing = "\n".join(changes)
        raise InputError(f"{run} holds a run with other settings:\n{listing}\n{WAYS_OUT}")
    for section, _, key in (place.partition(".") for place in stored.places()):
        setattr(getattr(stored, section), key, getattr(getattr(asked, section), key))
    stored.train.eval_every = asked.train.eval_every or stored.train.eval_every
    stored.train.epochs, stored.train.steps = length.values()
    stored.run = asked.run
    return stored


def lengthening(run: Run, spec: Spec, steps_per_epoch: int) -> dict[str, Any] | None:
    """The change, if the spec asks for more steps than the run has so far. Fewer are refused."""
    then, now = run.origin.settings, spec.computed()
    old, new = (next(key for key in LENGTH_KEYS if keys[key]) for keys in (then, now))
    before, steps = (
        keys[key] * (steps_per_epoch if key == "train.epochs" else 1)
        for keys, key in ((then, old), (now, new))
    )
    if steps < before:
        raise InputError(
            f"{run} holds a longer run, which cannot be shortened:\n"
            f"  {old}: {then[old]} -> {now[new] if old == new else f'{new}={now[new]}'}\n{WAYS_OUT}"
        )
    change = {"from": {old: then[old]}, "to": {new: now[new]}, "steps_before": before, "steps": steps}
    return change if steps > before else None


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
    keys |= {place: None for place in spec.places() if place.removeprefix("data.") not in SPLITS}
    for split in SPLITS:
        if sources := getattr(spec.data, split):
            weights = (f"{source.weight:g}" + " (streamed)" * source.stream for source in sources)
            keys[f"data.{split}"] = f"sources of weight {', '.join(weights)}"
    return keys


def _shown(value: Any) -> str:
    if value is None:
        return "not given"
    return value if isinstance(value, str) else reprlib.repr(value)
