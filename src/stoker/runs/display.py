"""Shows progress: a live bar on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections import deque
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn

from stoker import wording
from stoker.events import Event, Note, Scored, Sink, Started, Stepped

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_FRAMES = 0.2
SMOOTHED_STEPS = 10


class Lines(Sink):
    """Plain lines on standard error."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._steps = self._steps_per_epoch = 1
        self._losses: deque[float] = deque(maxlen=SMOOTHED_STEPS)
        self._latest_metric = ""
        self._next_line_at = 0.0

    def handle(self, event: Event) -> None:
        match event:
            case Started(_, steps, steps_per_epoch):
                self._steps, self._steps_per_epoch = steps, steps_per_epoch
            case Stepped():
                if event.applied:
                    self._losses.append(event.loss)
                self._show_step(event)
            case Scored(step, split, metrics, is_best):
                self._latest_metric = wording.metrics(metrics, self._metric)
                mark = " (best so far)" if is_best else ""
                self._write(
                    f"{self._position(step)}  {split}: {wording.metrics(metrics, self._metric, 'loss')}{mark}"
                )
            case Note(text, warning):
                self._write(f"Warning: {text}" if warning else text, "yellow" if warning else None)

    def _position(self, step: int) -> str:
        return f"step {step}/{self._steps}  epoch {math.ceil(step / self._steps_per_epoch)}"

    def _figures(self, event: Stepped) -> str:
        parts = [
            f"loss {sum(self._losses) / len(self._losses):.4f}" if self._losses else "",
            self._latest_metric and f"val {self._latest_metric}",
            f"{event.samples_per_second:,.1f} samples/s" if event.samples_per_second else "",
            wording.gigabytes(event.peak_memory_bytes),
            "" if event.seconds_left is None else f"ETA {wording.duration(event.seconds_left)}",
        ]
        return "  ".join(part for part in parts if part)

    def _show_step(self, event: Stepped) -> None:
        if time.monotonic() >= self._next_line_at or event.step == self._steps:
            self._next_line_at = time.monotonic() + SECONDS_BETWEEN_LINES
            self._write(f"{self._position(event.step)}  {self._figures(event)}")

    def _write(self, text: str, style: str | None = None) -> None:
        print(text, file=sys.stderr, flush=True)


class LogFile(Lines):
    def __init__(self, metric: str, path: Path) -> None:
        super().__init__(metric)
        self._file = path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)

    def _write(self, text: str, style: str | None = None) -> None:
        self._file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")

    def close(self) -> None:
        self._file.close()


class Bar(Lines):
    def __init__(self, metric: str) -> None:
        super().__init__(metric)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._position_bar = Progress(
            TextColumn("{task.description}"), BarColumn(bar_width=None), console=self._console, expand=True
        )
        self._task = self._position_bar.add_task("")
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)

    def _show_step(self, event: Stepped) -> None:
        if time.monotonic() < self._next_line_at:
            return
        self._next_line_at = time.monotonic() + SECONDS_BETWEEN_FRAMES
        position = self._position(event.step)
        self._position_bar.update(self._task, description=position, completed=event.step, total=self._steps)
        self._live.start()
        self._live.update(Group(self._position_bar, self._figures(event)), refresh=True)

    def _write(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def close(self) -> None:
        self._live.stop()


def screen(metric: str) -> Sink:
    return Bar(metric) if sys.stderr.isatty() else Lines(metric)
