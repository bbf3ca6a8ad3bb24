"""From images and their cameras to boxes: what validation, `predict` and an exported file all compute."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from stoker.tasks.detect3d import geometry
from stoker.tasks.detect3d.coding import Coder
from stoker.tasks.detect3d.framing import Placement
from stoker.tasks.detect3d.kitti import BOX, DEPTH, SCORE, Objects
from stoker.tasks.detect3d.networks import Detector
from stoker.tasks.detect3d.spec import class_key

COLUMNS = (
    *("class", "alpha", "left", "top", "right", "bottom"),
    *("height", "width", "length", "x", "y", "z", "yaw", "score"),
)
LEAST_SCORE = 0.01  # a higher cut would end the precision curve early
TIE_BREAK = 1e-5  # or two neighbours that bf16 rounds alike would both be peaks


class BoxFinder(nn.Module):
    """Gives images x `max_objects` x COLUMNS, with the strongest peak first."""

    sizes: Tensor

    def __init__(self, detector: Detector, coder: Coder) -> None:
        super().__init__()
        self.detector, self._coder = detector, coder
        self.register_buffer("sizes", torch.tensor(coder.sizes, dtype=torch.float32), persistent=False)

    def forward(self, images: Tensor, camera: Tensor) -> Tensor:
        features = self.detector.features(images)
        return self.boxes(features, self.detector.heat(features).float(), camera)

    def boxes(self, features: Tensor, heat: Tensor, camera: Tensor) -> Tensor:
        (classes, height, width), device = map(int, heat.shape[1:]), heat.device
        down, across = (torch.arange(side, device=device) % 3 for side in (height, width))
        heat = heat + TIE_BREAK * (3 * down[:, None] + across)
        peaks = torch.where(heat == max_pool2d(heat, 3, 1, 1), heat, -1e4).flatten(1)
        logits, places = peaks.topk(min(self._coder.max_objects, classes * height * width))
        numbers, rows = places // (height * width), places // width % height
        cells = torch.stack([places % width, rows], -1)
        values = self.detector.values.at(features, torch.arange(heat.shape[0], device=device)[:, None], cells)
        boxes, solids, sureness = self._coder.decode(
            values, cells, self.sizes.to(device)[numbers], camera[:, None]
        )
        first = torch.stack([numbers.float(), geometry.alphas(solids, torch)], -1)
        return torch.cat([first, boxes, solids, (logits.sigmoid() * sureness)[..., None]], -1)


def found_objects(rows: np.ndarray, placement: Placement, classes: list[str]) -> Objects:
    """One image's rows as KITTI's results, in the original's pixels and with the surest first."""
    # As a result file holds them, so that scoring the files gives what validation does.
    values = np.hstack([np.full((len(rows), 2), -1.0), rows[:, 1:]])
    values[:, BOX] = placement.restored(values[:, BOX])
    values = np.hstack([values[:, :SCORE].round(4), values[:, SCORE:].round(6)])
    boxes, order = values[:, BOX], np.argsort(-values[:, SCORE], kind="stable")
    is_kept = (
        (values[:, SCORE] >= LEAST_SCORE) & (values[:, DEPTH] > 0) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    )
    order = order[is_kept[order]]
    return Objects(np.array(list(map(class_key, classes)))[rows[order, 0].astype(int)], values[order])


def paired(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Each expected box beside the nearest actual one, as near ties change places. Faint ones count less."""
    scales, weights = (
        expected.abs().amax((0, 1)).clamp(min=1),
        (expected[..., -1:] / expected[..., -1].max().clamp(min=LEAST_SCORE)).square(),
    )
    actual, expected = actual / scales, expected / scales
    nearest = torch.cdist(expected, actual, p=1).argmin(2, keepdim=True)
    return weights * actual.gather(1, nearest.expand_as(expected)), weights * expected
