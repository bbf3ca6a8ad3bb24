"""One source's tokens, made once and kept in the cache."""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from stoker.errors import DataError, Fault
from stoker.files import write_folder
from stoker.media.cache import Cache
from stoker.media.records import Record, Records
from stoker.tasks.chat.labels import Example, Labeller
from stoker.tasks.chat.rows import BadRow, Conversation, parse

VERSION = 1  # of how rows become tokens
ROWS_AT_A_TIME = 512
# Of each example: where it lies; its row; digests of it, and of its row's first prompt.
INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("labels", "<i4"),
        ("row", "<i8"),
        ("digest", "<u8"),
        ("group", "<u8"),
    ]
)
ARRAYS = {"tokens": np.dtype("<i4"), "trained": np.dtype(bool), "index": INDEX}


def conversations(
    records: Records, columns: Mapping[str, str], needs_answer: bool = True
) -> Iterator[tuple[Record, Conversation | BadRow]]:
    """A file that begins in a format that cannot be used is refused as a whole."""
    has_good_rows = False
    for record in records:
        try:
            if record.error:
                raise BadRow(record.error)
            conversation = parse(record.value, columns, needs_answer)
        except BadRow as error:
            if error.spoils_the_file and not has_good_rows:
                fault = records.fault(record.number, error.cause, error.fix)
                raise DataError(fault.file, fault.cause, fault.fix, fault.line) from None
            yield record, error
        else:
            has_good_rows = True
            yield record, conversation


class TokenStore:
    """`rows` are the positions of those to use, or None for all. `recipe` is what else shapes the tokens."""

    tokens: np.ndarray
    trained: np.ndarray
    index: np.ndarray

    def __init__(
        self,
        records: Records,
        rows: Collection[int] | None,
        columns: Mapping[str, str],
        labeller: Labeller,
        recipe: str,
        cache: Cache,
    ) -> None:
        self.name, self.has_lines = records.name, records.has_lines
        key = json.dumps([VERSION, records.version(), rows and sorted(rows), rows is None, columns, recipe])
        with cache.entry(f"chat-{xxhash.xxh3_128_hexdigest(key.encode())}") as folder:
            if not (is_known := _is_whole(folder)):
                with write_folder(folder) as draft:
                    _write(draft, records, rows, columns, labeller)
            is_kept = is_known or cache.reserve(0)
            for name, dtype in ARRAYS.items():
                is_mapped = is_kept and (folder / name).stat().st_size
                array = (
                    np.memmap(folder / name, dtype, "r") if is_mapped else np.fromfile(folder / name, dtype)
                )
                setattr(self, name, np.asarray(array))
            notes = json.loads((folder / "notes.json").read_text(encoding="utf-8"))
            if not is_kept:
                shutil.rmtree(folder)
                folder.mkdir()
        self.faults: list[Fault] = [records.fault(*fault) for fault in notes["faults"]]
        self.counts: Counter[str] = Counter(notes["counts"])

    def example(self, position: int) -> Example:
        entry = self.index[position]
        span = slice(entry["start"], entry["start"] + entry["length"])
        return Example(self.tokens[span], self.trained[span])

    def place(self, position: int) -> str:
        return f"{self.name}, {'line' if self.has_lines else 'row'} {self.index[position]['row']}"


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "notes.json").read_text(encoding="utf-8"))["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _digest(example: Example, length: int | None = None) -> int:
    return xxhash.xxh3_64_intdigest(example.tokens[:length].tobytes() + example.trained[:length].tobytes())


def _write(
    folder: Path,
    records: Records,
    rows: Collection[int] | None,
    columns: Mapping[str, str],
    labeller: Labeller,
) -> None:
    labeller.counts.clear()
    parsed = (
        row
        for position, row in enumerate(conversations(records, columns))
        if rows is None or position in rows
    )
    faults, start = [], 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "trained").open("wb") as trained,
        (folder / "index").open("wb") as index,
    ):
        while chunk := list(islice(parsed, ROWS_AT_A_TIME)):
            labelled = iter(labeller.label([row for _, row in chunk if isinstance(row, Conversation)]))
            entries = []
            for record, row in chunk:
                examples = next(labelled) if isinstance(row, Conversation) else row
                if isinstance(examples, BadRow):
                    faults.append((record.number, examples.cause, examples.fix))
                    continue
                # Rows with one prompt are one question, whatever their answers. A text has no prompt.
                prompt = int(examples[0].trained.argmax()) if row.text is None else None  # type: ignore[union-attr]
                for example in examples:
                    length, labels = len(example.tokens), int(example.trained.sum())
                    entries.append(
                        (start, length, labels, record.number, _digest(example), _digest(examples[0], prompt))
                    )
                    tokens.write(example.tokens.tobytes())
                    trained.write(example.trained.tobytes())
                    start += length
            index.write(np.array(entries, INDEX).tobytes())
    sizes = {name: (folder / name).stat().st_size for name in ARRAYS}
    notes = {"faults": faults, "counts": labeller.counts, "sizes": sizes}
    (folder / "notes.json").write_text(json.dumps(notes), encoding="utf-8")
