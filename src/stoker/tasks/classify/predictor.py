"""Classifies images with a model that stays in memory."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.hardware import Device
from stoker.media.images import CenterCrop
from stoker.nn.pixels import normalize
from stoker.tasks.classify.spec import ClassifyData
from stoker.tasks.image_predictor import ImagePredictor

TOP = 5


class ClassPredictor(ImagePredictor):
    def __init__(self, model: nn.Module, data: ClassifyData, device: Device, batch_size: int) -> None:
        super().__init__(batch_size)
        assert data.classes and data.image_size
        self._model, self.classes = model.eval(), data.classes
        self._data, self._device = data, device
        self._crop = CenterCrop(data.image_size, data.val_crop)

    def load(self, item: Any) -> np.ndarray:
        return self._crop.fit(self.read(item))

    def answer(self, images: list[np.ndarray], inputs: list[str | int]) -> list[dict[str, Any]]:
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
