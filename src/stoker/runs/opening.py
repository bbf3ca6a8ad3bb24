"""Takes a run's folder for a start or a resume, and opens its records."""

import platform
import sys
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any

from stoker.errors import InputError
from stoker.events import Sink
from stoker.runs.display import LogFile
from stoker.runs.folder import Origin, Run, given_keys
from stoker.runs.records import Records
from stoker.runs.resuming import Job
from stoker.runs.tensorboard import TensorBoard
from stoker.spec import Spec

LIBRARIES = ("stoker", "torch", "timm", "transformers", "bitsandbytes")


def begin(job: Job, spec: Spec, digests: dict[str, str], stack: ExitStack) -> Run | None:
    """Returns where an earlier run was moved to. The folder stays locked as long as `stack` lasts."""
    run, moved = job.run, None
    if run.exists() and not job.resumes():
        with run.locked():
            moved = run.move_aside()
    stack.enter_context(run.locked())
    if run.exists():
        raise InputError(f"Another process has started a run in {run} meanwhile. Choose another run.dir.")
    run.write_origin(Origin(given_keys(job.asked), spec.computed(), digests))
    run.write_spec(spec)
    return moved


def go_on(run: Run, spec: Spec, summary: dict[str, Any]) -> None:
    # The summary first: a run must not be left finished at a length that it never had.
    run.write_summary(_running(summary))
    run.write_origin(run.origin.at_length_of(spec))
    run.write_spec(spec)


def open_sinks(run: Run, spec: Spec, summary: dict[str, Any], stack: ExitStack) -> list[Sink]:
    return [
        stack.enter_context(closing(Records(run, _running(summary)))),
        stack.enter_context(closing(LogFile(spec.train.metric, run.log_file))),
        stack.enter_context(closing(TensorBoard(run.tensorboard_folder))),
    ]


def _running(summary: dict[str, Any]) -> dict[str, Any]:
    used = [name for name in LIBRARIES if name in sys.modules]
    versions = {"python": platform.python_version()} | {name: version(name) for name in used}
    kept = {
        key: value
        for key, value in summary.items()
        if key not in ("error", "test", "seconds_after_best", "pruning", "beats_untuned")
    }
    return kept | {"status": "running", "versions": versions}
