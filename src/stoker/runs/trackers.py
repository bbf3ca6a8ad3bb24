"""Copies a run's curves to MLflow or Weights & Biases, on a thread, so that neither can hold training up."""

import os
import queue
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stoker.errors import missing_extra
from stoker.events import Event, Scored, Sink, Status, Stepped
from stoker.runs.sharing import without_paths
from stoker.spec import Spec

SECONDS_BETWEEN_SENDS, SECONDS_TO_FINISH = 2, 60
MLFLOW_BATCH, MLFLOW_PARAMETERS, MLFLOW_VALUE = 1000, 100, 6000  # the most that one request takes
Point = tuple[int, float, dict[str, float]]  # the step, the time and the values


class Tracker(Sink):
    """`identity` is the run's, so that a resume goes on in the same place."""

    def __init__(self, spec: Spec, name: str, identity: str, warn: Callable[[str], None]) -> None:
        self.name, self.identity, self._warn = name, identity, warn
        self.settings = without_paths(spec.computed())
        self._points: queue.SimpleQueue[Point] = queue.SimpleQueue()
        self._status, self._is_over = "failed", threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def send(self, points: list[Point]) -> None: ...

    @abstractmethod
    def end(self, status: str) -> None: ...

    def handle(self, event: Event) -> None:
        match event:
            case Stepped(step, loss, lr, grad_norm, applied=True):
                self._add(step, "train", {"loss": loss, "lr": lr, "grad_norm": grad_norm})
            case Scored(step, split, metrics):
                self._add(step, split, metrics)
            case Status({"status": status}):
                self._status = status

    def close(self) -> None:
        self._is_over.set()
        self._thread.join(SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._warn(f"{type(self).__name__} does not answer, and may lack the last steps.")

    def _add(self, step: int, split: str, values: dict[str, float]) -> None:
        if self._thread.is_alive():
            self._points.put(
                (step, time.time(), {f"{split}/{name}": value for name, value in values.items()})
            )

    def _work(self) -> None:
        try:
            self.begin()
            is_over = False
            while not is_over:
                is_over = self._is_over.wait(SECONDS_BETWEEN_SENDS)
                self.send([self._points.get() for _ in range(self._points.qsize())])
            self.end(self._status)
        except Exception as error:  # each client has errors of its own
            cause = str(error).strip().partition("\n")[0]
            self._warn(f"{type(self).__name__} failed, and training goes on without it: {cause}")


class MLflow(Tracker):
    def begin(self) -> None:
        mlflow = import_module("mlflow")
        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "stoker")).experiment_id
        if earlier := self._client.search_runs([experiment], f"tags.stoker_id = '{self.identity}'"):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, "RUNNING")
            return
        self._id = self._client.create_run(
            experiment, tags={"stoker_id": self.identity}, run_name=self.name
        ).info.run_id
        given = [self._entities.Param(key, str(value)[:MLFLOW_VALUE]) for key, value in self.settings.items()]
        for part in _parts(given, MLFLOW_PARAMETERS):
            self._client.log_batch(self._id, params=part)

    def send(self, points: list[Point]) -> None:
        metrics = [
            self._entities.Metric(re.sub(r"[^\w/.-]", "_", name), value, int(1000 * moment), step)
            for step, moment, values in points
            for name, value in values.items()
        ]
        for part in _parts(metrics, MLFLOW_BATCH):
            self._client.log_batch(self._id, metrics=part)

    def end(self, status: str) -> None:
        self._client.set_terminated(
            self._id, {"finished": "FINISHED", "stopped": "KILLED"}.get(status, "FAILED")
        )


class WandB(Tracker):
    def begin(self) -> None:
        wandb = import_module("wandb")
        # By itself it would also send the console, the command line, the code and the host's details.
        settings = wandb.Settings(
            console="off",
            silent=True,
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            host="stoker",
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "stoker"),
            name=os.environ.get("WANDB_NAME", self.name),
            id=self.identity,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self._run.config.update(self.settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint

    def send(self, points: list[Point]) -> None:
        for step, _, values in points:
            self._run.log(values | {"step": step})

    def end(self, status: str) -> None:
        self._run.finish(int(status == "failed"))


TRACKERS: dict[str, Callable[..., Tracker]] = {"mlflow": MLflow, "wandb": WandB}


def require_clients(spec: Spec) -> None:
    for name in spec.run.log_to:
        if find_spec(name) is None:
            raise missing_extra(name, name)


def _parts(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
