"""Lists the images and masks of one source, without opening them."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stoker import wording
from stoker.errors import DataError, Fault
from stoker.media import arrow
from stoker.media.encoded import Encoded, Files, walk_files
from stoker.media.images import is_image
from stoker.media.streaming import Table
from stoker.media.tables import Column, find_columns, listed_path, missing_columns, read_table, text_lines
from stoker.spec import Source
from stoker.tasks.segment.pairing import has_suffix, pair
from stoker.tasks.segment.polygons import NAME_FILES, NO_FILE, Coco, LabelMe, Yolo, names_near, read_coco
from stoker.tasks.segment.spec import SegmentData

IMAGE_NAMES = ("image", "img", "path", "file_name", "image_path", "pixel_values")
MASK_NAMES = ("mask", "label", "annotation", "segmentation", "mask_path", "label_path", "segmentation_mask")
ROBOFLOW_FILE = "_annotations.coco.json"


@dataclass
class Listing:
    images: Encoded
    masks: Encoded
    names: tuple[Path, list[str]] | None = None  # of the classes, and the file that states them
    faults: list[Fault] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)  # masks without an image
    notes: list[str] = field(default_factory=list)

    @property
    def is_drawn(self) -> bool:
        return isinstance(self.masks, Coco | LabelMe | Yolo)


@dataclass
class _Side:
    """Files, and their names from the folder or list that holds them."""

    paths: list[str]
    names: list[str]

    def where(self, chosen: list[bool]) -> "_Side":
        pairs = [
            (path, name) for path, name, keep in zip(self.paths, self.names, chosen, strict=True) if keep
        ]
        return _Side([path for path, _ in pairs], [name for _, name in pairs])


def list_source(source: Source, masks: Path | None, role: str, data: SegmentData) -> Listing:
    for key, path in ((role, source.path), (f"{role}_masks", masks)):
        if path and not path.exists():
            raise DataError(path, "no such file or folder", f"Check data.{key}")
    columns = {
        "image": Column("data.image_column", [data.image_column] if data.image_column else IMAGE_NAMES),
        "mask": Column("data.mask_column", [data.mask_column] if data.mask_column else MASK_NAMES),
    }
    try:
        table = arrow.open_table(source, role)
        is_csv = bool(source.path and source.path.suffix.lower() in (".csv", ".tsv"))
        if masks and (table is not None or is_csv):
            raise DataError(source, "a table names its own masks", f"Leave out data.{role}_masks")
        if table is not None:
            return _list_arrow(table, source, columns)
        assert source.path
        return _list_csv(source.path, columns) if is_csv else _list_files(source.path, masks, role, data)
    except OSError as error:
        raise DataError(error.filename, str(error.strerror).lower(), "Make it readable") from None


def _list_arrow(table: Table, source: Source, columns: dict[str, Column]) -> Listing:
    names = list(table.features)
    if not (positions := find_columns(names, columns, source)):
        raise missing_columns(source, ", ".join(names), columns)
    images, masks = (arrow.EncodedColumn(table, names[positions[role]]) for role in columns)
    return Listing(images, masks)


def _list_csv(table: Path, columns: dict[str, Column]) -> Listing:
    rows = list(read_table(table, columns))
    lines = table, [row.line for row in rows]
    images, masks = (
        Files([listed_path(row.cells[role], table.parent) for row in rows], lines) for role in columns
    )
    return Listing(images, masks, names_near(table.parent))


def _lines(file: Path) -> dict[int, str]:
    return {number: line.strip() for number, line in enumerate(text_lines(file), 1) if line.strip()}


def _listed(file: Path, cells: dict[int, str]) -> Files:
    return Files([listed_path(cell.strip('"'), file.parent) for cell in cells.values()], (file, list(cells)))


def _is_list(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".txt", ".lst")


def _list_files(place: Path, masks: Path | None, role: str, data: SegmentData) -> Listing:
    if _is_list(place) and masks is None:
        return _list_of_pairs(place, role)
    if _is_list(place) and masks and _is_list(masks):
        own, theirs = _listed(place, _lines(place)), _listed(masks, _lines(masks))
        if len(own) != len(theirs):
            cause = f"lists {len(theirs):,} masks for the {len(own):,} images of {place}"
            raise DataError(masks, cause, "Give each image its mask, on the same line")
        _require_same_order(_side_of(own), _side_of(theirs), masks)
        return Listing(own, theirs, names_near(masks.parent))
    if _is_list(place):
        images = _side_of(_listed(place, _lines(place)))
    elif place.is_dir():
        images = _side(list(filter(is_image, walk_files(place))), place)
    else:
        fix = f"Give a folder or a list of images, and their masks or polygons in data.{role}_masks"
        raise DataError(place, "not a kind of file that segment reads as images", fix)
    if not images.paths:
        raise DataError(place, "holds no image", f"Check data.{role}")
    masks = masks or _polygons_beside(place, role, data)
    if masks.is_dir():
        return _pair_with_folder(images, place, masks, data)
    if masks.suffix.lower() == ".json":
        return _pair_with_coco(images, place, masks)
    fix = "Give a folder of masks or polygons, a COCO file, or a list for a list of images"
    raise DataError(masks, f"cannot hold the masks of {place}", fix)


def _side(paths: list[str], folder: str | Path) -> _Side:
    return _Side(paths, [Path(path).relative_to(folder).as_posix() for path in paths])


def _side_of(files: Files) -> _Side:
    paths = [files.name(row) for row in range(len(files))]
    return _side(paths, os.path.commonpath([Path(path).parent for path in paths] or [Path()]))


def _require_same_order(images: _Side, masks: _Side, file: Path) -> None:
    """Lines decide, unless the names plainly say otherwise, as in two unsorted listings."""
    pairs = {}
    with suppress(DataError):
        pairs = pair(images.names, masks.names, None, file)
    if len(pairs) == len(images.names):
        for row in (row for row, own in pairs.items() if row != own):
            cause = f"{masks.names[row]} is listed for {images.names[row]}, and not {masks.names[pairs[row]]}"
            raise DataError(file, cause, "Sort both lists alike, or give the masks' folder")


def _list_of_pairs(file: Path, role: str) -> Listing:
    rows = {number: line.split("\t" if "\t" in line else None) for number, line in _lines(file).items()}
    for number in (number for number, cells in rows.items() if len(cells) < 2 or not is_image(cells[0])):
        raise DataError(file, "not an image and its mask", f"Add the mask, or set data.{role}_masks", number)
    images, masks = (_listed(file, {number: cells[at] for number, cells in rows.items()}) for at in (0, 1))
    return Listing(images, masks, names_near(file.parent))


def _polygons_beside(folder: Path, role: str, data: SegmentData) -> Path:
    """Where Roboflow, LabelMe and YOLO put them."""
    if (folder / ROBOFLOW_FILE).is_file():
        return folder / ROBOFLOW_FILE
    if data.mask_suffix or any(path.lower().endswith(".json") for path in walk_files(folder)):
        return folder
    for level in (folder, *folder.parents[:1]):
        if (
            level.name == "images"
            and (labels := level.with_name("labels") / folder.relative_to(level)).is_dir()
        ):
            return labels
    raise DataError(folder, "its masks are not given", f"Add data.{role}_masks=FOLDER")


def _pair_with_coco(images: _Side, place: Path, file: Path) -> Listing:
    """The file says which images belong to the split: several may share a folder."""
    coco = read_coco(file)
    found = pair(coco.images, images.names, None, place)
    paths = [
        images.paths[found[row]] if row in found else str(place / name)
        for row, name in enumerate(coco.images)
    ]
    left = len(images.paths) - len(found)
    notes = (
        [f"Passed over {wording.counted(left, 'image')} of {place} that {file} does not list."]
        if left
        else []
    )
    return Listing(Files(paths), Coco(file, coco.images, coco.drawings), (file, coco.categories), notes=notes)


def _pair_with_folder(images: _Side, place: Path, folder: Path, data: SegmentData) -> Listing:
    suffix, names = data.mask_suffix, names_near(folder)
    files = [path for path in walk_files(folder) if Path(path).name not in NAME_FILES]
    files = [path for path in files if has_suffix(path, suffix or "")]
    if suffix or place in folder.parents:
        taken = set(files)
        images = images.where([path not in taken for path in images.paths])
    files = sorted(set(files) - set(images.paths))
    kinds = {path: "image" if is_image(path) else Path(path).suffix.lower() for path in files}
    counts = Counter(kinds.values())
    kind = max(("image", ".json", ".txt"), key=counts.__getitem__)
    masks = _side([path for path in files if kinds[path] == kind], folder)
    if not (pairs := pair(images.names, masks.names, suffix, folder)):
        seen = f"{masks.names[0]} beside {images.names[0]}" if masks.names and images.names else "nothing"
        fix = "Name each like its image, or set data.mask_suffix to what their names add"
        raise DataError(folder, f"holds no mask for the images of {place} (found: {seen})", fix)
    bare = [path for row, path in enumerate(images.paths) if row not in pairs]
    unpaired = [masks.paths[row] for row in sorted(set(range(len(masks.paths))) - set(pairs.values()))]
    # To YOLO, an image without a file shows nothing. A file without an image suggests a slip of the name.
    if kind == ".txt" and not (bare and unpaired):
        paths = [masks.paths[pairs[row]] if row in pairs else NO_FILE for row in range(len(images.paths))]
        notes = [f"Taking {wording.counted(len(bare), 'image')} without a label file for background."]
        shapes = Yolo(paths, names[1] if names else [])
        return Listing(Files(images.paths), shapes, names, [], unpaired, notes if bare else [])
    paths = [masks.paths[row] for row in pairs.values()]
    readers = {"image": Files(paths), ".json": LabelMe(paths), ".txt": Yolo(paths, names[1] if names else [])}
    faults = [Fault(path, f"it has no mask in {folder}", "Add one, or remove the image") for path in bare]
    return Listing(Files([images.paths[row] for row in pairs]), readers[kind], names, faults, unpaired)
