"""Pushes each new best model on a thread. While one is on its way, the next ones replace one another."""

import json
import threading

from stoker.deploy import hub
from stoker.events import Event, Reporter, Sink, Status
from stoker.runs.folder import Run
from stoker.spec import Spec

SECONDS_BETWEEN_LOOKS = 0.5


class Pusher(Sink):
    def __init__(self, run: Run, spec: Spec, report: Reporter) -> None:
        assert spec.run.push_to
        self._run, self._spec, self._repository, self._report = run, spec, spec.run.push_to, report
        self._best = self._tried = 0
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def handle(self, event: Event) -> None:
        match event:
            case Status({"best": {"step": step}}):
                self._best = step
            case Status({"status": "finished"}):
                self.close()
                self._thread.join()
                self._push(f"Send it with: stoker push {self._run} {self._repository}")

    def close(self) -> None:
        """A run that was stopped has no time to wait for an upload."""
        self._is_over.set()

    def _work(self) -> None:
        while not self._is_over.wait(SECONDS_BETWEEN_LOOKS):
            if self._tried < (best := self._best) <= self._saved_step():
                self._tried = best
                self._push("Training goes on, and the next best model is tried again.")

    def _saved_step(self) -> int:
        """The model is written in the background too."""
        try:
            return json.loads((self._run.model_folder / hub.SCORES).read_bytes())["step"]
        except (OSError, ValueError):
            return 0

    def _push(self, advice: str) -> None:
        try:
            with hub.staging(self._run) as folder:
                step = hub.stage(self._run, self._spec, self._repository, folder)
                address = hub.upload(folder, self._repository, step, public=False)
        except Exception as error:  # a full disk too
            self._report.warn(f"The model was not pushed. {error} {advice}")
        else:
            self._report.note(f"Pushed the model of step {step} to {address}")
