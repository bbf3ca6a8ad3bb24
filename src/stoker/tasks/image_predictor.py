"""The inputs that every predictor of images takes."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stoker.media.encoded import BadFile, read_file, walk_files
from stoker.media.images import decode, from_array, is_image, to_rgb
from stoker.tasks.protocol import Predictor


class ImagePredictor(Predictor):
    """Takes paths of files or folders, files' bytes, PIL images, and arrays of height x width x channels."""

    batch_size: int

    @abstractmethod
    def fit(self, image: Image.Image) -> Any:
        """Runs on a thread."""

    @abstractmethod
    def answer(self, images: list[Any], inputs: list[str | int]) -> list[dict[str, Any]]:
        """For what `fit` made. An input is a path, or else a position."""

    def __call__(self, inputs: Any) -> Any:
        is_one = not self.is_several(inputs)
        results = self.predict_all([inputs] if is_one else inputs)
        return results[0] if is_one and not is_folder(inputs) else results

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        numbered = enumerate(_expand(inputs))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            while chunk := list(islice(numbered, self.batch_size)):
                names = [os.fspath(item) if isinstance(item, str | os.PathLike) else at for at, item in chunk]
                loaded = list(pool.map(self._load, [item for _, item in chunk]))
                good = [at for at, image in enumerate(loaded) if not isinstance(image, str)]
                fitted, given = [loaded[at] for at in good], [names[at] for at in good]
                answers = iter(self.answer(fitted, given) if good else [])
                for name, image in zip(names, loaded, strict=True):
                    yield {"input": name} | ({"error": image} if isinstance(image, str) else next(answers))

    def _load(self, item: Any) -> Any:
        """A text is the cause of a failure."""
        try:
            if is_folder(item):
                return "the folder holds no image"
            if isinstance(item, str | os.PathLike):
                item = read_file(os.fspath(item))
            if isinstance(item, Tensor):
                item = item.detach().cpu()
            if isinstance(item, bytes):
                return self.fit(decode(item))
            return self.fit(to_rgb(item) if isinstance(item, Image.Image) else from_array(np.asarray(item)))
        except BadFile as error:
            return str(error)


def is_folder(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).is_dir()


def _expand(inputs: Iterable[Any]) -> Iterator[Any]:
    for item in inputs:
        yield from (is_folder(item) and list(filter(is_image, walk_files(Path(item))))) or [item]
