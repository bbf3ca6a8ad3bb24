"""Times single inferences, and gives true percentiles of them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from stoker.deploy.graph import open_session
from stoker.errors import InputError, import_extra

WARM_UP_CALLS, WARM_UP_SECONDS = 3, 0.3
FEWEST_CALLS, MOST_CALLS, SECONDS = 20, 200, 3  # unless a count is asked for
PERCENTILES = (50, 90, 95, 99)


def time_calls(call: Callable[[], object], count: int | None) -> dict[str, Any]:
    """`call` must not return before the device has finished."""
    return time_in_turns([call], count)[0]


def time_in_turns(calls: list[Callable[[], object]], count: int | None) -> list[dict[str, Any]]:
    """So that a change in the machine's load meets all alike."""
    _timings(calls, WARM_UP_CALLS, MOST_CALLS, WARM_UP_SECONDS)
    rounds = _timings(calls, count or FEWEST_CALLS, count or MOST_CALLS, SECONDS)
    return [_statistics(seconds) for seconds in zip(*rounds, strict=True)]


def _statistics(seconds: tuple[float, ...]) -> dict[str, Any]:
    times = 1000 * np.array(seconds)
    percentiles = {f"p{share}_ms": float(np.percentile(times, share)) for share in PERCENTILES}
    return {"mean_ms": float(times.mean())} | percentiles | {"calls": len(times)}


def _timings(calls: list[Callable[[], object]], fewest: int, most: int, seconds: float) -> list[list[float]]:
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < fewest or (len(rounds) < most and time.perf_counter() < deadline):
        rounds.append([_seconds(call) for call in calls])
    return rounds


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def of_file(path: Path, batch_size: int | None, count: int | None) -> dict[str, Any]:
    onnx = import_extra("onnx", "export")
    session = open_session(path, ("CUDAExecutionProvider", "CPUExecutionProvider"))
    feeds, rng = {}, np.random.default_rng(0)
    for given in session.get_inputs():
        first, *rest = given.shape or [None]
        if not given.shape or not all(isinstance(side, int) for side in rest):
            raise InputError(
                f"{path}: input {given.name} has the open shape {given.shape}. Export it at one size."
            )
        if isinstance(first, int) and batch_size not in (None, first):
            raise InputError(f"{path} takes batches of {first} only. Leave out --batch-size.")
        batch_size = first if isinstance(first, int) else batch_size or 1
        kind = onnx.TensorProto.DataType.Value(given.type.removeprefix("tensor(")[:-1].upper())
        feeds[given.name] = rng.random((batch_size, *rest)).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    setting = {"batch_size": batch_size, "runtime": f"onnxruntime, {session.get_providers()[0]}"}
    return time_calls(lambda: session.run(None, feeds), count) | setting
