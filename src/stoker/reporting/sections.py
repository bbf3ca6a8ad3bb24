"""The tables and examples of a report."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker import printing, wording
from stoker.reporting.record import Record

MOST_CLASSES_IN_MATRIX, MOST_ROWS = 24, 200
MOST_CONFUSIONS = 15
Table = list[list[Any]]


def time_spent(record: Record) -> list[tuple[str, str, float]]:
    """Each part's name, duration and share."""
    summary = record.summary
    if not summary.get("step_seconds"):
        return []
    parts = {
        "computing steps": summary["step_seconds"] - summary["data_seconds"],
        "waiting on data": summary["data_seconds"],
        "validating": summary["validation_seconds"],
        "waiting on saves": summary["checkpoint_seconds"],
    }
    parts["other"] = max(0, summary["seconds"] - sum(parts.values()))
    return [
        (name, wording.duration(seconds), seconds / sum(parts.values())) for name, seconds in parts.items()
    ]


def facts(record: Record) -> dict[str, str]:
    summary, hardware = record.summary, record.summary["hardware"]
    processes = f" x {hardware['processes']}" * (hardware["processes"] > 1)
    return {
        "task": summary["task"],
        "model": f"{record.settings['model.name']}, {summary['parameters']:,} parameters",
        "data": ", ".join(f"{own['samples']:,} {name}" for name, own in summary["data"].items()),
        "device": f"{hardware['device']}{processes}, {hardware['precision']}",
        "time": wording.duration(summary.get("seconds", 0)),
        "speed": f"{summary.get('samples_per_second') or 0:,.1f} samples/s",
        "memory": wording.gigabytes(summary.get("peak_memory_bytes", 0)),
    }


def tables(record: Record) -> dict[str, Table]:
    scores = record.scores
    found = {"Scores": [["metric", "best model"], *printing.plain_rows(scores)]} if len(scores) > 1 else {}
    found |= {title: rows[: MOST_ROWS + 1] for title, rows in printing.detail_tables(scores).items()}
    if (
        len(names := list(scores.get("per_class", ()))) > MOST_CLASSES_IN_MATRIX
        and "confusion_matrix" in scores
    ):
        wrong = np.array(scores["confusion_matrix"])
        np.fill_diagonal(wrong, 0)
        places = zip(*np.unravel_index(np.argsort(-wrong, None)[:MOST_CONFUSIONS], wrong.shape), strict=True)
        rows = [
            [f"{names[true]} as {names[guess]}", f"{wrong[true, guess]:,}"]
            for true, guess in places
            if wrong[true, guess]
        ]
        found["Commonest confusions"] = [["taken", "count"], *rows]
    return found


def confusion(record: Record) -> list[tuple[str, list[tuple[str, float]]]]:
    """For each true class: the count of each guess, and its share of the row."""
    names, matrix = list(record.scores.get("per_class", ())), record.scores.get("confusion_matrix")
    if not matrix or len(names) > MOST_CLASSES_IN_MATRIX:
        return []
    return [
        (
            name,
            [
                (f"{count:,}" if count < 10_000 else f"{count / sum(row):.0%}", count / max(1, sum(row)))
                for count in row
            ],
        )
        for name, row in zip(names, matrix, strict=True)
    ]


def generations(record: Record) -> Table:
    before = {own["input"]: own["output"] for own in record.summary.get("untuned", {}).get("generations", ())}
    return [
        [own["input"], own["expected"], before.get(own["input"], ""), own["output"]]
        for own in record.scores.get("generations", ())
    ]


def word_differences(record: Record) -> list[tuple[str, list[tuple[str, str]]]]:
    """Each clip's stretches of words, with "[-" for missed ones and "{+" for added ones."""
    return [
        (
            clip["input"],
            [
                (part[:2], part[2:-2]) if number % 2 else ("", part)
                for number, part in enumerate(re.split(r"(\[-.*?-\]|\{\+.*?\+\})", clip["output"]))
            ],
        )
        for clip in record.scores.get("worst", ())
    ]


def differing_settings(records: Sequence[Record]) -> Table:
    keys = dict.fromkeys(key for record in records for key in record.settings)
    rows = [[key, *(_setting(record.settings.get(key)) for record in records)] for key in keys]
    rows += [
        [f"run: {key}", *(str(record.summary[part].get(key)) for record in records)]
        for part in ("hardware", "layout")
        for key in records[0].summary[part]
        if key not in ("system", "memory_bytes")
    ]
    return [row for row in rows if len(set(row[1:])) > 1]


def _setting(value: Any) -> str:
    return "" if value is None or value == {} else str(value)
