"""Scores the masks that any tool wrote."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from stoker.errors import DataError, InputError, list_faults
from stoker.hardware import core_count
from stoker.media.encoded import BadFile, Encoded
from stoker.media.tables import text_lines
from stoker.spec_loader import load_spec
from stoker.tasks.protocol import Metrics
from stoker.tasks.segment.classes import ClassMap, settle, shown_values
from stoker.tasks.segment.masks import Contents, ReadMask
from stoker.tasks.segment.metrics import confusion, pixel_metrics
from stoker.tasks.segment.painting import goes_by_position
from stoker.tasks.segment.polygons import NAME_FILES, Yolo
from stoker.tasks.segment.sources import Listing, list_source
from stoker.tasks.segment.spec import SegmentData
from stoker.tasks.segment.splits import size_mismatch


def score(truth: Path, predicted: Path, keys: dict[str, Any]) -> Metrics:
    """Masks are read twice, first for their values, so that memory stays flat."""
    names = predicted / NAME_FILES[0]
    predicted = predicted / "masks" if (predicted / "overlays").is_dir() else predicted
    for path in (path for path in (truth, predicted) if not path.exists()):
        raise DataError(path, "no such file or folder", "Check the path")
    if truth.resolve() == predicted.resolve() and truth.is_dir():
        raise DataError(predicted, "the truth and the predictions are one folder", "Give two")
    data = cast(SegmentData, load_spec("segment", keys | {"data.train": predicted}).data)
    listing = list_source(data.train[0], truth.resolve(), "train", data)
    if listing.faults:
        raise InputError(f"Some predictions have no truth:\n{list_faults(listing.faults)}")
    if listing.unpaired:
        raise DataError(listing.unpaired[0], f"it has no prediction in {predicted}", "Add one, or remove it")
    if listing.is_drawn and names.is_file():
        listing.names = names, [line.strip() for line in text_lines(names)]
    rows = range(len(listing.images))
    with ThreadPoolExecutor(core_count()) as pool:
        guesses = list(pool.map(lambda row: _read(listing.images, row, False)[1], rows))
        if isinstance(listing.masks, Yolo):
            listing.masks.sizes[:] = [guess.size for guess in guesses]
        truths = list(pool.map(lambda row: _read(listing.masks, row, listing.is_drawn)[1], rows))
        classes, guessed = _class_maps(data, truths, guesses, listing, truth)

        def compare(row: int) -> np.ndarray:
            if cause := size_mismatch(guesses[row], truths[row].size, listing.masks.name(row)):
                raise DataError(listing.images.name(row), cause, "Predict at the truth's size")
            true = _classes(listing.masks, row, listing.is_drawn, classes)
            return confusion(true, _classes(listing.images, row, False, guessed), len(classes.names)).numpy()

        matrix = sum(pool.map(compare, rows))
    return pixel_metrics(np.asarray(matrix), classes.names, len(rows))


def _class_maps(
    data: SegmentData, truths: list[Contents], guesses: list[Contents], listing: Listing, place: Path
) -> tuple[ClassMap, ClassMap]:
    """Of the truth and of the predictions, which may write the same classes otherwise."""
    is_open = data.classes is None
    settle(data, truths, listing, place)
    values = {value for guess in guesses for value in shown_values(guess, data)}
    classes, theirs = ClassMap(data), data.model_copy(deep=True)
    if (listing.is_drawn and goes_by_position(classes)) or (data.binary and values <= {"0", "1"}):
        theirs.binary = False
        theirs.classes = {name: [str(number)] for number, name in enumerate(classes.names)}
    elif len(classes.names) == 2 and values == {"0", "255"} and "255" not in (data.ignore_index or []):
        theirs.classes = {name: own + ["255"] * (own == ["1"]) for name, own in classes.values.items()}
    elif is_open and not data.binary:
        # A class may be predicted that the truth never shows.
        known = {value for own in classes.values.values() for value in own} | set(data.ignore_index or [])
        is_alike = {value.isdecimal() for value in values} <= {value.isdecimal() for value in known}
        if is_alike and len(extra := sorted(values - known)) <= len(known):
            data.classes = theirs.classes = classes.values | {value: [value] for value in extra}
    return ClassMap(data), ClassMap(theirs)


def _read(files: Encoded, row: int, is_drawn: bool) -> tuple[np.ndarray, Contents]:
    try:
        codes, contents = ReadMask(is_drawn)(files.read(row))
    except BadFile as error:
        raise DataError(files.name(row), str(error), "Replace it") from None
    return codes, contents


def _classes(files: Encoded, row: int, is_drawn: bool, classes: ClassMap) -> torch.Tensor:
    codes, contents = _read(files, row, is_drawn)
    try:
        return torch.from_numpy(classes.table(contents).take(codes))
    except BadFile as error:
        raise DataError(files.name(row), str(error), "Check data.classes and data.ignore_index") from None
