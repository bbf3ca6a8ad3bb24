"""A split of frames with their labels and cameras, and the batches that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import xxhash
from PIL import Image

from stoker.media.encoded import BadFile
from stoker.nn.pixels import stack
from stoker.seeding import Stream, generator
from stoker.tasks.detect3d.coding import Coder, collate
from stoker.tasks.detect3d.framing import Placement, Size, random_tones
from stoker.tasks.detect3d.kitti import Scenes
from stoker.tasks.detect3d.spec import Detect3dSpec
from stoker.tasks.image_splits import ImagePart, StoredImages
from stoker.tasks.protocol import Batch, Step, Unit
from stoker.tasks.vision import size_at


@dataclass
class Part(ImagePart):
    """Its arrays go by position in the store."""

    scenes: Scenes
    cameras: np.ndarray
    sizes: np.ndarray

    @cached_property
    def used(self) -> np.ndarray:
        """Which of the objects belong to its frames."""
        return np.isin(self.scenes.owners, self.positions)


class Frames(StoredImages[Part]):
    """`sizes` are the input's over the run, and `weights` those of the classes."""

    def __init__(
        self, parts: Sequence[Part], spec: Detect3dSpec, coder: Coder, sizes: list[Size], weights: np.ndarray
    ) -> None:
        super().__init__(parts)
        self._train, self._coder, self.sizes, self._weights = spec.train, coder, sizes, weights
        content = xxhash.xxh3_128(self.digests.tobytes())
        for part in parts:
            content.update(" ".join(part.scenes.types[part.used]).encode())
            content.update(np.diff(part.scenes.starts)[part.positions].tobytes())
            content.update(part.scenes.values[part.used].tobytes() + part.cameras[part.positions].tobytes())
        self.fingerprint = content.hexdigest()

    def batch(self, units: Sequence[Unit], step: Step | None) -> Batch:
        images, cameras, targets, frames, skipped = [], [], [], [], []
        for unit in units:
            part, position = self.locate(unit.indices[0])
            try:
                image = Image.fromarray(part.images.values(position))
            except BadFile as error:
                skipped.append(part.images.files.fault(part.images.rows[position], str(error)))
                continue
            original, tones = tuple(part.sizes[position].tolist()), None
            placement, objects = Placement.plain(original, self.sizes[-1]), part.scenes.frame(position)
            if step:
                rng = generator(self._train.seed, Stream.AUGMENT, step.number, unit.position)
                placement = Placement.random(original, size_at(self.sizes, step), self._train, rng)
                tones = random_tones(self._train.colour or 0, rng)
            images.append(torch.from_numpy(placement.pixels(image, tones)).permute(2, 0, 1))
            cameras.append(placement.camera(part.cameras[position]))
            targets.append(
                self._coder.encode(placement.objects(objects), cameras[-1], placement, self._weights)
            )
            frames.append((unit.indices[0], placement, objects))
        if not images:
            return Batch({}, 0, skipped=skipped)
        tensors, counts = collate(targets)
        tensors |= {"images": stack(images), "camera": torch.tensor(np.stack(cameras), dtype=torch.float32)}
        facts = {} if step else {"frames": frames, "counts": counts}
        return Batch(tensors, len(images), counts | {"teacher": len(images)}, skipped, facts)
