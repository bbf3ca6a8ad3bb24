"""Keeps the best model so far. Its scores lie in its own folder, so the two cannot disagree."""

import json
import math
from concurrent.futures import Future
from pathlib import Path

from stoker.engine.background import Background
from stoker.engine.network import Network
from stoker.engine.weights import collect, fill, require_finite, spilled
from stoker.errors import InputError
from stoker.files import to_json, whole_folder, write_folder
from stoker.tasks.protocol import Metrics

SCORES = "metrics.json"


def read_scores(folder: Path) -> Metrics:
    """The `step` and metrics of the model in this folder."""
    try:
        return json.loads((folder / SCORES).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder / SCORES} cannot be read: {error}. Restore it, or delete {folder}."
        ) from None


class BestModel:
    def __init__(self, network: Network, folder: Path, background: Background) -> None:
        self._network, self._task, self._folder, self._background = network, network.task, folder, background
        self._job: Future[None] | None = None
        self.scores = network.team.from_leader(self._earlier_scores)

    def offer(self, step: int, metrics: Metrics) -> None:
        """Without metrics, the latest model is the best. One whose outputs overflow never is."""
        if any(isinstance(value, float) and not math.isfinite(value) for value in metrics.values()):
            return
        if metrics and self.scores and self._rank(metrics) <= self._rank(self.scores):
            return
        require_finite(self._network, step)
        if self._job:
            self._job.result()  # or copies would pile up behind a slow disk
        weights, scores = collect(self._network), {"step": step} | metrics
        self.scores = scores

        def write() -> None:
            with write_folder(self._folder) as draft:
                self._task.save_model(weights, draft)
                (draft / SCORES).write_text(to_json(scores), encoding="utf-8")

        if self._network.team.leads:
            self._job = self._background.submit(write)

    def restore(self) -> None:
        """Puts the best weights back into the network."""
        self._background.finish()
        weights = spilled(lambda: self._task.load_model(self._folder)) if self._network.team.leads else {}
        fill(self._network, weights, self._task.saved_names(self._network.model))

    def _earlier_scores(self) -> Metrics | None:
        found = whole_folder(self._folder)
        return read_scores(found.rename(self._folder)) if found else None

    def _rank(self, metrics: Metrics) -> tuple[float, ...]:
        """Higher is better. The loss breaks ties, which are common on a small set."""
        name = self._task.spec.train.metric
        return self._task.merit(name, metrics[name]), -metrics.get("loss", 0)
