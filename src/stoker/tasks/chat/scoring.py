"""Scores answers that any tool wrote."""

from pathlib import Path
from typing import Any

from stoker.errors import DataError, InputError
from stoker.media.records import Records
from stoker.media.tables import plain_name
from stoker.spec import Source
from stoker.tasks.chat.rows import BadRow, format_of
from stoker.tasks.chat.store import conversations
from stoker.tasks.protocol import Metrics

ANSWER_KEYS = ("output", "prediction", "predicted", "response", "completion", "answer")


def score(truth: Path, predicted: Path, _keys: dict[str, Any]) -> Metrics:
    """Row for row, against each conversation's last answer."""
    records, expected = Records(Source(path=truth), "val", lambda names: bool(format_of(names, {}))), []
    for record, row in conversations(records, {}):
        if isinstance(row, BadRow):
            raise InputError(str(records.fault(record.number, row.cause, row.fix)))
        if row.text is not None:
            raise DataError(truth, "plain text has no answers to compare", "Give conversations")
        expected.append(next(one["content"] for one in reversed(row.messages) if one["role"] == "assistant"))

    answers = []
    records = Records(
        Source(path=predicted), "val", lambda names: bool(set(map(plain_name, names)) & set(ANSWER_KEYS))
    )
    for number, value, error in records:
        fields = {plain_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}
        answer = next((fields[key] for key in ANSWER_KEYS if key in fields), value)
        if not isinstance(answer, str | int | float):
            raise InputError(
                str(records.fault(number, error or "it has no answer", 'Write {"output": TEXT}'))
            )
        answers.append(str(answer))
    if len(answers) != len(expected) or not expected:
        raise InputError(
            f"{truth} has {len(expected):,} rows and {predicted} has {len(answers):,}. Give one answer a row."
        )
    matches = sum(one.split() == other.split() for one, other in zip(expected, answers, strict=True))
    return {"exact_match": matches / len(expected), "samples": len(expected)}
