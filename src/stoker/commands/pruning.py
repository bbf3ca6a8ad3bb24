"""What `prune` asks of `train`, and how it compares the result with the original."""

from collections.abc import Mapping
from typing import Any

from stoker.errors import InputError
from stoker.runs.folder import LENGTH_KEYS, Run
from stoker.runs.resuming import permissions
from stoker.spec import OWN_MODEL
from stoker.spec_vision import VisionSpec

# The original's choices that hold for the retraining, though it did not make them itself.
KEPT_KEYS = (*LENGTH_KEYS, "train.batch_size", "train.seed")
# Every layer has lost channels, so none stays frozen or slow. L1 was there to prepare the pruning.
DROPPED_KEYS = ("train.freeze_early", "train.l1", "train.lr_groups", "train.layer_decay")
HOLDOUT_KEYS = ("train.seed", "data.holdout", "data.limit")


def retraining_keys(original: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The spec under the user's own overrides."""
    spec = original.read_spec(permissions(overrides))
    if spec.model.name.startswith(OWN_MODEL):
        raise InputError(f"{original} trained a module from Python, which cannot be pruned.")
    if not isinstance(spec, VisionSpec):
        raise InputError(f"{original} is a {spec.task} run. Only the tasks on images can be pruned.")
    original.best_model()
    if spec.data.val is None and "data.val" not in overrides:
        for key in overrides.keys() & HOLDOUT_KEYS:
            raise InputError(f"{key} would hold out images that {original} was trained on. Add data.val=...")
    given = {*original.origin.given_keys, *KEPT_KEYS} - set(DROPPED_KEYS)
    keys = {
        key: value
        for key, value in spec.computed().items()
        if key.startswith(("task", "data.")) or (key.startswith("train.") and key in given)
    }
    return keys | {"model.name": original.path}


def comparison(original: Run, pruned: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Both are timed now, in this process, and scored on the same data."""
    from stoker.commands.using import TrainedRun
    from stoker.deploy.latency import time_in_turns

    spec = pruned.read_spec({key: value for key, value in overrides.items() if key.startswith("run.")})
    shared = {
        key: value
        for key, value in spec.computed().items()
        if key in spec.eval_keys or key.startswith("data.train")
    }
    before = TrainedRun(original, original.read_spec(shared | {"run": spec.run.model_dump()}))
    models, name = {"before": before, "after": TrainedRun(pruned, spec)}, spec.train.metric
    result: dict[str, Any] = {
        side: model.sizes() | {name: model.scores().get(name)} for side, model in models.items()
    }
    with before.inference(None) as (one, _), models["after"].inference(None) as (other, _):
        for figures, times in zip(result.values(), time_in_turns([one, other], None), strict=True):
            figures["latency_ms"] = times["p50_ms"]
    return {
        "metric": name,
        "ratio": 1 - result["after"]["parameters"] / result["before"]["parameters"],
    } | result
