"""The short way to a task of your own, for data that fits in memory."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from stoker.errors import DataError, InputError
from stoker.seeding import Stream, generator
from stoker.spec import SPLITS, Source
from stoker.tasks.protocol import Batch, Data, Metrics, Samples, Step, Task, Unit

Columns = dict[str, Tensor]


class Rows(Samples):
    """Each tensor has a row for each sample."""

    def __init__(self, parts: Sequence[Columns], weights: Sequence[float]) -> None:
        self._columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self._sources = [(_length(part), weight) for part, weight in zip(parts, weights, strict=True)]
        content = xxhash.xxh3_128()
        for column in self._columns.values():
            content.update(column.contiguous().view(-1).view(torch.uint8).numpy().data)
        self.fingerprint = content.hexdigest()

    def __len__(self) -> int:
        return _length(self._columns)

    def sources(self) -> list[tuple[int, float]]:
        return self._sources

    def name(self, index: int) -> str:
        return f"sample {index + 1}"

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        rows = [index for unit in units for index in unit.indices]
        return Batch(_picked(self._columns, rows), len(rows), {"samples": len(rows)})


class TensorTask(Task):
    @abstractmethod
    def read(self, path: Path) -> Columns:
        """A source's tensors, each with a row for each sample."""

    @abstractmethod
    def judge(self, model: nn.Module, batch: Columns) -> Columns:
        """A `loss` for each sample, and any other metrics for each. Their means are reported."""

    def prepare(self) -> Data:
        spec, data = self.spec, Data()
        parts = {role: [self._read(source) for source in getattr(spec.data, role) or ()] for role in SPLITS}
        if spec.data.val is None:
            rng, whole = generator(spec.train.seed, Stream.HOLDOUT), parts["train"]
            held = [
                rng.permutation(_length(part)) < max(1, round(spec.data.holdout * _length(part)))
                for part in whole
            ]
            parts["train"] = [_picked(part, ~own) for part, own in zip(whole, held, strict=True)]
            parts["val"] = list(map(_picked, whole, held))
            data.notes.append(f"No data.val was given: holding out {sum(map(np.sum, held)):,} samples.")
        for role, own in parts.items():
            if own:
                weights = (
                    [source.weight for source in spec.data.train] if role == "train" else [1.0] * len(own)
                )
                data.splits[role] = Rows(own, weights)
        return data

    def _read(self, source: Source) -> Columns:
        if not (source.path and source.path.exists()):
            raise DataError(source, "no such file or folder", "Check the path")
        columns = self.read(source.path)
        if len({len(column) for column in columns.values()}) != 1:
            raise DataError(source, "its tensors differ in their number of rows", "Mend the task's `read`")
        for name, column in columns.items():
            for row, *_ in (~column.isfinite()).nonzero()[:1].tolist():
                raise DataError(
                    source, f"{name} is not finite in sample {row + 1}", "Mend it, or leave it out"
                )
        chosen = generator(self.spec.train.seed, Stream.LIMIT).permutation(_length(columns))
        return _picked(columns, np.sort(chosen[: self.spec.data.limit]))

    def loss(self, model: nn.Module, batch: Columns) -> Columns:
        return {"samples": self._summed(model, batch)["loss"]}

    def measure(self, model: nn.Module, batch: Columns) -> dict[str, Any]:
        return {name: float(total) for name, total in self._summed(model, batch).items()} | {
            "samples": _length(batch)
        }

    def metrics(self, totals: dict[str, Any]) -> Metrics:
        return {name: total / totals["samples"] for name, total in totals.items()} | {
            "samples": totals["samples"]
        }

    def _summed(self, model: nn.Module, batch: Columns) -> Columns:
        values = self.judge(model, batch)
        for name in {"loss", self.spec.train.metric} - values.keys():
            raise InputError(f"{type(self).__name__}.judge gives no {name}. It gives: {', '.join(values)}.")
        for name in (name for name, own in values.items() if own.shape != (_length(batch),)):
            raise InputError(
                f"{type(self).__name__}.judge must give one {name} for each sample, and not their mean."
            )
        return {name: own.float().sum() for name, own in values.items()}


def _length(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _picked(columns: Columns, rows: Any) -> Columns:
    return {name: column[rows] for name, column in columns.items()}
