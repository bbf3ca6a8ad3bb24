"""Lists the images and labels of one source, without opening an image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker import wording
from stoker.errors import DataError, Fault
from stoker.media import arrow
from stoker.media.encoded import Encoded, Files, is_clutter, walk_files
from stoker.media.images import is_image
from stoker.media.streaming import Table
from stoker.media.tables import Column, find_columns, listed_path, missing_columns, read_table
from stoker.spec import Source

IMAGE_NAMES = (
    "path",
    "image",
    "img",
    "file",
    "file_name",
    "file_path",
    "image_path",
    "image_file",
    "image_name",
)
LABEL_NAMES = ("label", "labels", "class", "class_name", "category", "target")
FORMS = "Give a folder of class folders, a CSV of paths and labels, or Parquet"


@dataclass
class Listing:
    images: Encoded
    labels: list[str]  # empty where a row has none
    class_order: list[str] = field(default_factory=list)  # if the source states one
    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def table_columns(image: str | None = None, label: str | None = None) -> dict[str, Column]:
    return {
        "image": Column("data.image_column", [image] if image else IMAGE_NAMES),
        "label": Column("data.label_column", [label] if label else LABEL_NAMES),
    }


def list_source(source: Source, role: str, columns: dict[str, Column]) -> Listing:
    path = source.path
    try:
        if path and not path.exists():
            raise DataError(
                path, "no such file or folder", f"Check data.{role}; a Hub data set goes in data.{role}.hub"
            )
        if (table := arrow.open_table(source, role)) is not None:
            return _list_arrow(table, source, columns)
        assert path
        if path.is_dir():
            return _list_folder(path)
    except OSError as error:
        raise DataError(error.filename, str(error.strerror).lower(), "Make it readable") from None
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise DataError(path, "not a kind of file that classify reads", FORMS)
    return _list_table(path, columns)


def _list_folder(folder: Path) -> Listing:
    entries = sorted(entry for entry in folder.iterdir() if not is_clutter(entry.name))
    classes = [entry for entry in entries if entry.is_dir()]
    if sum(entry.name.lower() in arrow.SPLIT_NAMES for entry in classes) > 1:
        names = ", ".join(entry.name for entry in classes[:5])
        raise DataError(folder, f"holds splits ({names}), not classes", "Give the folder of one split")
    paths: list[str] = []
    others: list[str] = []
    labels, warnings = [], []
    for entry in classes:
        before = len(paths)
        for file in walk_files(entry, frozenset([folder])):
            (paths if is_image(file) else others).append(file)
        labels += [entry.name] * (len(paths) - before)
        if len(paths) == before:
            warnings.append(f"{entry} holds no image, and is not a class.")
    if not paths:
        raise DataError(folder, "holds no class folder with images", FORMS)
    if others:
        warnings.append(
            f"Passed over {wording.counted(len(others), 'file')} of other kinds, such as {others[0]}."
        )
    strays = [entry for entry in entries if not entry.is_dir() and is_image(entry.name)]
    faults = [Fault(str(stray), "the image has no class", "Move it into a class folder") for stray in strays]
    return Listing(Files(paths), labels, faults=faults, warnings=warnings)


def _list_table(table: Path, columns: dict[str, Column]) -> Listing:
    rows, faults = [], []
    for row in read_table(table, columns):
        if empty := [role for role, cell in row.cells.items() if not cell]:
            faults.append(
                Fault(str(table), f"the row has no {empty[0]}", "Fill it in, or remove the row", row.line)
            )
        else:
            rows.append(row)
    if not rows:
        raise DataError(table, "has no row with a path and a label", "Add rows below the header")
    paths = [listed_path(row.cells["image"], table.parent) for row in rows]
    images = Files(paths, (table, [row.line for row in rows]))
    return Listing(images, [row.cells["label"] for row in rows], faults=faults)


def _list_arrow(table: Table, source: Source, columns: dict[str, Column]) -> Listing:
    names = list(table.features)
    # The Hub's data sets often keep a file's name beside its image.
    typed = [name for name in names if type(table.features[name]).__name__ == "Image"]
    if len(typed) == 1 and columns["image"].names == IMAGE_NAMES:
        columns = columns | {"image": columns["image"]._replace(names=typed)}
    if not (positions := find_columns(names, columns, source)):
        raise missing_columns(source, ", ".join(names), columns)
    label_column = names[positions["label"]]
    class_names = getattr(table.features[label_column], "names", [])

    def label(value: Any) -> str:
        if isinstance(value, list | dict | bytes):
            raise DataError(
                source, f"column {label_column} does not hold one label a row", "Set data.label_column"
            )
        if value is None or value != value:  # NaN is how pandas writes a gap
            return ""
        if class_names:
            return class_names[value] if value >= 0 else ""
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    labels = [label(row[label_column]) for row in table.rows([label_column])]
    return Listing(arrow.EncodedColumn(table, names[positions["image"]]), labels, class_names)
