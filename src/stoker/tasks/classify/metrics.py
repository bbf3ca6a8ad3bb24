"""Classification metrics, from counts that add up over batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.tasks.protocol import Metrics

MAX_CLASSES_IN_MATRIX = 2000


def class_metrics(truth: Sequence[int], predicted: Sequence[int], classes: Sequence[str]) -> Metrics:
    """Means run over the classes that occur or are predicted, and 0/0 counts as 0, as in scikit-learn."""
    true, guessed, size = np.asarray(truth), np.asarray(predicted), len(classes)
    support, guesses = np.bincount(true, minlength=size), np.bincount(guessed, minlength=size)
    hits = np.bincount(true[true == guessed], minlength=size)
    rates = {
        "precision": hits / np.maximum(guesses, 1),
        "recall": hits / np.maximum(support, 1),
        "f1": 2 * hits / np.maximum(support + guesses, 1),
    }
    metrics: dict[str, Any] = {"accuracy": float(hits.sum() / len(true))}
    metrics |= {name: float(rate[support + guesses > 0].mean()) for name, rate in rates.items()}
    metrics["samples"] = len(true)
    metrics["per_class"] = {
        label: {name: float(rate[index]) for name, rate in rates.items()} | {"samples": int(support[index])}
        for index, label in enumerate(classes)
    }
    if size <= MAX_CLASSES_IN_MATRIX:
        metrics["confusion_matrix"] = (
            np.bincount(true * size + guessed, minlength=size**2).reshape(size, size).tolist()
        )
    return metrics
