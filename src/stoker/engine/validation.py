"""Scores a model on a split. Each sample counts once, however the split is divided."""

from collections.abc import Callable
from contextlib import closing
from functools import reduce
from typing import Any, NamedTuple

from stoker.engine.loading import Share, ValidationPasses, load
from stoker.engine.network import Network
from stoker.engine.plan import worker_count
from stoker.errors import Fault, InputError
from stoker.tasks.protocol import Metrics, Samples

PASSES_PER_WORKER = 8  # fewer do not repay a worker's start


class Validated(NamedTuple):
    metrics: Metrics
    totals: dict[str, Any]


def validate(
    network: Network,
    samples: Samples,
    micro_batch: int,
    skip: Callable[[Fault], None],
    is_stopped: Callable[[], bool] = bool,
) -> Validated:
    """Both parts are empty if `is_stopped`, which all processes ask before each pass."""
    task, team, device = network.task, network.team, network.device
    passes = ValidationPasses(samples, Share(samples.validation_pass(micro_batch), team.rank, team.size))
    workers = min(worker_count(task.spec, device, team.local_size), len(passes) // PASSES_PER_WORKER)
    totals: dict[str, Any] = {}
    faults: list[Fault] = []
    with network.evaluating(), closing(load(passes, range(len(passes)), workers, device)) as batches:
        for batch in batches:
            if is_stopped():
                return Validated({}, {})
            faults += batch.skipped
            if batch.tensors:
                values = network.evaluate(task.measure, batch)
                totals = _added(totals, values) if batch.samples else totals
    parts = team.gather((totals, faults))
    for fault in (fault for _, found in parts for fault in found):
        skip(fault)
    if not (totals := reduce(_added, (part for part, _ in parts))):
        raise InputError("No validation sample can be read any more. Restore the data, then try again.")
    metrics = task.metrics(totals)
    if showcase := samples.showcase():
        with network.evaluating():
            metrics["generations"] = network.evaluate(task.illustrate, showcase)
    return Validated(metrics, totals)


def _added(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {name: one[name] + other[name] for name in one} if one and other else one or other


def numbers(metrics: Metrics) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
