"""A run's curves, read from `metrics.jsonl` as it grows."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray

    def thinned(self, most: int) -> "Curve":
        """Means over equal stretches, each at its last step."""
        if len(self.steps) <= most:
            return self
        edges = np.linspace(0, len(self.steps), most + 1).astype(int)
        return Curve(self.steps[edges[1:] - 1], np.add.reduceat(self.values, edges[:-1]) / np.diff(edges))


class History:
    def __init__(self, path: Path) -> None:
        self._path, self._read_up_to = path, 0
        self._points: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))

    def refresh(self) -> "History":
        with self._path.open("rb") as lines:
            lines.seek(self._read_up_to)
            for line in lines:
                try:
                    record = json.loads(line)
                except ValueError:  # it is being written, or the run was killed
                    break
                self._read_up_to += len(line)
                step, split = record.pop("step"), record.pop("split")
                for name, value in record.items():
                    if type(value) is float and math.isfinite(value):
                        self._points[split, name].extend((step, value))
        return self

    def names(self, split: str) -> list[str]:
        return [name for own, name in self._points if own == split]

    def curve(self, split: str, name: str) -> Curve:
        return Curve(*np.array(self._points.get((split, name), ())).reshape(-1, 2).T)
