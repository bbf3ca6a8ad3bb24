"""Segments images with a model that stays in memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from stoker.hardware import Device
from stoker.nn.pixels import stack
from stoker.tasks.image_predictor import ImagePredictor
from stoker.tasks.segment import painting
from stoker.tasks.segment.classes import ClassMap
from stoker.tasks.segment.framing import Frame, cut
from stoker.tasks.segment.inference import calls_for, core_logits, likeliest
from stoker.tasks.segment.polygons import NAME_FILES
from stoker.tasks.segment.spec import SegmentData

Fitted = tuple[Image.Image, np.ndarray]


class MaskPredictor(ImagePredictor):
    outputs = ("masks", "overlays", NAME_FILES[0])

    def __init__(self, model: nn.Module, data: SegmentData, device: Device, batch_size: int) -> None:
        super().__init__(1 if data.scale else batch_size)
        assert data.image_size
        self._model, self._data, self._device = model.eval(), data, device
        self._classes, self._frame = ClassMap(data), Frame(data.image_size, data.scale)
        self.classes = self._classes.names
        self._keeps_ids = False

    def __call__(self, inputs: Any) -> Any:
        """Each result also holds `ids`: an array of positions in `classes`, at the image's size."""
        self._keeps_ids = True
        try:
            return super().__call__(inputs)
        finally:
            self._keeps_ids = False

    def load(self, item: Any) -> Fitted:
        image = self.read(item)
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
        if self.folder and painting.goes_by_position(self._classes):
            self.place(NAME_FILES[0]).write_text("\n".join(self.classes) + "\n", encoding="utf-8")
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            jobs = [
                None if number in broken else pool.submit(self._result, image, ids, self.stem(given))
                for number, ((image, _), ids, given) in enumerate(zip(images, masks, inputs, strict=True))
            ]
        return [job.result() if job else {"error": "the model's output is not finite"} for job in jobs]

    def _result(self, image: Image.Image, ids: np.ndarray, stem: str) -> dict[str, Any]:
        pixels = Image.fromarray(ids).histogram()
        shares = {name: own / ids.size for name, own in zip(self.classes, pixels, strict=False) if own}
        result: dict[str, Any] = {"height": image.height, "width": image.width, "shares": shares}
        if self.folder:
            mask, overlay = self.place(f"masks/{stem}.png"), self.place(f"overlays/{stem}.jpg")
            painting.mask_picture(
                ids, self._classes, not self._data.binary and self._data.palette == "index"
            ).save(mask)
            painting.overlay(image, ids, self._classes).save(overlay, quality=90)
            result |= {"mask": str(mask), "overlay": str(overlay)}
        return result | ({"ids": ids} if self._keeps_ids else {})
