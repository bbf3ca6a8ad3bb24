"""What a run reports, and the interface of whatever listens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Started:
    step: int  # 0, or the step that the run resumes after
    steps: int
    steps_per_epoch: int
    owes_validation: bool  # of `step`


@dataclass(frozen=True)
class Stepped:
    step: int
    loss: float
    lr: float
    grad_norm: float
    applied: bool
    samples_per_second: float | None
    seconds_left: float | None
    peak_memory_bytes: int


@dataclass(frozen=True)
class Scored:
    step: int
    split: str
    metrics: dict[str, float]
    is_best: bool


@dataclass(frozen=True)
class Exhibited:
    """A new best model's scores in detail, and pictures of its work."""

    scores: dict[str, Any]
    draw: Callable[[], list[dict[str, Any]]]


@dataclass(frozen=True)
class Status:
    """Fields of `summary.json` that have changed."""

    fields: dict[str, Any]


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


Event = Started | Stepped | Scored | Exhibited | Status | Note


class Sink:
    def handle(self, event: Event) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Reporter:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks

    def __call__(self, event: Event) -> None:
        for sink in self._sinks:
            sink.handle(event)

    def note(self, text: str) -> None:
        self(Note(text))

    def warn(self, text: str) -> None:
        self(Note(text, warning=True))
