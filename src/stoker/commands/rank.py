"""The life of one process among those of a launched run."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import cloudpickle
import torch
import torch.distributed as dist

from stoker.commands.training import train
from stoker.engine import watch
from stoker.engine.signals import STOP_SIGNALS, exit_with
from stoker.engine.team import Team
from stoker.errors import Failure, Stopped
from stoker.runs.records import record_failure
from stoker.runs.resuming import Job
from stoker.tasks.registry import register

AUTO_TIMEOUT = 1800


class Seat(NamedTuple):
    rank: int
    size: int
    store_file: str
    launcher: int


def join_launcher(packed_job: bytes, seat: Seat, report: Connection) -> NoReturn:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # a fork has the launcher's handlers
    exit_with(seat.launcher)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # nothing needs to listen to the network
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // seat.size))

    def end(failure: Failure, _relayed: bool) -> NoReturn:
        report.send(failure)
        _exit(1)

    try:
        job = cloudpickle.loads(packed_job)
        if job.own_task:
            register(job.own_task, job.asked.task)
        team = Team(seat.rank, seat.size, seat.rank, seat.size, dist.FileStore(seat.store_file, -1), True)
        _train_watched(job, team, "127.0.0.1", end)
    except Stopped as stop:
        report.send(Failure.of(stop, f"Rank {seat.rank}"))
    except BaseException as error:
        end(Failure.of(error, f"Rank {seat.rank}"), False)
    _exit(0)


def join_torchrun(job: Job) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with(os.getppid())
    store, rank, size = next(dist.rendezvous("env://"))
    local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    team = Team(rank, size, *local, store, launched=True)
    if team.leads and job.asked.run.restarts:
        print("Warning: Under torchrun, its --max-restarts takes the place of run.restarts.", file=sys.stderr)

    def end(failure: Failure, relayed: bool) -> NoReturn:
        if team.leads:
            record_failure(job.run, failure)
        if team.local_rank == 0 or not relayed:
            sys.stderr.write(f"{failure.text}\n")  # in one piece, since others may write too
        _exit(failure.error().exit_status)

    _train_watched(job, team, os.environ["MASTER_ADDR"], end)


def _train_watched(job: Job, team: Team, address: str, end: Callable[[Failure, bool], NoReturn]) -> None:
    assert team.store
    me, timeout = watch.Peer(team.rank, socket.gethostname()), job.asked.run.timeout
    lines, attempt = watch.connect(team.store, address, me, team.size)
    team.store = dist.PrefixStore(attempt, team.store)
    team.pulse.beat()
    guard = watch.Watch(me, lines, team.pulse, AUTO_TIMEOUT if timeout == "auto" else timeout, end)
    try:
        train(job, team)
    except Stopped:
        raise
    except BaseException as error:
        guard.fail(Failure.of(error, str(me)))
        raise
    finally:
        guard.close()


def _exit(status: int) -> NoReturn:
    """At once: the main thread may be inside a collective that will never return."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
