"""Runs a job: in this process, in processes of its own with restarts, or as one of torchrun's."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import cloudpickle

from stoker.engine.signals import StopSignals
from stoker.errors import Failure, InputError, OutOfMemory
from stoker.runs.records import record_failure
from stoker.runs.resuming import Job
from stoker.spec import RunSection
from stoker.tasks.registry import task_type

POLL_SECONDS = 0.02
GRACE_SECONDS = 3  # for the other processes to end by themselves
WORTH_A_RESTART = ("death", "hang", "crash")


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def is_first_process() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


def launch(job: Job) -> None:
    # A fork spares each process torch's import, but is sound only before torch has started threads.
    can_fork = sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1
    from stoker.commands import rank

    run = job.asked.run
    if under_torchrun():
        if job.replaces is not None and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            raise InputError(
                "With --fresh, each of torchrun's restarts would begin anew. Move the run aside."
            )
        rank.join_torchrun(job)
    elif (count := process_count(run)) > 1 or run.restarts or run.timeout != "auto":
        if can_fork := can_fork and not _gpu_count(run):
            task_type(job.asked.task)
        _supervise(job, count, multiprocessing.get_context("fork" if can_fork else "spawn"))
    else:
        _train_here(job)


def process_count(run: RunSection) -> int:
    return max(1, _gpu_count(run)) if run.processes == "auto" else run.processes


def _gpu_count(run: RunSection) -> int:
    return importlib.import_module("torch").cuda.device_count() if run.device in ("auto", "cuda") else 0


def _train_here(job: Job) -> None:
    from stoker.commands.training import train
    from stoker.engine.fitting import free_memory
    from stoker.engine.team import Team

    while True:
        try:
            return train(job, Team())
        except OutOfMemory as shortage:
            _announce(str(shortage))
            job = replace(job, layout=shortage.layout)
        free_memory()


def _supervise(job: Job, count: int, context: Any) -> None:
    restarts, allowed = 0, job.asked.run.restarts
    with StopSignals() as signals:
        while True:
            try:
                failure = _attempt(job, count, context, signals)
            except KeyboardInterrupt as interrupt:
                record_failure(job.run, Failure.of(interrupt, "The launcher"))
                raise
            if failure is None:
                return
            record_failure(job.run, failure)
            if signals.received:
                raise failure.error()
            if failure.kind == "memory":
                _announce(failure.text)
                job = replace(job, layout=failure.detail)
            elif failure.kind in WORTH_A_RESTART and restarts < allowed:
                restarts += 1
                _announce(f"{failure.text}\nRestart {restarts} of {allowed}, from the last checkpoint.")
            else:
                raise failure.error()


def _announce(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr, flush=True)


def _attempt(job: Job, count: int, context: Any, signals: StopSignals) -> Failure | None:
    from stoker.commands import rank

    processes: list[BaseProcess] = []
    packed = cloudpickle.dumps(job)  # pickle would only name a class of the user's script or notebook
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(count)]
        try:
            for number, (_, sender) in enumerate(pipes):
                seat = rank.Seat(number, count, f"{folder}/store", os.getpid())
                process = context.Process(target=rank.join_launcher, args=(packed, seat, sender))
                with _main_hidden():
                    process.start()
                processes.append(process)
            return _wait(processes, [receiver for receiver, _ in pipes], signals)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Or a spawned process would run the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _wait(processes: list[BaseProcess], reports: list[Connection], signals: StopSignals) -> Failure | None:
    failures: list[Failure] = []
    deadline, is_forwarded = float("inf"), False
    while True:
        statuses = [process.exitcode for process in processes]
        failures += [report.recv() for report in reports if report.poll()]
        if None not in statuses or time.monotonic() > deadline:
            return _first_cause(statuses, failures, signals.received)
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if signals.received and not is_forwarded:
            is_forwarded = True
            for process, status in zip(processes, statuses, strict=True):
                with suppress(ProcessLookupError):
                    if status is None and process.pid:
                        os.kill(process.pid, signals.received)
        time.sleep(POLL_SECONDS)


def _first_cause(statuses: list[int | None], failures: list[Failure], received: int | None) -> Failure | None:
    for number, status in enumerate(statuses):
        if received and status == -received:
            return Failure(
                "stop", f"Stopped by {signal.Signals(received).name}, outside the steps.", received
            )
        if status and status < 0:
            hint = " The system does that when it runs out of memory." if status == -signal.SIGKILL else ""
            return Failure("death", f"Rank {number} was killed by {signal.Signals(-status).name}.{hint}")
    if failures and failures[0].kind == "hang":  # without rank 0, each tells only of itself
        return Failure("hang", "\n".join(dict.fromkeys(failure.text for failure in failures)))
    ended = (
        Failure("death", f"Rank {n} exited with status {status}.")
        for n, status in enumerate(statuses)
        if status
    )
    return next(iter(failures), None) or next(ended, None)
