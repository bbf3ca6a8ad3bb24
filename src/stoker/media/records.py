"""Reads rows of named values from JSON Lines, JSON, CSV, Parquet and the Hub."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import DataError, Fault
from stoker.files import checksum
from stoker.media import arrow, tables
from stoker.media.encoded import is_clutter
from stoker.spec import Source

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
MAX_CELL = 1 << 24
MAX_DOCUMENT_BYTES = 2 << 30
FORMS = "Give a JSONL, JSON, CSV or Parquet file"
SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    number: int  # its line, or its row where there are no lines
    value: Any
    error: str | None = None


class Records:
    """`is_header` tells a table's header from a title above it."""

    def __init__(self, source: Source, role: str, is_header: Callable[[list[str]], bool]) -> None:
        self.name, self._path, self._is_header = str(source), source.path or Path(), is_header
        if (path := source.path) and not path.exists():
            fix = f"Check data.{role}; a Hub data set goes in data.{role}.hub"
            raise DataError(path, "no such file or folder", fix)
        self.table = arrow.open_table(source, role)
        self.has_lines = self.table is None
        self.columns = [] if self.table is None else list(self.table.features)  # those of a table to read
        if self.has_lines and self._path.is_dir():
            names = sorted(file.name for file in self._path.iterdir() if not is_clutter(file.name))
            raise DataError(path, f"a folder ({', '.join(names[:5]) or 'empty'})", FORMS)
        if self.has_lines and self._path.suffix.lower() not in (*JSON_SUFFIXES, *TABLE_SUFFIXES):
            raise DataError(path, "not a kind of file that holds rows", FORMS)

    def version(self) -> str:
        """Changes with the content."""
        if self.table is not None:
            return self.table.version
        try:
            return self._path.suffix + checksum(self._path)
        except OSError as error:
            raise DataError(self._path, str(error.strerror).lower(), "Make it readable") from None

    def fault(self, number: int, cause: str, fix: str) -> Fault:
        if self.has_lines:
            return Fault(self.name, cause, fix, number)
        return Fault(f"{self.name}, row {number}", cause, fix)

    def __iter__(self) -> Iterator[Record]:
        if self.table is not None:
            rows = self.table.rows(self.columns)
            return (
                Record(number, {key: _without_gaps(cell) for key, cell in row.items()})
                for number, row in enumerate(rows, 1)
            )
        if self._path.suffix.lower() in TABLE_SUFFIXES:
            return self._table_rows()
        return self._lines() if self._is_json_lines() else self._document()

    def _is_json_lines(self) -> bool:
        """Either form is found under either suffix."""
        top = list(islice(filter(str.strip, tables.text_lines(self._path)), 2))
        if not top or self._path.suffix.lower() != ".json":
            return not top or not re.fullmatch(r"\[?\s*\{?", top[0].strip())
        with suppress(ValueError, RecursionError):
            return len(top) == 2 and json.loads(top[0]) is not None
        return False

    def _lines(self) -> Iterator[Record]:
        for number, line in enumerate(tables.text_lines(self._path), 1):
            # Files that were joined end to end may each have a byte-order mark.
            if line := line.strip().removeprefix("\ufeff"):
                try:
                    yield Record(number, json.loads(line))
                except (ValueError, RecursionError) as error:
                    yield Record(number, None, _invalid(error))

    def _document(self) -> Iterator[Record]:
        """The items of an array, or objects one after another, each with the line that it starts on."""
        if self._path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise DataError(
                self._path, f"a JSON file is at most {MAX_DOCUMENT_BYTES >> 30} GB", "Save it as JSONL"
            )
        text, decoder = "".join(tables.text_lines(self._path)), json.JSONDecoder()

        def skip(position: int, mark: str = "") -> int:
            position = SPACE.match(text, position).end()  # type: ignore[union-attr]
            return skip(position + 1) if mark and text.startswith(mark, position) else position

        is_array = text.startswith("[", skip(0))
        position, line, counted = skip(0, "["), 1, 0
        while position < len(text) and text[position] != "]":
            line, counted = line + text.count("\n", counted, position), position
            try:
                value, end = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                raise DataError(
                    self._path, _invalid(error), "Mend it", getattr(error, "lineno", line)
                ) from None
            yield Record(line, value)
            position = skip(end, ",")
        if text[position:].strip() != "]" * is_array:
            cause = "it has text after its array" if position < len(text) else "its array is cut short"
            raise DataError(self._path, cause, "Mend it", line + text.count("\n", counted, position))

    def _table_rows(self) -> Iterator[Record]:
        path = self._path
        header = tables.find_header(path, self._is_header)
        # Without a known header, the first of several columns tells the user what was found.
        header = header or tables.find_header(path, lambda names: len(list(filter(None, names))) > 1)
        if (header := header or tables.find_header(path, any)) is None:
            return
        names = [tables.plain_name(name) for name in header.names if name]
        if twice := {name for name in names if names.count(name) > 1}:
            raise DataError(path, f"two columns are called {min(twice)}", "Keep one", header.line)
        # Common Voice does not quote, and its sentences may open a quotation that they never close.
        is_unquoted = header.delimiter == "\t" and {"path", "sentence"} <= set(names) and not header.is_quoted
        quoting = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
        limit = csv.field_size_limit(MAX_CELL)
        try:
            for line, cells in tables.rows_below(
                header, path, strict=True, quoting=quoting, skipinitialspace=header.is_spaced
            ):
                texts = (re.sub(r"\r\n?", "\n", cell) for cell in cells)
                yield Record(line, dict(zip(header.names, texts, strict=True)))
        finally:
            csv.field_size_limit(limit)


def _without_gaps(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_gaps(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}"
    return "not valid JSON: it is nested too deeply, or a number is too long"
