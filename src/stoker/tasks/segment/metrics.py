"""Segmentation metrics, from one confusion matrix of pixels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.tasks.protocol import Metrics


def confusion(truth: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Rows are true classes. A last column counts pixels that were predicted as ignored."""
    rows, columns = (ids.flatten().clamp(max=classes).to(torch.int32) for ids in (truth, predicted))
    counts = columns.add_(rows, alpha=classes + 1).bincount(minlength=(classes + 1) ** 2)
    return counts.view(classes + 1, classes + 1)[:classes]


def pixel_metrics(matrix: np.ndarray, names: Sequence[str], samples: int) -> Metrics:
    """Means run over the classes that occur or are predicted, and 0/0 counts as 0."""
    hits, support, guesses = matrix.diagonal(), matrix.sum(1), matrix.sum(0)[:-1]
    rates = {
        "iou": hits / np.maximum(support + guesses - hits, 1),
        "precision": hits / np.maximum(guesses, 1),
        "recall": hits / np.maximum(support, 1),
        "f1": 2 * hits / np.maximum(support + guesses, 1),
    }
    occurs = support + guesses > 0
    means = {name: float(rate.sum() / max(1, occurs.sum())) for name, rate in rates.items()}
    per_class = {
        label: {name: float(rate[index]) if occurs[index] else None for name, rate in rates.items()}
        | {"pixels": int(support[index])}
        for index, label in enumerate(names)
    }
    first = {"miou": means.pop("iou"), "accuracy": float(hits.sum() / max(1, support.sum()))}
    return (
        first
        | means
        | {"samples": samples, "per_class": per_class, "confusion_matrix": matrix[:, :-1].tolist()}
    )
