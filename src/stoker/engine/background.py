"""Writes files beside training, one job after the other."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """After a failure no later job runs: a checkpoint must not outlive the best model that came before it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "saving")
        self._jobs: deque[Future[None]] = deque()
        self.abandoned = threading.Event()

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self._jobs.append(self._thread.submit(self._run, job))
        return self._jobs[-1]

    def check(self) -> None:
        """Raises the error of a job that has failed."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()

    def finish(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def close(self, wait: bool) -> None:
        self._thread.shutdown(wait)

    def _run(self, job: Callable[[], None]) -> None:
        if not self.abandoned.is_set():
            try:
                job()
            except BaseException:
                self.abandoned.set()
                raise
