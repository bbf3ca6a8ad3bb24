"""Finds boxes with a model that stays in memory."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker.errors import DataError, InputError
from stoker.hardware import Device
from stoker.media.encoded import BadFile
from stoker.nn.pixels import normalize, stack
from stoker.tasks.detect3d import drawing, layout
from stoker.tasks.detect3d.drawing import MIN_SCORE
from stoker.tasks.detect3d.finding import BoxFinder, found_objects
from stoker.tasks.detect3d.framing import OFF_CENTRE, Keep, Placement, is_off_centre
from stoker.tasks.detect3d.kitti import ALPHA, BOX, SCORE, SOLID, as_camera, objects_text, read_camera
from stoker.tasks.detect3d.scoring import RESULTS
from stoker.tasks.detect3d.spec import Detect3dData, class_key
from stoker.tasks.image_predictor import ImagePredictor

PICTURES = "pictures"


class _Frame(NamedTuple):
    image: Image.Image
    placement: Placement
    pixels: np.ndarray
    camera: np.ndarray


class BoxPredictor(ImagePredictor):
    """An input may also be a mapping with an `image` and its `calib`: a file, or a 3x4 or 3x3 matrix."""

    outputs = (RESULTS, PICTURES)

    def __init__(self, finder: BoxFinder, data: Detect3dData, device: Device, batch_size: int) -> None:
        super().__init__(batch_size)
        assert data.image_size
        self._finder, self._data, self._device, self._keep = (
            finder.eval(),
            data,
            device,
            Keep(data.image_size),
        )
        self.classes, self._calib, self._min_score = data.classes, None, MIN_SCORE
        self._folders: dict[Path, layout.Folder] = {}

    def configure(self, calib: Any = None, min_score: float = MIN_SCORE, **options: Any) -> None:
        """`calib` is the camera of all inputs, or a folder with a file for each."""
        super().configure(**options)
        if not 0 <= min_score <= 1:
            raise InputError("--min-score is from 0 to 1.")
        self._calib, self._min_score = calib, min_score
        if calib is not None and not (
            isinstance(calib, str | os.PathLike) and Path(calib).expanduser().is_dir()
        ):
            try:
                self._camera(None, calib)
            except BadFile as error:
                raise InputError(f"--calib: {error}.") from None

    def is_several(self, inputs: Any) -> bool:
        return not isinstance(inputs, Mapping) and super().is_several(inputs)

    def name(self, item: Any) -> str | None:
        return super().name(item.get("image") if isinstance(item, Mapping) else item)

    def load(self, item: Any) -> _Frame:
        calib = self._calib
        if isinstance(item, Mapping):
            if "image" not in item or item.keys() - {"image", "calib"}:
                raise BadFile("a mapping holds an `image` and its `calib`")
            item, calib = item["image"], item.get("calib", calib)
        image = self.read(item)
        placement = Placement.plain((image.height, image.width), self._keep.size)
        camera = self._camera(self.name(item), calib)
        if not (0 < camera[0, 2] < image.width and 0 < camera[1, 2] < image.height):
            raise BadFile(
                f"the camera's centre is outside its {image.width}x{image.height} pixels: scale P2 too"
            )
        return _Frame(image, placement, placement.pixels(self._keep.fit(image)), camera)

    def _camera(self, image: str | None, calib: Any) -> np.ndarray:
        try:
            if calib is not None and not isinstance(calib, str | os.PathLike):
                return as_camera(calib)
            if calib is not None and not Path(calib).expanduser().is_dir():
                return read_camera(Path(calib).expanduser())
            if image is None:
                raise BadFile('it needs its camera: give {"image": ..., "calib": ...}')
            return read_camera(
                self._own_file(Path(image).absolute(), Path(calib).expanduser() if calib else None)
            )
        except (DataError, ValueError, TypeError) as error:
            raise BadFile(str(error).rstrip(".")) from None

    def _own_file(self, image: Path, given: Path | None) -> Path:
        path = given or layout.cameras_beside(image.parent) or image.parent
        folder = self._folders.setdefault(path, layout.Folder(path))
        if layout.frame_key(image.stem) not in folder.files:
            folder = self._folders[path] = layout.Folder(path)  # it may have come since
        return folder.file(
            image.stem, "calibration", "Put it in a folder calib beside the images, or give --calib"
        )

    def answer(self, images: list[_Frame], inputs: list[str | int]) -> list[dict[str, Any]]:
        place = self._device.place
        pixels = stack([torch.from_numpy(frame.pixels).permute(2, 0, 1) for frame in images]).to(place)
        cameras = np.stack([frame.placement.camera(frame.camera) for frame in images])
        with torch.no_grad(), self._device.autocast():
            rows = self._finder(
                normalize(pixels, self._data), torch.tensor(cameras, dtype=torch.float32).to(place)
            )
        stems = [self.stem(given) for given in inputs]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self._result, images, rows.cpu().numpy(), stems))

    def _result(self, frame: _Frame, rows: np.ndarray, stem: str) -> dict[str, Any]:
        if not np.isfinite(rows).all():
            return {"error": "the model's output is not finite"}
        found, keys = found_objects(rows, frame.placement, self.classes), list(map(class_key, self.classes))
        numbers = [keys.index(name) for name in found.types]
        sure = [pair for pair in zip(numbers, found.values, strict=True) if pair[1][SCORE] >= self._min_score]
        result: dict[str, Any] = {"objects": [_described(self.classes[number], row) for number, row in sure]}
        if is_off_centre(frame.camera, frame.image.width):
            result["warning"] = OFF_CENTRE
        if self.folder:
            text, picture = self.place(f"{RESULTS}/{stem}.txt"), self.place(f"{PICTURES}/{stem}.jpg")
            names = [self.classes[number] for number in numbers]
            text.write_text(objects_text(names, found.values, has_scores=True), encoding="utf-8")
            boxes = drawing.sure_boxes(found, self.classes, self._min_score)
            drawing.picture(frame.image, frame.camera, boxes).save(picture, quality=90)
            result |= {"result": str(text), "picture": str(picture)}
        return result


def _described(label: str, row: np.ndarray) -> dict[str, Any]:
    *size, x, y, z, yaw = row[SOLID].tolist()
    return {"label": label, "score": float(row[SCORE]), "box": row[BOX].tolist(), "size": size} | {
        "location": [x, y, z],
        "yaw": yaw,
        "alpha": float(row[ALPHA]),
    }
