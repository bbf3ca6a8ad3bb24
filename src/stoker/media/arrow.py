"""Opens Parquet files and Hub data sets as tables: whole and mapped, or streamed shard by shard."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

from stoker.errors import DataError, Fault, import_extra
from stoker.media.encoded import BadFile, Encoded, file_stamp, is_clutter, read_file
from stoker.media.streaming import StreamedTable, Table, loading_explained
from stoker.media.tables import listed_path
from stoker.spec import Source

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
HUB_SPLITS = {"train": "train", "val": "validation", "test": "test"}
HUB_FIX = "Check its name, config and split, your network, and `hf auth login`"
ROWS_AT_A_TIME = 1024


def open_table(source: Source, role: str) -> Table | None:
    """None for a source that is neither Parquet nor on the Hub."""
    if source.path is None:
        return _open_hub(source, source.split or HUB_SPLITS[role])
    if not (
        files := sorted(filter(_is_parquet, source.path.iterdir() if source.path.is_dir() else [source.path]))
    ):
        if source.stream:
            raise DataError(source, "only Parquet can be streamed", f"Leave out data.{role}.stream")
        return None
    splits = {file.stem.lower().partition("-")[0] for file in files} & SPLIT_NAMES
    if len(splits) > 1:
        cause = f"holds Parquet files of several splits ({', '.join(sorted(splits))})"
        raise DataError(source, cause, "List the files of one split")
    datasets, paths = import_extra("datasets", "datasets"), list(map(str, files))
    with loading_explained(source, "Check that it is whole, and Parquet"):
        if source.stream:
            return StreamedTable(str(source), files[0].parent, paths)
        return MappedTable(str(source), files[0].parent, datasets.Dataset.from_parquet(paths))


def hub_manifest(source: Source, role: str) -> Path | None:
    """For a Hub data set of loose recordings: downloads it, and returns the table that lists them."""
    datasets, split = import_extra("datasets", "datasets"), source.split or HUB_SPLITS[role]
    with loading_explained(source, HUB_FIX):
        builder = datasets.load_dataset_builder(source.hub, source.config)
        if builder.name != "audiofolder":
            return None
        tables = [url for url in builder.config.data_files.get(split, []) if Path(url).stem == "metadata"]
        if len(tables) != 1:
            raise ValueError(f"it has no split {split} with one metadata file")
        commit, _, inner = tables[0].partition("@")[2].partition("/")
        below = f"{Path(inner).parent.as_posix()}/*".removeprefix("./")
        return Path(
            snapshot_download(str(source.hub), repo_type="dataset", revision=commit, allow_patterns=below),
            inner,
        )


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") and not is_clutter(path.name)


def _open_hub(source: Source, split: str) -> Table:
    datasets = import_extra("datasets", "datasets")
    with loading_explained(source, HUB_FIX):
        if not source.stream:
            return MappedTable(
                str(source), Path.cwd(), datasets.load_dataset(source.hub, source.config, split=split)
            )
        files = datasets.load_dataset_builder(source.hub, source.config).config.data_files
        if unknown := [name for name in split.split("+") if name not in files]:
            raise ValueError(f"it has no split {unknown[0]}, only {', '.join(files)}")
        urls = [str(url) for name in split.split("+") for url in files[name]]
        if not all(url.endswith(".parquet") for url in urls):
            raise ValueError("only Parquet can be streamed")
        return StreamedTable(str(source), Path.cwd(), urls)


class MappedTable(Table):
    def __init__(self, name: str, folder: Path, dataset: Any) -> None:
        self.name, self.folder, self.features, self._dataset = name, folder, dataset.features, dataset
        self.version = (
            f"{dataset._fingerprint} {[file_stamp(file['filename']) for file in dataset.cache_files]}"
        )

    def __len__(self) -> int:
        return len(self._dataset)

    def rows(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        for part in self._dataset.data.table.select(columns).to_batches(ROWS_AT_A_TIME):
            yield from part.to_pylist()

    def cell(self, column: str, row: int) -> Any:
        return self._dataset.data.column(column)[row]


class EncodedColumn(Encoded):
    """Cells that hold a file's bytes, its path from the table's folder, or the Hub's pair of both."""

    def __init__(self, table: Table, column: str) -> None:
        self._table, self._column = table, column

    def __len__(self) -> int:
        return len(self._table)

    def name(self, index: int) -> str:
        return f"{self._table.name}, row {index + 1}"

    def path(self, index: int) -> str:
        """The one that its cell names, or else its row's number."""
        value = self._table.cell(self._column, int(index)).as_py()
        path = value.get("path") if isinstance(value, dict) else value
        return path if isinstance(path, str) else str(index + 1)

    def read(self, index: int) -> bytes:
        cell = self._cell(index)
        if not cell.is_valid:
            raise BadFile("the cell is empty")
        value = cell.as_py()
        if isinstance(value, str):
            return read_file(listed_path(value, self._table.folder))
        if not isinstance(value, bytes):
            raise BadFile(f"the cell holds {cell.type}, not a file's bytes or path")
        return value

    def stamp(self, index: int) -> str:
        if not isinstance(self._table, StreamedTable):  # there, looking would fetch the shard
            cell = self._cell(index)
            if cell.is_valid and "string" in str(cell.type):
                return file_stamp(listed_path(str(cell), self._table.folder))
        return f"{self._table.version} {self._column} {index}"

    def fault(self, index: int, cause: str) -> Fault:
        return Fault(self.name(index), cause, "Mend or remove that row")

    def shards(self, indices: np.ndarray) -> np.ndarray:
        return (
            self._table.shards(indices) if isinstance(self._table, StreamedTable) else super().shards(indices)
        )

    def _cell(self, index: int) -> Any:
        cell = self._table.cell(self._column, int(index))
        if cell.is_valid and hasattr(cell, "keys") and {"bytes", "path"} <= set(cell.keys()):
            return cell["bytes"] if cell["bytes"].is_valid else cell["path"]
        return cell
