"""Failures that are told in words. Any other exception is a bug and keeps its traceback."""

import difflib
import importlib
import signal
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

FAULTS_SHOWN = 20


class StokerError(Exception):
    exit_status = 1


class InputError(StokerError):
    """A mistake in what the user gave: a spec, a path, a data file."""

    exit_status = 2


class OutOfMemory(StokerError):
    """A plan did not fit. This smaller `layout` may, after a new start."""

    def __init__(self, message: str, layout: dict[str, Any]) -> None:
        super().__init__(message)
        self.layout = layout


class Stopped(BaseException):
    """A signal stopped the run, which is saved. Like Ctrl-C, it passes a sweep's `except Exception`."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@dataclass(frozen=True)
class Failure:
    """Why a process ended, in a form that travels to the others."""

    kind: Literal["death", "hang", "crash", "memory", "error", "input", "stop"]
    text: str
    detail: Any = None  # the layout to try next, or the stop's signal

    @classmethod
    def of(cls, error: BaseException, who: str) -> "Failure":
        match error:
            case OutOfMemory():
                return cls("memory", str(error), error.layout)
            case Stopped():
                return cls("stop", str(error), error.exit_status - 128)
            case KeyboardInterrupt():
                return cls("stop", "Interrupted.", signal.SIGINT)
            case StokerError():
                return cls("input" if isinstance(error, InputError) else "error", str(error))
        cause = f"{who} failed with {type(error).__name__}: {error}"
        return cls("crash", f"{cause}\n{''.join(traceback.format_exception(error))}".rstrip())

    def error(self) -> StokerError | Stopped:
        match self.kind:
            case "memory":
                return OutOfMemory(self.text, self.detail)
            case "stop":
                return Stopped(self.text, self.detail)
        return InputError(self.text) if self.kind == "input" else StokerError(self.text)


@dataclass(frozen=True)
class Fault:
    """Something wrong with one file, or one line of it."""

    file: str
    cause: str
    fix: str
    line: int | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{place}: {self.cause}. {self.fix}."


class DataError(InputError):
    """A fault that leaves a whole file or folder unusable."""

    def __init__(self, file: object, cause: str, fix: str, line: int | None = None) -> None:
        self.fault = Fault(str(file), cause, fix, line)
        super().__init__(str(self.fault))


def list_faults(faults: Sequence[Fault]) -> str:
    lines = [f"  {fault}" for fault in faults[:FAULTS_SHOWN]]
    if len(faults) > FAULTS_SHOWN:
        lines.append(f"  ... and {len(faults) - FAULTS_SHOWN} more; `stoker check` lists them all.")
    return "\n".join(lines)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(str(error.name), extra) from error


def missing_extra(package: str, extra: str) -> InputError:
    return InputError(f'This needs the package {package}. In stoker\'s folder, run: pip install ".[{extra}]"')
