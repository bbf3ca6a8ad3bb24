"""Lets a signal stop a run between two steps, and keeps processes from outliving their parent."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
PARENT_CHECK_SECONDS = 0.1


class StopSignals:
    """Only notes the first signal. A second Ctrl-C interrupts at once, unless a launcher answers that."""

    def __init__(self, launched: bool = False) -> None:
        self.received: int | None = None
        self._launched = launched
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._launched and isinstance(error, Exception):
            return  # the process is about to end, and torchrun's SIGTERM must not come before it tells why
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT and not self._launched:
            raise KeyboardInterrupt
        self.received = self.received or number


def exit_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(PARENT_CHECK_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()
