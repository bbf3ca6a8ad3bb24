"""Writes reports: into a run as it trains, or on request."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stoker.errors import InputError
from stoker.events import Event, Exhibited, Scored, Sink, Status
from stoker.files import to_json, write_text
from stoker.reporting import page
from stoker.reporting.history import History
from stoker.reporting.record import Record
from stoker.runs.folder import Run

MOST_RUNS = 8  # as many as there are colours


class Report(Sink):
    """It must come after the sink that writes the records."""

    def __init__(self, run: Run, warn: Callable[[str], None]) -> None:
        self._run, self._warn, self._is_stale, self._has_failed = run, warn, False, False
        self._history: History | None = None

    def handle(self, event: Event) -> None:
        try:
            self._refresh(event)
        except Exception as error:  # no page is worth a run
            if not self._has_failed:
                self._warn(f"{self._run.report_file.name} cannot be written, and training goes on: {error!r}")
            self._has_failed = True

    def _refresh(self, event: Event) -> None:
        match event:
            case Exhibited(scores, draw):
                write_text(self._run.exhibits_file, to_json({"scores": scores, "pictures": draw()}))
            case Scored():
                self._is_stale = True
            case Status(fields) if "status" in fields or (self._is_stale and "best" in fields):
                self._history, self._is_stale = self._history or History(self._run.metrics_file), False
                record = Record.read(self._run, self._run.path.name, self._history)
                write_text(self._run.report_file, page.render([record]))


def write_report(runs: Sequence[Run], out: Path) -> None:
    if not 1 <= len(runs) <= MOST_RUNS:
        raise InputError(f"Give from 1 to {MOST_RUNS} runs.")
    if out.exists() and not (out.is_file() and _is_a_report(out)):
        raise InputError(f"{out} exists, and is no report. Choose another --out.")
    is_clear = len({run.path.name for run in runs}) == len(runs)
    try:
        text = page.render([Record.read(run, run.path.name if is_clear else str(run)) for run in runs])
    except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        names = " or ".join(map(str, runs))
        raise InputError(
            f"The records of {names} are damaged ({error!r}). Restore them from a copy."
        ) from None
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, text)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return page.MARK.encode() in file.read(1000)
