"""Writes the run's curves for TensorBoard, without the thread of torch's writer, which a full disk ends."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from stoker.events import Event, Scored, Sink, Started, Stepped


class TensorBoard(Sink):
    def __init__(self, folder: Path, suffix: str | None = None) -> None:
        folder.mkdir(exist_ok=True)
        file = folder / f"events.out.tfevents.{suffix or f'{time.time():.6f}.{os.getpid()}'}"
        self._writer = RecordWriter(file.open("xb", buffering=0))
        self._write(0, file_version="brain.Event:2")

    def handle(self, event: Event) -> None:
        match event:
            case Started(step):
                # This hides what an earlier process logged after the checkpoint.
                self._write(step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
            case Stepped(step, loss, lr, grad_norm, applied=True):
                values = {"loss": loss, "lr": lr, "grad_norm": grad_norm}
                self._add("train", step, values | {"samples_per_second": event.samples_per_second})
            case Scored(step, split, metrics):
                self._add(split, step, {name: value for name, value in metrics.items() if name != "samples"})

    def _add(self, split: str, step: int, values: dict[str, float | None]) -> None:
        summary = summary_pb2.Summary()
        for name, value in values.items():
            if value is not None:
                summary.value.add(tag=f"{split}/{name}", simple_value=value)
        self._write(step, summary=summary)

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write(event_pb2.Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def close(self) -> None:
        self._writer.close()
