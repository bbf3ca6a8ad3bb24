"""Opens Parquet files and Hub data sets as memory-mapped tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker.errors import DataError, Fault, import_extra
from stoker.media.encoded import BadFile, Encoded, file_stamp, is_clutter, read_file
from stoker.media.tables import listed_path
from stoker.spec import Source

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}


@contextmanager
def _datasets(source: Source, fix: str) -> Iterator[ModuleType]:
    datasets = import_extra("datasets", "datasets")
    try:
        yield datasets
    except Exception as error:  # network, Hub and Arrow errors share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise DataError(source, f"cannot be loaded: {cause}", fix) from None


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") and not is_clutter(path.name)


def open_parquet(source: Source, files: list[Path]) -> Any:
    splits = {file.stem.lower().partition("-")[0] for file in files} & SPLIT_NAMES
    if len(splits) > 1:
        cause = f"holds Parquet files of several splits ({', '.join(sorted(splits))})"
        raise DataError(source, cause, "List the files of one split")
    with _datasets(source, "Check that it is whole, and Parquet") as datasets:
        return datasets.Dataset.from_parquet([str(file) for file in files])


def open_hub(source: Source, role: str) -> Any:
    with _datasets(source, "Check its name, config and split, your network, and `hf auth login`") as datasets:
        return datasets.load_dataset(source.hub, source.config, split=source.split or HUB_SPLITS[role])


def table_version(table: Any) -> str:
    return f"{table._fingerprint} {[file_stamp(file['filename']) for file in table.cache_files]}"


class EncodedColumn(Encoded):
    """Cells that hold a file's bytes, its path from `folder`, or the Hub's pair of both."""

    def __init__(self, table: Any, column: str, name: str, folder: Path) -> None:
        self._table = table.select_columns([column]).with_format("arrow")
        self._name, self._folder = name, folder
        self._version = table_version(table)

    def __len__(self) -> int:
        return len(self._table)

    def name(self, index: int) -> str:
        return f"{self._name}, row {index + 1}"

    def read(self, index: int) -> bytes:
        cell = self._cell(index)
        if not cell.is_valid:
            raise BadFile("the cell is empty")
        value = cell.as_py()
        if isinstance(value, str):
            return read_file(listed_path(value, self._folder))
        if not isinstance(value, bytes):
            raise BadFile(f"the cell holds {cell.type}, not a file's bytes or path")
        return value

    def stamp(self, index: int) -> str:
        cell = self._cell(index)
        is_path = cell.is_valid and "string" in str(cell.type)
        return file_stamp(listed_path(str(cell), self._folder)) if is_path else f"{self._version} {index}"

    def fault(self, index: int, cause: str) -> Fault:
        return Fault(self.name(index), cause, "Mend or remove that row")

    def _cell(self, index: int) -> Any:
        cell = self._table.data.column(0)[int(index)]
        if cell.is_valid and hasattr(cell, "keys") and {"bytes", "path"} <= set(cell.keys()):
            return cell["bytes"] if cell["bytes"].is_valid else cell["path"]
        return cell
