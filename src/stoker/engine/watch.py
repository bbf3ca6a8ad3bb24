"""Ends all the processes of a run when one fails, dies or hangs, and finds the first cause.

Each process keeps a line to rank 0 on a thread of its own. The system closes the line of a process that
dies, and its keep-alive probes find a machine that is gone, however busy the living ones are.
"""

import faulthandler
import json
import queue
import secrets
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from stoker import wording
from stoker.errors import Failure, StokerError

TICK_SECONDS = 0.1
LISTEN_SECONDS = {"hang": 2.0, "other": 0.3}  # for the other ranks' accounts
VERDICT_SECONDS = 8
JOIN_SECONDS = 900
# A machine counts as gone after 15 s of silence.
KEEP_ALIVE = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 15_000}


class Pulse:
    """When the main thread last got somewhere."""

    def __init__(self) -> None:
        self._last: float | None = time.monotonic()

    def beat(self) -> None:
        self._last = time.monotonic()

    def silence(self) -> float:
        last = self._last
        return 0 if last is None else time.monotonic() - last

    @contextmanager
    def resting(self) -> Iterator[None]:
        """For work of any length, such as a scan or a download."""
        self._last = None
        try:
            yield
        finally:
            self.beat()


class Peer(NamedTuple):
    rank: int
    host: str

    def __str__(self) -> str:
        return f"Rank {self.rank} on {self.host}"


Lines = dict[Connection, Peer]


def connect(store: dist.Store, address: str, me: Peer, size: int) -> tuple[Lines, str]:
    """The lines of this process, and a name that all of this attempt's processes share."""
    if size == 1:
        return {}, ""
    return _accept(store, address, me, size) if me.rank == 0 else _call(store, address, me)


def _accept(store: dist.Store, address: str, me: Peer, size: int) -> tuple[Lines, str]:
    name, lines = secrets.token_hex(16), dict[Connection, Peer]()
    both = address != "127.0.0.1" and socket.has_dualstack_ipv6()
    with socket.create_server(
        (address if address == "127.0.0.1" else "", 0),
        family=socket.AF_INET6 if both else socket.AF_INET,
        backlog=size,
        dualstack_ipv6=both,
    ) as server:
        server.settimeout(JOIN_SECONDS)
        store.set("stoker/watch", json.dumps([server.getsockname()[1], name, me.host]))
        while len(lines) < size - 1:
            try:
                line = _line(server.accept()[0])
            except TimeoutError:
                raise StokerError(f"Only {len(lines) + 1} of {size} processes could reach {me}.") from None
            with suppress(OSError, EOFError, ValueError, TypeError):
                if line.poll(VERDICT_SECONDS):
                    claimed, *peer = json.loads(line.recv_bytes(1024))
                    if claimed == name:
                        _send(line, name)
                        lines[line] = Peer(*peer)
    return lines, name


def _call(store: dist.Store, address: str, me: Peer) -> tuple[Lines, str]:
    deadline = time.monotonic() + JOIN_SECONDS
    while time.monotonic() < deadline:
        # torchrun's store outlives a restart, so this may still be the port of an earlier attempt.
        port, name, host = json.loads(store.get("stoker/watch"))
        with suppress(OSError, EOFError, ValueError):
            line = _line(socket.create_connection((address, port), VERDICT_SECONDS))
            _send(line, [name, *me])
            if line.poll(2 * VERDICT_SECONDS) and json.loads(line.recv_bytes(1024)) == name:
                return {line: Peer(0, host)}, name
        time.sleep(TICK_SECONDS)
    raise StokerError(f"{me} cannot reach rank 0 at {address}. The machines need open ports between them.")


def _line(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in KEEP_ALIVE.items():
        if hasattr(socket, option):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return Connection(link.detach())


def _send(line: Connection, message: Any) -> None:
    with suppress(OSError):  # reading tells that the other end is gone
        line.send_bytes(json.dumps(message).encode())


class Watch:
    """`end` gets the run's first cause, and whether rank 0 passed it on. It must not return."""

    def __init__(
        self, me: Peer, lines: Lines, pulse: Pulse, timeout: float, end: Callable[[Failure, bool], NoReturn]
    ) -> None:
        self._me, self._lines, self._pulse, self._timeout, self._end = me, lines, pulse, timeout, end
        self._own: queue.SimpleQueue[Failure] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._main = threading.get_ident()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    def fail(self, failure: Failure) -> None:
        """Waits for the end, so that the others never take this process's exit for the cause."""
        self._own.put(failure)
        self._thread.join()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        for line in self._lines:
            _send(line, "bye")
            line.close()

    def _run(self) -> None:
        while not self._closed.is_set():
            # If C code hangs and holds the interpreter, this thread stops too, but that dump still comes.
            faulthandler.dump_traceback_later(max(2, 0.9 * self._timeout), file=2)
            heard = self._hear()
            if not self._own.empty():
                heard.append((self._me, self._own.get()))
            elif self._pulse.silence() > self._timeout:
                heard.append((self._me, self._stack()))
            if heard:
                faulthandler.cancel_dump_traceback_later()
                (self._judge if self._me.rank == 0 else self._follow)(heard)

    def _hear(self) -> list[tuple[Peer, Failure]]:
        heard = []
        ready = wait(list(self._lines), TICK_SECONDS)
        for line, peer in [item for item in self._lines.items() if item[0] in ready]:
            try:
                message = json.loads(line.recv_bytes())
            except (EOFError, OSError) as error:
                how = "died" if isinstance(error, EOFError | ConnectionResetError) else "cannot be reached"
                heard.append((peer, Failure("death", f"{peer} {how}.")))
                message = "bye"
            if message == "bye":
                del self._lines[line]
            elif message == "stack?":
                _send(line, asdict(self._stack()))
            else:
                heard.append((peer, Failure(**message)))
        return heard

    def _follow(self, heard: list[tuple[Peer, Failure]]) -> NoReturn:
        peer, failure = heard[0]
        deadline = time.monotonic() + VERDICT_SECONDS
        if peer == self._me:
            for line in self._lines:
                _send(line, asdict(failure))
            while peer == self._me and time.monotonic() < deadline:
                peer, failure = next(iter(self._hear()), heard[0])
        if peer == self._me and failure.kind == "hang":
            failure = self._hang([failure.text, "Rank 0 does not answer: it is frozen."])
        self._end(failure, peer != self._me and bool(self._lines))

    def _judge(self, heard: list[tuple[Peer, Failure]]) -> NoReturn:
        verdict = heard[0][1]
        if is_hang := verdict.kind == "hang":
            heard.append((self._me, self._stack()))
            for line in self._lines:
                _send(line, "stack?")
        deadline = time.monotonic() + LISTEN_SECONDS["hang" if is_hang else "other"]
        while self._lines and verdict.kind != "death" and time.monotonic() < deadline:
            heard += self._hear()
        if is_hang:
            stacks = {peer: f"{peer} does not answer: it is frozen." for peer in self._lines.values()}
            stacks |= {peer: failure.text for peer, failure in heard}
            verdict = self._hang([text for _, text in sorted(stacks.items())])
        # A death breaks the others' collectives, and one of them may say so first.
        verdict = next((failure for _, failure in heard if failure.kind == "death"), verdict)
        for line in self._lines:
            _send(line, asdict(verdict))
        self._end(verdict, False)

    def _stack(self) -> Failure:
        frames = traceback.format_stack(sys._current_frames()[self._main])
        return Failure("hang", f"{self._me} is at:\n{''.join(frames)}".rstrip())

    def _hang(self, stacks: list[str]) -> Failure:
        headline = f"The run made no progress in {wording.duration(self._timeout)} (run.timeout)."
        return Failure("hang", "\n".join([headline, *stacks]))
