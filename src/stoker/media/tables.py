"""Reads delimited text as people and spreadsheets save it."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import DataError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50


class Column(NamedTuple):
    key: str | None  # the spec's key that names this column, if there is one
    names: Sequence[str]  # what it is usually called; the first is the plainest


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows its delimiters
    is_quoted: bool


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def find_columns(header: Sequence[str], columns: Mapping[str, Column], file: object) -> dict[str, int] | None:
    """Each wanted column's position, or None if this is not a header that has them all."""
    found = {
        role: [
            position
            for position, cell in enumerate(header)
            if plain_name(cell) in map(plain_name, column.names)
        ]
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
    """These columns of a table whose cells are single words or lines."""
    header = find_header(path, lambda names: bool(find_columns(names, columns, path)))
    if header is None:
        raise missing_columns(path, first_line(path), columns)
    positions = find_columns(header.names, columns, path) or {}
    for line, cells in rows_below(header, path, skipinitialspace=True):
        row = {role: cells[position].strip() for role, position in positions.items()}
        if any("\n" in cell or "\r" in cell for cell in row.values()):
            raise DataError(path, "a cell runs on into the next line", "Close its quotes", line)
        if any(row.values()):
            yield Row(line, row)


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> Header | None:
    """The header's line also settles the delimiter."""
    for number, line in enumerate(islice(text_lines(path), HEADER_WITHIN_LINES), 1):
        line = line[: csv.field_size_limit()]
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(names := [cell.strip() for cell in cells]):
                return Header(
                    number, delimiter, names, is_spaced=f"{delimiter} " in line, is_quoted='"' in line
                )
    return None


def first_line(path: Path) -> str:
    return next((line.strip() for line in islice(text_lines(path), HEADER_WITHIN_LINES) if line.strip()), "")


def rows_below(header: Header, path: Path, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells, without blank rows."""
    reader = csv.reader(islice(text_lines(path), header.line, None), delimiter=header.delimiter, **dialect)
    line, width = header.line + 1, len(header.names)
    try:
        for cells in reader:
            bare = [cell.strip() for cell in cells]
            if any(bare[width:]):
                cause = f"{len(cells)} cells under a header of {width}"
                raise DataError(
                    path, cause, f"Put quotes around a cell that holds {header.delimiter!r}", line
                )
            # Files that were joined end to end repeat their header.
            if any(bare) and bare[:width] != header.names:
                yield line, cells[:width] + [""] * (width - len(cells))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(path, str(error), "Check the quotes from this line on", line) from None


def listed_path(cell: str, folder: Path) -> str:
    """A path from a table's cell, which may have been typed on Windows."""
    return str(folder / cell.replace("\\", "/"))
