"""Writes `metrics.jsonl` and `summary.json`."""

import json
import os
from pathlib import Path
from typing import Any

from stoker.events import Event, Scored, Sink, Started, Status, Stepped
from stoker.files import to_json
from stoker.runs.folder import Run


class Records(Sink):
    def __init__(self, run: Run, summary: dict[str, Any]) -> None:
        self._run, self._summary = run, summary
        run.write_summary(summary)
        self._lines = run.metrics_file.open("a", encoding="utf-8", newline="\n", buffering=1)

    def handle(self, event: Event) -> None:
        match event:
            case Started(step):
                self._lines.truncate(_length_up_to(self._run.metrics_file, step))
            case Stepped(step, loss, lr, grad_norm, applied):
                line = {"step": step, "split": "train", "loss": loss, "lr": lr, "grad_norm": grad_norm}
                self._lines.write(to_json(line if applied else line | {"skipped": True}) + "\n")
            case Scored(step, split, metrics):
                self._lines.write(to_json({"step": step, "split": split} | metrics) + "\n")
            case Status(fields):
                # A status precedes each checkpoint, whose lines must outlast a power cut as it does.
                os.fsync(self._lines.fileno())
                self._summary |= fields
                self._run.write_summary(self._summary)

    def close(self) -> None:
        self._lines.close()


def _length_up_to(path: Path, step: int) -> int:
    """The bytes that a run which resumes after this step will not write again."""
    length = 0
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                break
            if record["step"] > step or record["split"] == "test" or not line.endswith(b"\n"):
                break
            length += len(line)
    return length
