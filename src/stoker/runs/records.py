"""Writes `metrics.jsonl` and `summary.json`."""

import json
import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stoker.errors import Failure, InputError
from stoker.events import Event, Note, Scored, Sink, Started, Status, Stepped
from stoker.files import to_json
from stoker.runs.display import LogFile
from stoker.runs.folder import Run


class Records(Sink):
    def __init__(self, run: Run, summary: dict[str, Any]) -> None:
        self._run, self._summary = run, summary
        run.write_summary(summary)
        self._lines = run.metrics_file.open("a", encoding="utf-8", newline="\n", buffering=1)

    def handle(self, event: Event) -> None:
        match event:
            case Started(step, owes_validation=owes_validation):
                self._lines.truncate(_length_up_to(self._run.metrics_file, step, owes_validation))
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


def failure_fields(failure: Failure) -> dict[str, Any]:
    if failure.kind == "stop":
        return {"status": "stopped"}
    layout = {"shrunk_to": failure.detail} if failure.kind == "memory" else {}
    return {"status": "failed", "error": failure.text.partition("\n")[0]} | layout


def record_failure(run: Run, failure: Failure) -> None:
    """For a run whose own processes could not, or blamed only the loss of a neighbour."""
    with suppress(OSError, InputError):
        if failure.kind != "input" and (summary := run.summary)["status"] != "finished":
            run.write_summary(summary | failure_fields(failure))
            with closing(LogFile("", run.log_file)) as log:
                log.handle(Note(failure.text, warning=True))


def _length_up_to(path: Path, step: int, owes_validation: bool) -> int:
    """The bytes that a run which resumes after this step will not write again."""
    length = 0
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                break
            if (
                record["step"] + (owes_validation and record["split"] == "val") > step
                or record["split"] == "test"
                or not line.endswith(b"\n")
            ):
                break
            length += len(line)
    return length
