"""Reads and writes KITTI's text files: labels, results, calibration and lists of frames."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.errors import DataError
from stoker.media.tables import text_lines
from stoker.tasks.detect3d.spec import class_key

# An object's numbers, in the order of its line.
TRUNCATED, OCCLUDED, ALPHA, BOX, SOLID, DEPTH, SCORE = 0, 1, 2, slice(3, 7), slice(7, 14), 12, 14
NUMBERS = 15
NO_ALPHA = -10
DONT_CARE = "dontcare"
MAX_FILE_BYTES, MAX_LIST_BYTES, MAX_OBJECTS = 1 << 20, 64 << 20, 1000
MAX_NUMBER = 1e9
CAMERA_KEYS = ("p2", "p_rect_02")
LINE = "type truncated occluded alpha left top right bottom height width length x y z yaw"


class Objects(NamedTuple):
    types: np.ndarray  # as `class_key` spells them
    values: np.ndarray  # objects x NUMBERS; a label's score is 0, and a missing one NaN


class Scenes(NamedTuple):
    """The objects of many frames, frame after frame."""

    types: np.ndarray
    values: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, frames: Sequence[Objects]) -> "Scenes":
        types = np.concatenate([np.zeros(0, str), *(frame.types for frame in frames)])
        values = np.concatenate([np.zeros((0, NUMBERS)), *(frame.values for frame in frames)])
        return cls(types, values, np.cumsum([0, *(len(frame.types) for frame in frames)]))

    def frame(self, number: int) -> Objects:
        own = slice(*self.starts[number : number + 2])
        return Objects(self.types[own], self.values[own])

    @property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))


def _lines(path: Path, most_bytes: int) -> Iterator[tuple[int, str]]:
    if path.is_file() and path.stat().st_size > most_bytes:
        raise DataError(path, f"it is larger than {most_bytes >> 20} MB", "Give KITTI's text files")
    return enumerate(text_lines(path), 1)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The cells of each line, which a spreadsheet may have saved with its own separator."""
    for number, line in _lines(path, MAX_FILE_BYTES):
        line = line.partition("#")[0].replace('"', "")
        if "," in line:  # among other separators and without a point, it is a decimal mark
            is_mark = "." not in line and (";" in line or bool(re.search(r"\d,\d+\s+-?\d", line)))
            line = line.replace(",", "." if is_mark else " ")
        if cells := line.replace(";", " ").split():
            yield number, cells


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _is_title(cells: list[str]) -> bool:
    """A title may hold a date or a frame's number, but no row of figures."""
    return sum(_number(cell) is not None for cell in cells) <= 1


def read_objects(path: Path, has_scores: bool = False) -> Objects:
    types: list[str] = []
    rows: list[list[float]] = []
    title, wanted = None, NUMBERS - 1
    for line, cells in _rows(path):
        is_cut_short = len(cells) == 2 and "." in cells[1]
        if not rows and _is_title(cells) and not is_cut_short:
            title = None if len(cells) >= wanted else line  # a header alone is an empty frame
            continue
        words = next((at for at in range(1, len(cells)) if _number(cells[at]) is not None), len(cells))
        try:
            values = list(map(float, cells[words:]))
        except ValueError as error:
            raise DataError(path, f"{str(error).partition(': ')[2]} is no number", "Mend it", line) from None
        if not wanted <= len(values) <= NUMBERS:
            cause = f"{len(values)} numbers follow the type, and {wanted} are needed"
            raise DataError(path, cause, f"Write: {LINE}{' score' * has_scores}", line)
        if not math.isfinite(sum(values)) or max(map(abs, values)) > MAX_NUMBER:
            raise DataError(path, "a number is not finite, or is out of all range", "Mend it", line)
        if not has_scores and not (values[TRUNCATED] <= 1 and values[OCCLUDED].is_integer()):
            cause = f"truncated is {values[TRUNCATED]:g} and occluded {values[OCCLUDED]:g}"
            raise DataError(
                path, cause, "Write a share and a whole number, after a type without spaces", line
            )
        if len(rows) == MAX_OBJECTS:
            raise DataError(path, f"a frame has at most {MAX_OBJECTS:,} objects", "Keep the surest", line)
        types.append(class_key(" ".join(cells[:words])))
        rows.append([*values, math.nan][:NUMBERS] if has_scores else [*values[:wanted], 0])
        title = None
    if title:
        raise DataError(path, "this is no object", f"Write: {LINE}; or leave the file empty", title)
    return Objects(np.array(types, str), np.array(rows, float).reshape(-1, NUMBERS))


def objects_text(names: Sequence[str], values: np.ndarray, has_scores: bool) -> str:
    def line(name: str, row: list[float]) -> str:
        truncated, occluded, *numbers, score = row
        cells = [f"{truncated:.2f}", f"{occluded:.0f}", *(f"{number:.4f}" for number in numbers)]
        return " ".join(["_".join(name.split()), *cells, *[f"{score:.6f}"] * has_scores]) + "\n"

    return "".join(map(line, names, values.tolist()))


def as_camera(matrix: Any) -> np.ndarray:
    """From the 12 numbers of P2, or the 9 of an intrinsic matrix. Raises ValueError with the cause."""
    numbers = np.asarray(matrix, float)
    if numbers.shape not in ((9,), (12,), (3, 3), (3, 4)):
        raise ValueError(f"a camera has 3x4 or 3x3 numbers, not {'x'.join(map(str, numbers.shape)) or 1}")
    camera = np.zeros((3, 4))
    camera[:, : numbers.size // 3] = numbers.reshape(3, -1)
    length = np.linalg.norm(camera[2, :3])
    if not (np.isfinite(camera).all() and camera[2, 2] > 0.9 * length and min(np.diag(camera)[:2]) > length):
        raise ValueError("the camera is not fx 0 cx tx, 0 fy cy ty, 0 0 1 tz, row after row and in pixels")
    return camera / length


def read_camera(path: Path) -> np.ndarray:
    """P2, or a file's bare numbers."""
    rows = [(line, " ".join(cells).replace(":", " ").split()) for line, cells in _rows(path)]
    named = [(line, cells[1:]) for line, cells in rows if cells and cells[0].casefold() in CAMERA_KEYS]
    bare = [cell for _, cells in rows if not _is_title(cells) for cell in cells]
    if len(named) > 1:
        raise DataError(path, "P2 is given twice", "Keep one", named[1][0])
    if not named and (not bare or None in map(_number, bare)):
        raise DataError(path, "it has no P2", "Add a line `P2:` with the 12 numbers of the camera's matrix")
    line, cells = named[0] if named else (None, bare)
    try:
        return as_camera(cells)
    except ValueError as error:
        raise DataError(path, str(error), "Mend P2", line) from None


def read_ids(path: Path) -> list[tuple[int, str]]:
    """The line and text of each entry of a list of frames."""
    entries = ((number, line.strip(' \t\r\n",;')) for number, line in _lines(path, MAX_LIST_BYTES))
    return [(number, entry) for number, entry in entries if entry and not entry.startswith("#")]
