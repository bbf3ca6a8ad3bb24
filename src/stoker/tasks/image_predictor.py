"""The inputs that every predictor of images takes."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stoker.errors import InputError
from stoker.media.encoded import BadFile, read_file, walk_files
from stoker.media.images import decode, from_array, is_image, to_rgb
from stoker.tasks.protocol import Predictor


class ImagePredictor(Predictor):
    """Takes paths of files or folders, files' bytes, PIL images, and arrays of height x width x channels."""

    outputs: ClassVar[tuple[str, ...]] = ()  # the files and folders that it writes

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.folder: Path | None = None
        self._taken: set[str] = set()
        self._given: list[Path] = []  # the folders among the inputs

    @abstractmethod
    def load(self, item: Any) -> Any:
        """Runs on a thread, and raises BadFile."""

    @abstractmethod
    def answer(self, images: list[Any], inputs: list[str | int]) -> list[dict[str, Any]]:
        """For what `load` made. An input is a path, or else a position."""

    def __call__(self, inputs: Any) -> Any:
        is_one = not self.is_several(inputs)
        results = self.predict_all([inputs] if is_one else inputs)
        return results[0] if is_one and not is_folder(inputs) else results

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        self._given = []
        numbered = enumerate(self._expand(inputs))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            while chunk := list(islice(numbered, self.batch_size)):
                names = [self.name(item) or at for at, item in chunk]
                loaded = list(pool.map(self._load, [item for _, item in chunk]))
                good = [at for at, image in enumerate(loaded) if not isinstance(image, str)]
                fitted, given = [loaded[at] for at in good], [names[at] for at in good]
                answers = iter(self.answer(fitted, given) if good else [])
                for name, image in zip(names, loaded, strict=True):
                    yield {"input": name} | ({"error": image} if isinstance(image, str) else next(answers))

    def write_to(self, folder: Path) -> None:
        for inner in (folder / name for name in self.outputs):
            if inner.is_file() or any(inner.glob("*")):
                raise InputError(f"{inner} exists. Choose another --out.")
        self.folder = folder

    def name(self, item: Any) -> str | None:
        return os.fspath(item) if isinstance(item, str | os.PathLike) else None

    def read(self, item: Any) -> Image.Image:
        if is_folder(item):
            raise BadFile("the folder holds no image")
        if isinstance(item, str | os.PathLike):
            item = read_file(os.fspath(item))
        if isinstance(item, Tensor):
            item = item.detach().cpu()
        if isinstance(item, bytes):
            return decode(item)
        return to_rgb(item) if isinstance(item, Image.Image) else from_array(np.asarray(item))

    def stem(self, given: str | int) -> str:
        """Its path from the folder that was given. Inputs from several folders may share one."""
        if self.folder is None:
            return ""
        path = Path(str(given))
        inner = (path.relative_to(folder) for folder in reversed(self._given) if path.is_relative_to(folder))
        own = (
            next((one for one in inner if ".." not in one.parts), Path(path.name)).with_suffix("").as_posix()
        )
        choices = (f"{own}-{number}" if number > 1 else own for number in count(1))
        stem = next(one for one in choices if one.casefold() not in self._taken)
        self._taken.add(stem.casefold())
        return stem

    def place(self, name: str) -> Path:
        assert self.folder
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def _load(self, item: Any) -> Any:
        """A text is the cause of a failure."""
        try:
            return self.load(item)
        except BadFile as error:
            return str(error)

    def _expand(self, inputs: Iterable[Any]) -> Iterator[Any]:
        for item in inputs:
            self._given += [Path(item)] if is_folder(item) else []
            yield from (is_folder(item) and list(filter(is_image, walk_files(Path(item))))) or [item]


def is_folder(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).is_dir()
