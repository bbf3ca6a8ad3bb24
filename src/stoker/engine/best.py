"""Keeps the best model so far. Its scores lie in its own folder, so the two cannot disagree."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor, nn

from stoker.errors import InputError, StokerError
from stoker.files import to_json, whole_folder, write_folder
from stoker.tasks.protocol import Metrics, Task

SCORES = "metrics.json"


def portable(tensors: dict[str, Tensor], step: int) -> dict[str, Tensor]:
    """Tensors as a safetensors file takes them."""
    if not all(
        bool(torch.isfinite(tensor).all()) for tensor in tensors.values() if tensor.is_floating_point()
    ):
        raise StokerError(
            f"The weights are not finite after step {step}, and were not saved. Lower train.lr."
        )
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def read_scores(folder: Path) -> Metrics:
    """The `step` and metrics of the model in this folder."""
    try:
        return json.loads((folder / SCORES).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder / SCORES} cannot be read: {error}. Restore it, or delete {folder}."
        ) from None


class BestModel:
    def __init__(self, task: Task, folder: Path) -> None:
        self._task, self._folder = task, folder
        found = whole_folder(folder)
        self.scores = read_scores(found.rename(folder)) if found else None

    def offer(self, model: nn.Module, step: int, metrics: Metrics) -> None:
        """Without metrics, the latest model is the best. One whose outputs overflow never is."""
        if any(isinstance(value, float) and not math.isfinite(value) for value in metrics.values()):
            return
        if metrics and self.scores and self._rank(metrics) <= self._rank(self.scores):
            return
        scores = {"step": step} | metrics
        with write_folder(self._folder) as draft:
            self._task.save_model(portable(model.state_dict(), step), draft)
            (draft / SCORES).write_text(to_json(scores), encoding="utf-8")
        self.scores = scores

    def load(self) -> nn.Module:
        return self._task.load_model(self._folder)

    def _rank(self, metrics: Metrics) -> tuple[float, ...]:
        """Higher is better. The loss breaks ties, which are common on a small set."""
        name = self._task.spec.train.metric
        return metrics[name] * (1 if self._task.maximize[name] else -1), -metrics.get("loss", 0)
