"""Reads COCO, LabelMe and YOLO files into one form: an image's size, and its shapes with their labels."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.errors import DataError, Fault
from stoker.media.encoded import BadFile, Encoded, Files, file_stamp, read_file
from stoker.media.tables import text_lines
from stoker.spec_loader import SpecFile

BACKGROUND = "background"
NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
FOLDERS_UP = 2
NO_FILE = ""


@contextmanager
def _understood(form: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise BadFile(f"not valid JSON: {error.msg.lower()} at line {error.lineno}") from None
    except KeyError as error:
        raise BadFile(f"not a {form} file: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadFile(f"not a {form} file: {error}") from None


def names_near(folder: Path) -> tuple[Path, list[str]] | None:
    """The class names by id, from a file in this folder or just above it."""
    for place in (folder, *folder.parents[:FOLDERS_UP]):
        for file in (place / name for name in NAME_FILES if (place / name).is_file()):
            names = (
                SpecFile.read(file).tree.get("names") if file.suffix == ".yaml" else list(text_lines(file))
            )
            if isinstance(names, dict):
                names = [names.get(str(number), f"class {number}") for number in range(len(names))]
            if isinstance(names, list):
                return file, [str(name).strip() for name in names if str(name).strip()]
    return None


class LabelMe(Files):
    def read(self, index: int) -> bytes:
        with _understood("LabelMe"):
            tree = json.loads(super().read(index))
            shapes = [
                (plain_label(shape["label"]), shape.get("shape_type") or "polygon", shape)
                for shape in tree["shapes"]
            ]
            return json.dumps([(tree["imageHeight"], tree["imageWidth"]), shapes]).encode()


def plain_label(text: Any) -> str:
    if text is None or not (label := unicodedata.normalize("NFC", str(text).strip())):
        raise BadFile("a label is empty")
    return BACKGROUND if label.strip("_").lower() == BACKGROUND else label


def folded(label: str) -> str:
    """People type Car for car. A and a may be two letters."""
    return label.casefold() if len(label) > 2 else label


class Yolo(Files):
    """Its points are shares of the image's sides, so `sizes` must be set. An image may have NO_FILE."""

    def __init__(self, paths: Sequence[str], names: list[str]) -> None:
        super().__init__(paths)
        self._names, self.sizes = names, np.zeros((len(paths), 2), np.int64)

    def stamp(self, index: int) -> str:
        return f"{self.name(index) and super().stamp(index)} {self.sizes[index]} {self._names}"

    def read(self, index: int) -> bytes:
        with _understood("YOLO"):
            lines = super().read(index).decode("utf-8-sig").splitlines() if self.name(index) else []
            shapes = [
                self._shape(line, number, index) for number, line in enumerate(lines, 1) if line.strip()
            ]
        return json.dumps([self.sizes[index].tolist(), shapes]).encode()

    def _shape(self, line: str, number: int, index: int) -> tuple[str, str, Any]:
        own, *shares = map(float, re.split(r"[\s,;]+", line.strip()))
        if len(shares) < 6 or len(shares) % 2:
            raise BadFile(f"line {number} is {'a box, ' * (len(shares) == 4)}not a polygon")
        if not all(-0.5 <= share <= 1.5 for share in shares):
            raise BadFile(f"line {number} does not give its points as shares from 0 to 1")
        if not (own.is_integer() and 0 <= own < (len(self._names) or np.inf)):
            raise BadFile(f"line {number} has the class {own:g}, which has no name")
        points = np.reshape(shares, (-1, 2)) * self.sizes[index, ::-1]
        return (
            plain_label(self._names[int(own)]) if self._names else f"class {own:g}",
            "coco",
            [points.tolist()],
        )


class Coco(Encoded):
    def __init__(self, file: Path, images: Sequence[str], drawings: Sequence[bytes]) -> None:
        self._file, self._stamp, self._images = file, file_stamp(str(file)), Files(images)
        self._text, self._ends = b"".join(drawings), np.cumsum([0, *map(len, drawings)])

    def __len__(self) -> int:
        return len(self._images)

    def name(self, index: int) -> str:
        return f"{self._file}, image {self._images.name(index)}"

    def stamp(self, index: int) -> str:
        return f"{self._stamp} {self._images.name(index)}"

    def read(self, index: int) -> bytes:
        return self._text[self._ends[index] : self._ends[index + 1]]

    def fault(self, index: int, cause: str) -> Fault:
        return Fault(self.name(index), cause, "Mend its annotations")


class CocoFile(NamedTuple):
    images: list[str]
    drawings: list[bytes]
    categories: list[str]


def read_coco(file: Path) -> CocoFile:
    try:
        with _understood("COCO"):
            tree = json.loads(read_file(file))
            names = {category["id"]: plain_label(category["name"]) for category in tree["categories"]}
            shapes = defaultdict(list)
            for number, entry in enumerate(tree["annotations"], 1):
                if entry["category_id"] not in names:
                    raise BadFile(f"annotation {number} has the unlisted category {entry['category_id']}")
                shapes[entry["image_id"]].append(
                    (names[entry["category_id"]], "coco", entry.get("segmentation"))
                )
            images = [image["file_name"].replace("\\", "/") for image in tree["images"]]
            if len(ids := {image["id"] for image in tree["images"]}) < len(images):
                raise BadFile("two images have the same id")
            if unlisted := shapes.keys() - ids:
                raise BadFile(f"an annotation belongs to the unlisted image {unlisted.pop()}")
            drawings = [[(image["height"], image["width"]), shapes[image["id"]]] for image in tree["images"]]
    except BadFile as error:
        raise DataError(file, str(error), "Mend it, or export it again with polygons") from None
    return CocoFile(images, [json.dumps(one).encode() for one in drawings], list(names.values()))
