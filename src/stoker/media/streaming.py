"""A table whose Parquet shards are fetched as they are needed, so that the disk holds only a few."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock

from stoker.errors import DataError, StokerError, import_extra
from stoker.files import draft_of, full_disk_explained
from stoker.media.cache import cache_root
from stoker.media.encoded import SHARDS_AT_A_TIME, file_stamp

KEPT_SHARDS = 3 * SHARDS_AT_A_TIME  # loaders run ahead into the next window
FOOTER_THREADS = 16
_fetching = threading.Lock()


class Table(ABC):
    name: str
    folder: Path  # where the paths in its cells start
    features: Any  # by column
    version: str  # changes with the content

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def cell(self, column: str, row: int) -> Any:
        """As Arrow holds it."""


@contextmanager
def loading_explained(source: object, fix: str) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # network, Hub and Arrow errors share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise DataError(source, f"cannot be loaded: {cause}", fix) from None


@contextmanager
def _parquet(url: str) -> Iterator[Any]:
    """Reads only the parts of the file that are asked for."""
    fsspec, parquet = import_extra("fsspec", "datasets"), import_extra("pyarrow.parquet", "datasets")
    with loading_explained(url, "Check the file and your network. The same command goes on"):
        system, path = fsspec.core.url_to_fs(url)
        with system.open(path, "rb", cache_type="none") as file:
            yield parquet.ParquetFile(file)


def _footer(url: str) -> tuple[int, Any]:
    with _parquet(url) as file:
        return file.metadata.num_rows, file.schema_arrow


class StreamedTable(Table):
    """A Hub file's address names its commit."""

    def __init__(self, name: str, folder: Path, urls: list[str]) -> None:
        self.name, self.folder, self._urls = name, folder, urls
        with ThreadPoolExecutor(FOOTER_THREADS) as pool:
            sizes, schemas = zip(*pool.map(_footer, urls), strict=True)
        self._ends = np.cumsum(sizes)
        self.features = import_extra("datasets", "datasets").Features.from_arrow_schema(schemas[0])
        self.version = xxhash.xxh3_128_hexdigest(" ".join(map(file_stamp, urls)).encode(errors="replace"))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def shards(self, rows: Any) -> np.ndarray:
        return np.searchsorted(self._ends, rows, side="right")

    def rows(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        for url in self._urls:
            with _parquet(url) as file:
                for part in file.iter_batches(1024, columns=columns):
                    yield from part.to_pylist()

    def cell(self, column: str, row: int) -> Any:
        shard = int(self.shards(row))
        try:
            with _fetching:
                values = _fetched(self._urls[shard], column, self.version, cache_root() / "shards")
        except DataError as error:  # a loader worker can hand on only errors that are plain text
            raise StokerError(str(error)) from None
        return values[row - int(self._ends[shard - 1] if shard else 0)]


@lru_cache(SHARDS_AT_A_TIME + 1)
def _fetched(url: str, column: str, version: str, folder: Path) -> Any:
    """One column of one shard, mapped from a file that all of a machine's processes share."""
    arrow = import_extra("pyarrow", "datasets")
    path = folder / f"{xxhash.xxh3_128_hexdigest(f'{url} {column} {version}'.encode(errors='replace'))}.arrow"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not path.exists():
            by_age = sorted(folder.glob("*.arrow*"), key=lambda file: file.stat().st_mtime_ns)
            for old in by_age[: 1 - KEPT_SHARDS]:
                with suppress(PermissionError):  # Windows keeps a file that is mapped
                    old.unlink()
            with _parquet(url) as file, full_disk_explained(folder):
                schema = arrow.schema([file.schema_arrow.field(column)])
                with arrow.ipc.new_file(str(draft_of(path)), schema) as writer:
                    for part in file.iter_batches(64, columns=[column]):
                        writer.write_batch(part)
            draft_of(path).replace(path)
        path.touch()
        return arrow.ipc.open_file(arrow.memory_map(str(path))).read_all().column(0)
