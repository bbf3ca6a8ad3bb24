"""The default recipe: MonoDLE's and MonoCon's targets, with a depth that follows the focal length."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from stoker.tasks.detect3d import geometry
from stoker.tasks.detect3d.coding import Coder, Decoded, Targets, add_bump, focal_loss, to_cells, to_pixels
from stoker.tasks.detect3d.evaluation import lookalike
from stoker.tasks.detect3d.framing import Placement
from stoker.tasks.detect3d.kitti import BOX, DEPTH, DONT_CARE, SOLID, Objects
from stoker.tasks.detect3d.spec import class_key

BINS = 12
BIN_WIDTH = 2 * math.pi / BINS
# The network's values. Those before LOG_DEPTH have an L1 loss, with these weights.
OFFSET, SIZE, EDGES, CORNERS, TURNS = slice(0, 2), slice(2, 5), slice(5, 9), slice(9, 25), slice(25, 37)
LOG_DEPTH, LOG_DOUBT, BIN = 37, 38, slice(39, 51)
L1_TERMS = {"offset": (OFFSET, 1.0), "size": (SIZE, 2.0), "box": (EDGES, 1.0), "corners": (CORNERS, 0.25)}
FIRST_DOUBT, LEAST_DOUBT = 0.3, 0.005  # as shares of the depth
DEPTH_WEIGHT = 1.0
DEPTH_TOLERANCE = 0.5  # metres: a score includes the odds that the depth is this near
SIGMA_SHARE, LEAST_SIGMA = 0.09, 0.5  # of the 2D box, and in cells
FARTHEST_CORNER = 4  # in heights of its object; one that is nearly beside the camera goes to infinity
MOST_LOG = 8
AROUND = np.array([(x, y) for y in (0, -1, 1) for x in (0, -1, 1)])
AROUND_WEIGHTS = 0.5 ** np.abs(AROUND).sum(1)


class Centred(Coder):
    """An object peaks at its projected centre. The cells around learn it too, as the peak may land there."""

    channels = BIN.stop

    def encode(
        self, objects: Objects, camera: np.ndarray, placement: Placement, weights: np.ndarray
    ) -> Targets:
        heat, numbers, shown = self.empty_map(placement), self.class_numbers(objects), placement.shown
        boxes = to_cells(objects.values[:, BOX].clip(np.tile(shown[:2], 2), np.tile(shown[2:], 2) - 1))
        in_view = (boxes[:, 2:] > boxes[:, :2]).all(1)
        chosen = np.flatnonzero(in_view & (numbers >= 0) & (objects.values[:, DEPTH] > geometry.NEAR))
        chosen = chosen[np.argsort(objects.values[chosen, DEPTH], kind="stable")]
        solids, numbers, own = objects.values[chosen, SOLID], numbers[chosen], boxes[chosen]
        # A centre outside the picture peaks at its edge.
        centres = to_cells(geometry.projected(geometry.centres(solids), camera)[0])
        peaks = centres.clip(own[:, :2], own[:, 2:]).astype(int)
        for number, peak, box in zip(numbers, peaks, own, strict=True):
            sigmas = np.maximum(SIGMA_SHARE * (box[2:] - box[:2]), LEAST_SIGMA)
            add_bump(heat[number], peak, sigmas, np.ceil(3 * sigmas).astype(int))
        background = np.square(np.square(1 - heat))
        self._excuse(background, objects.types[in_view], boxes[in_view], own)

        owners, places, cells = _cells_around(peaks, heat.shape[1:])
        shares = AROUND_WEIGHTS[places] / np.bincount(owners, AROUND_WEIGHTS[places])[owners]
        rows = self._wanted(solids[owners], own[owners], cells, numbers[owners], camera)
        own_weights = weights[numbers[owners]]
        rows |= {"cells": cells, "classes": numbers[owners], "peaks": own_weights * (places == 0)}
        rows["weights"] = own_weights * shares
        return Targets(
            background, rows, dict.fromkeys(("heat", "depth", "angle", *L1_TERMS), rows["peaks"].sum())
        )

    def _excuse(
        self, background: np.ndarray, types: np.ndarray, boxes: np.ndarray, wanted: np.ndarray
    ) -> None:
        """The evaluation does not count a peak on a van or in a DontCare region as false, nor does this."""

        def cells_of(box: np.ndarray) -> tuple[slice, slice]:
            return slice(int(box[1]), int(box[3]) + 1), slice(int(box[0]), int(box[2]) + 1)

        for number, key in enumerate(map(class_key, self.classes)):
            is_excused = np.zeros(background.shape[1:], bool)
            for box in boxes[np.isin(types, (DONT_CARE, lookalike(key, self.classes))) & (types != key)]:
                is_excused[cells_of(box)] = True
            for box in wanted:
                is_excused[cells_of(box)] = False
            background[number][is_excused] = 0

    def _wanted(
        self,
        solids: np.ndarray,
        boxes: np.ndarray,
        cells: np.ndarray,
        numbers: np.ndarray,
        camera: np.ndarray,
    ) -> dict[str, np.ndarray]:
        wanted = np.zeros((len(cells), LOG_DEPTH + 1))
        known, middles = np.ones((len(cells), LOG_DEPTH)), cells + 0.5
        # Distances in the picture are in heights of the object, so that near and far ones look alike.
        unit = (to_cells(camera[1, 1] * self.sizes[numbers, 0] / solids[:, 5] - 0.5))[:, None]
        centres = to_cells(geometry.projected(geometry.centres(solids), camera)[0])
        wanted[:, OFFSET] = np.arcsinh(centres - middles)
        wanted[:, SIZE] = np.log(solids[:, :3] / self.sizes[numbers])
        wanted[:, EDGES] = np.hstack([middles - boxes[:, :2], boxes[:, 2:] - middles]) / unit
        pixels, depths = geometry.projected(geometry.corners(solids), camera)
        reaches = (to_cells(pixels) - centres[:, None]) / unit[..., None]
        wanted[:, CORNERS] = reaches.reshape(-1, 16)
        known[:, CORNERS] = np.repeat(
            (depths > geometry.NEAR) & (abs(reaches) < FARTHEST_CORNER).all(2), 2, 1
        )
        turns = geometry.wrapped(geometry.alphas(solids)[:, None] - BIN_WIDTH * np.arange(BINS))
        # Either of the two nearest bins may be chosen.
        wanted[:, TURNS], known[:, TURNS] = turns, abs(turns) < BIN_WIDTH
        wanted[:, LOG_DEPTH] = np.log(solids[:, 5] / self.depth * self.focal / camera[1, 1])
        return {"wanted": wanted, "known": known, "bins": abs(turns).argmin(1)}

    def losses(self, heat: Tensor, values: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        weights, errors = batch["weights"], (values[:, : LOG_DEPTH + 1] - batch["wanted"]).abs()
        sums, doubt = (errors[:, :LOG_DEPTH] * batch["known"] * weights[:, None]).sum(0), _doubt(values)
        # A Laplace distribution's negative log-likelihood, from its least.
        depth = math.sqrt(2) * errors[:, LOG_DEPTH] / doubt + (doubt / LEAST_DOUBT).log()
        bins = cross_entropy(values[:, BIN], batch["bins"], reduction="none")
        return {name: weight * sums[columns].sum() for name, (columns, weight) in L1_TERMS.items()} | {
            "heat": focal_loss(heat, batch),
            "depth": DEPTH_WEIGHT * (depth * weights).sum(),
            "angle": (bins * weights).sum() + sums[TURNS].sum(),
        }

    def decode(self, values: Tensor, cells: Tensor, sizes: Tensor, cameras: Tensor) -> Decoded:
        focal, middles, logs = cameras[..., 1, 1], to_pixels(cells + 0.5), values.clamp(-MOST_LOG, MOST_LOG)
        z = logs[..., LOG_DEPTH].exp() * focal * (self.depth / self.focal)
        # TensorRT and older opsets have no sinh.
        centres = to_pixels(cells + 0.5 + (logs[..., OFFSET].exp() - (-logs[..., OFFSET]).exp()) / 2)
        x, y = geometry.unprojected(centres[..., 0], centres[..., 1], z, cameras)
        size, chosen = sizes * logs[..., SIZE].exp(), values[..., BIN].argmax(-1, keepdim=True)
        alpha = (chosen * BIN_WIDTH + values[..., TURNS].gather(-1, chosen))[..., 0]
        place = torch.stack([x, y + size[..., 0] / 2, z, geometry.wrapped(alpha + torch.atan2(x, z))], -1)
        edges = values[..., EDGES] * (focal * sizes[..., 0] / z)[..., None]
        boxes = torch.cat([middles - edges[..., :2], middles + edges[..., 2:]], -1)
        sureness = 1 - (-math.sqrt(2) * DEPTH_TOLERANCE / (_doubt(values) * z)).exp()
        return Decoded(boxes, torch.cat([size, place], -1), sureness)


def _doubt(values: Tensor) -> Tensor:
    return LEAST_DOUBT + FIRST_DOUBT * values[..., LOG_DOUBT].clamp(max=MOST_LOG).exp()


def _cells_around(peaks: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell's object, its position in AROUND, and the cell. Peaks come first, then the earlier object."""
    first = np.sort(np.unique(peaks, axis=0, return_index=True)[1])
    places, owners = np.repeat(np.arange(len(AROUND)), len(first)), np.tile(first, len(AROUND))
    cells = peaks[owners] + AROUND[places]
    free = np.unique(cells, axis=0, return_index=True)[1]
    free = free[((cells[free] >= 0) & (cells[free] < shape[::-1])).all(1)]
    return owners[free], places[free], cells[free]
