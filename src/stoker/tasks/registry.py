"""The tasks by name. A task's spec loads without torch, so a misspelt key is told at once."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from stoker.errors import InputError, import_extra, suggest

if TYPE_CHECKING:
    from stoker.spec import Spec
    from stoker.tasks.protocol import Task

TASKS = {
    "classify": ("stoker.tasks.classify.spec:ClassifySpec", "stoker.tasks.classify.task:Classify"),
    "segment": ("stoker.tasks.segment.spec:SegmentSpec", "stoker.tasks.segment.task:Segment"),
    "chat": ("stoker.tasks.chat.spec:ChatSpec", "stoker.tasks.chat.task:Chat"),
    "transcribe": ("stoker.tasks.transcribe.spec:TranscribeSpec", "stoker.tasks.transcribe.task:Transcribe"),
}


def spec_type(name: str) -> "type[Spec]":
    return resolve_name(_entry(name)[0])


def task_type(name: str) -> "type[Task]":
    module, _, attribute = _entry(name)[1].partition(":")
    return getattr(import_extra(module, name), attribute)


def _entry(name: str) -> tuple[str, str]:
    if name not in TASKS:
        raise InputError(f"There is no task {name}. The tasks are: {', '.join(TASKS)}.{suggest(name, TASKS)}")
    return TASKS[name]
