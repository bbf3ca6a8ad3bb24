"""Scores predictions that any tool wrote."""

import filecmp
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.errors import DataError, Fault, InputError, list_faults
from stoker.media.tables import Column, listed_path, read_table, text_lines
from stoker.spec import Source
from stoker.tasks.classify.labels import UNKNOWN, class_ids, find_classes
from stoker.tasks.classify.metrics import class_metrics
from stoker.tasks.classify.sources import IMAGE_NAMES, LABEL_NAMES, list_source, table_columns
from stoker.tasks.protocol import Metrics

COLUMNS = {
    "image": Column(None, (*IMAGE_NAMES, "input")),
    "label": Column(None, (*LABEL_NAMES, "prediction", "predicted")),
}


def score(truth: Path, predicted: Path, _keys: dict[str, Any]) -> Metrics:
    listing = list_source(Source(path=truth), "val", table_columns())
    names = [Path(listing.images.name(row)) for row in range(len(listing.labels))]
    # A prediction may name an image by any ending of its path that no other image has.
    rows_of = defaultdict(list)
    for row, name in enumerate(names):
        for start in range(len(name.parts)):
            rows_of[name.parts[start:]].append(row)

    guesses: dict[int, str] = {}
    faults = list(listing.faults)
    for line, image, label in _read_predictions(predicted):
        parts = Path(listed_path(image, Path())).parts
        rows = next((rows_of[parts[start:]] for start in range(len(parts)) if parts[start:] in rows_of), [])
        if len({names[row] for row in rows}) != 1:
            cause = f"{image} matches {len(rows)} images of {truth}"
            faults.append(Fault(str(predicted), cause, "Give the path of exactly one", line))
        elif (
            Path(*parts).is_file()
            and names[rows[0]].is_file()
            and not filecmp.cmp(Path(*parts), names[rows[0]], shallow=False)
        ):
            faults.append(
                Fault(
                    str(predicted), f"{image} is not {names[rows[0]]}", "Check which split is the truth", line
                )
            )
        elif any(guesses.setdefault(row, label) != label for row in rows):
            faults.append(Fault(str(predicted), f"{image} already has another prediction", "Keep one", line))
    faults += [
        Fault(str(name), "it has no prediction", f"Add one to {predicted}")
        for row, name in enumerate(names)
        if row not in guesses
    ]
    faults += [
        listing.images.fault(row, "it has no label") for row, label in enumerate(listing.labels) if not label
    ]
    if faults:
        raise InputError(f"The predictions and the truth do not pair up:\n{list_faults(faults)}")

    labels = [guesses[row] for row in range(len(names))]
    classes = find_classes([listing], str(truth))
    extra = {
        label for label, index in zip(labels, class_ids(labels, classes), strict=True) if index == UNKNOWN
    }
    if extra == set(labels):
        raise DataError(
            predicted, f"no label is one of the truth's classes, such as {classes[0]}", "Write class names"
        )
    classes += sorted(extra)
    return class_metrics(class_ids(listing.labels, classes), class_ids(labels, classes), classes)


def _read_predictions(path: Path) -> Iterator[tuple[int, str, str]]:
    if path.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        for line, cells in read_table(path, COLUMNS):
            if not cells["label"]:
                raise DataError(path, "the row has no label", "Fill it in", line)
            yield line, cells["image"], cells["label"]
        return
    for line, text in enumerate(text_lines(path), 1):
        if text.strip():
            try:
                record = json.loads(text)
                yield line, str(record["input"]), str(record["label"])
            except (ValueError, KeyError, TypeError, RecursionError):
                raise DataError(
                    path, "not a prediction", 'Write {"input": PATH, "label": CLASS}', line
                ) from None
