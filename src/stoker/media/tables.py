"""Reads delimited text as people and spreadsheets save it."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from stoker.errors import DataError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50


class Column(NamedTuple):
    key: str | None  # the spec's key that names this column, if there is one
    names: Sequence[str]  # what it is usually called; the first is the plainest


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def find_columns(header: Sequence[str], columns: Mapping[str, Column], file: object) -> dict[str, int] | None:
    """Each wanted column's position, or None if this is not a header that has them all."""
    found = {
        role: [position for position, cell in enumerate(header) if _plain(cell) in map(_plain, column.names)]
        for role, column in columns.items()
    }
    if not all(found.values()):
        return None
    for role, positions in found.items():
        if len(positions) > 1:
            names, key = " and ".join(header[position].strip() for position in positions), columns[role].key
            raise DataError(
                file, f"columns {names} could each be the {role}", f"Choose with {key}" if key else "Keep one"
            )
    return {role: positions[0] for role, positions in found.items()}


def missing_columns(file: object, seen: str, columns: Mapping[str, Column]) -> DataError:
    wanted = " and ".join(column.names[0] for column in columns.values())
    keys = " and ".join(column.key for column in columns.values() if column.key)
    fix = "Add such a header" + (f", or name your columns with {keys}" if keys else "")
    return DataError(file, f"no header with the columns {wanted} (found: {seen[:200] or 'nothing'})", fix)


def text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError:
        raise DataError(path, "not UTF-8 text", 'Save it as UTF-8 (in Excel, "CSV UTF-8")') from None
    except OSError as error:
        raise DataError(path, str(error.strerror).lower(), "Check the path") from None


def read_table(path: Path, columns: Mapping[str, Column]) -> Iterator[Row]:
    """The rows below the header, without blank ones. The header's line also settles the delimiter."""
    header_line, delimiter, header, positions = _find_header(path, columns)
    reader = csv.reader(
        islice(text_lines(path), header_line, None), delimiter=delimiter, skipinitialspace=True
    )
    line = header_line + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                cause = f"{len(cells)} cells under a header of {len(header)}"
                raise DataError(path, cause, f"Put quotes around a cell that holds {delimiter!r}", line)
            cells += [""] * (len(header) - len(cells))
            row = {role: cells[position] for role, position in positions.items()}
            if any("\n" in cell or "\r" in cell for cell in row.values()):
                raise DataError(path, "a cell runs on into the next line", "Close its quotes", line)
            # Files that were joined end to end repeat their header.
            if any(row.values()) and cells[: len(header)] != header:
                yield Row(line, row)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(path, str(error), "Check the quotes from this line on", line) from None


def _find_header(path: Path, columns: Mapping[str, Column]) -> tuple[int, str, list[str], dict[str, int]]:
    top = [line[: csv.field_size_limit()] for line in islice(text_lines(path), HEADER_WITHIN_LINES)]
    for number, line in enumerate(top, 1):
        for delimiter in DELIMITERS:
            header = [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if positions := find_columns(header, columns, path):
                return number, delimiter, header, positions
    raise missing_columns(path, next((line.strip() for line in top if line.strip()), ""), columns)


def listed_path(cell: str, folder: Path) -> str:
    """A path from a table's cell, which may have been typed on Windows."""
    return str(folder / cell.replace("\\", "/"))
