"""Classifies images with a model that stays in memory."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from stoker.hardware import Device
from stoker.media.encoded import BadFile, read_file, walk_files
from stoker.media.images import CenterCrop, from_array, is_image, to_rgb
from stoker.tasks.classify.spec import ClassifyData
from stoker.tasks.protocol import Predictor

TOP = 5


def normalize(images: Tensor, data: ClassifyData) -> Tensor:
    """uint8 pixels, N x 3 x height x width, as the model takes them."""
    assert data.mean and data.std
    # Row by row: broadcasting over three channels alone does not vectorise.
    pixels = images.permute(0, 2, 3, 1)
    mean, std = 255 * torch.tensor([data.mean, data.std], device=images.device).repeat(1, pixels.shape[2])
    return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


class ClassPredictor(Predictor):
    """Takes paths of files or folders, PIL images, and arrays of height x width x channels."""

    def __init__(self, model: nn.Module, data: ClassifyData, device: Device, batch_size: int) -> None:
        assert data.classes and data.image_size
        self._model, self.classes = model.eval(), data.classes
        self._data, self._device, self._batch_size = data, device, batch_size
        self._crop = CenterCrop(data.image_size, data.val_crop)

    def __call__(self, inputs: Any) -> Any:
        is_one = not self.is_several(inputs)
        results = self.predict_all([inputs] if is_one else inputs)
        return results[0] if is_one and not _is_folder(inputs) else results

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        numbered = enumerate(_expand(inputs))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            while chunk := list(islice(numbered, self._batch_size)):
                loaded = list(pool.map(self._load, [item for _, item in chunk]))
                answers = iter(self._classify([pixels for pixels in loaded if not isinstance(pixels, str)]))
                for (position, item), pixels in zip(chunk, loaded, strict=True):
                    name = os.fspath(item) if isinstance(item, str | os.PathLike) else position
                    yield {"input": name} | ({"error": pixels} if isinstance(pixels, str) else next(answers))

    def _load(self, item: Any) -> np.ndarray | str:
        try:
            if _is_folder(item):
                return "the folder holds no image"
            if isinstance(item, str | os.PathLike):
                return self._crop(read_file(os.fspath(item)))
            if isinstance(item, Tensor):
                item = item.detach().cpu()
            if isinstance(item, bytes):
                return self._crop(item)
            return self._crop.fit(
                to_rgb(item) if isinstance(item, Image.Image) else from_array(np.asarray(item))
            )
        except BadFile as error:
            return str(error)

    def _classify(self, images: list[np.ndarray]) -> list[dict[str, Any]]:
        if not images:
            return []
        batch = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).to(self._device.place)
        with torch.no_grad(), self._device.autocast():
            logits = self._model(normalize(batch, self._data))
        # A stable sort settles ties as validation's argmax does.
        values, indices = logits.float().softmax(1).sort(descending=True, stable=True)
        answers = []
        for chances, ids in zip(values[:, :TOP].tolist(), indices[:, :TOP].tolist(), strict=True):
            top = {self.classes[index]: chance for index, chance in zip(ids, chances, strict=True)}
            answer = {"label": self.classes[ids[0]], "confidence": chances[0], "probabilities": top}
            answers.append(
                answer if math.isfinite(chances[0]) else {"error": "the model's output is not finite"}
            )
        return answers


def _is_folder(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).is_dir()


def _expand(inputs: Iterable[Any]) -> Iterator[Any]:
    for item in inputs:
        yield from (_is_folder(item) and list(filter(is_image, walk_files(Path(item))))) or [item]
