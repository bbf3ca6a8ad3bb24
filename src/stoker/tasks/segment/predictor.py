"""Segments images with a model that stays in memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from stoker.errors import InputError
from stoker.hardware import Device
from stoker.nn.pixels import stack
from stoker.tasks.image_predictor import ImagePredictor, is_folder
from stoker.tasks.segment import painting
from stoker.tasks.segment.classes import ClassMap
from stoker.tasks.segment.framing import Frame, cut
from stoker.tasks.segment.inference import calls_for, core_logits, likeliest
from stoker.tasks.segment.polygons import NAME_FILES
from stoker.tasks.segment.spec import SegmentData

Fitted = tuple[Image.Image, np.ndarray]


class MaskPredictor(ImagePredictor):
    def __init__(self, model: nn.Module, data: SegmentData, device: Device, batch_size: int) -> None:
        assert data.image_size
        self._model, self._data, self._device = model.eval(), data, device
        self._classes, self._frame = ClassMap(data), Frame(data.image_size, data.scale)
        self.classes, self.batch_size = self._classes.names, 1 if data.scale else batch_size
        self._folder: Path | None = None
        self._taken: set[str] = set()
        self._given: list[Path] = []  # the folders among the inputs
        self._keeps_ids = False

    def __call__(self, inputs: Any) -> Any:
        """Each result also holds `ids`: an array of positions in `classes`, at the image's size."""
        self._keeps_ids = True
        try:
            return super().__call__(inputs)
        finally:
            self._keeps_ids = False

    def write_to(self, folder: Path) -> None:
        for inner in (folder / "masks", folder / "overlays", folder / NAME_FILES[0]):
            if inner.is_file() or any(inner.glob("*")):
                raise InputError(f"{inner} exists. Choose another --out.")
        self._folder = folder

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        def noted(item: Any) -> Any:
            self._given += [Path(item)] if is_folder(item) else []
            return item

        self._given = []
        return super().stream(map(noted, inputs))

    def fit(self, image: Image.Image) -> Fitted:
        return image, self._frame.fit(image, (image.height, image.width))

    def answer(self, images: list[Fitted], inputs: list[str | int]) -> list[dict[str, Any]]:
        masks = [np.empty((image.height, image.width), np.uint8) for image, _ in images]
        owners, pixels, tiles = zip(
            *(
                (number, *part)
                for number, (image, fitted) in enumerate(images)
                for part in cut(fitted, (image.height, image.width), self._data)
            ),
            strict=True,
        )
        batch, calls, broken = stack(pixels).to(self._device.place), calls_for(len(tiles), len(images)), set()
        with torch.no_grad(), self._device.autocast():
            scores = core_logits(self._model, batch, tiles, calls, self._data)
            for owner, tile, logits in zip(owners, tiles, scores, strict=True):
                masks[owner][tile.target] = likeliest(logits, tile).cpu().numpy()
                broken |= set() if logits.sum().isfinite() else {owner}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            jobs = [
                None if number in broken else pool.submit(self._result, image, ids, self._stem(given))
                for number, ((image, _), ids, given) in enumerate(zip(images, masks, inputs, strict=True))
            ]
        return [job.result() if job else {"error": "the model's output is not finite"} for job in jobs]

    def _stem(self, given: str | int) -> str:
        """Its path from the folder that was given. Inputs from several folders may share one."""
        if self._folder is None:
            return ""
        if not self._taken and painting.goes_by_position(self._classes):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / NAME_FILES[0]).write_text("\n".join(self.classes) + "\n", encoding="utf-8")
        path = Path(str(given))
        inner = (path.relative_to(folder) for folder in reversed(self._given) if path.is_relative_to(folder))
        own = (
            next((one for one in inner if ".." not in one.parts), Path(path.name)).with_suffix("").as_posix()
        )
        choices = (f"{own}-{number}" if number > 1 else own for number in count(1))
        stem = next(one for one in choices if one.casefold() not in self._taken)
        self._taken.add(stem.casefold())
        return stem

    def _result(self, image: Image.Image, ids: np.ndarray, stem: str) -> dict[str, Any]:
        pixels = Image.fromarray(ids).histogram()
        shares = {name: own / ids.size for name, own in zip(self.classes, pixels, strict=False) if own}
        result: dict[str, Any] = {"height": image.height, "width": image.width, "shares": shares}
        if self._folder:
            mask, overlay = self._folder / f"masks/{stem}.png", self._folder / f"overlays/{stem}.jpg"
            for path in (mask, overlay):
                path.parent.mkdir(parents=True, exist_ok=True)
            painting.mask_picture(
                ids, self._classes, not self._data.binary and self._data.palette == "index"
            ).save(mask)
            painting.overlay(image, ids, self._classes).save(overlay, quality=90)
            result |= {"mask": str(mask), "overlay": str(overlay)}
        return result | ({"ids": ids} if self._keeps_ids else {})
