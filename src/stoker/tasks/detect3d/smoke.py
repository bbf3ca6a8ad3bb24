"""SMOKE's targets and losses, as Paddle3D trains it."""

import math

import numpy as np
import torch
from torch import Tensor

from stoker.tasks.detect3d import geometry
from stoker.tasks.detect3d.coding import Coder, Decoded, Targets, add_bump, focal_loss, to_cells, to_pixels
from stoker.tasks.detect3d.framing import Placement
from stoker.tasks.detect3d.kitti import DEPTH, SOLID, Objects

LEAST_OVERLAP = 0.7
MOST_LOGIT = math.log(1 / 1e-4 - 1)
# Paddle3D divides the sum over a GPU's 8 images by 500. By the image, any batch weighs the terms alike.
DIVISOR_PER_IMAGE = 500 / 8
BOX_TERMS = ("angle", "size", "place", "box")


def radius(width: float, height: float) -> int:
    """How far a box's corners may move while it still overlaps itself by LEAST_OVERLAP."""
    sides, area, least = width + height, width * height, LEAST_OVERLAP
    shifted = (sides - math.sqrt(sides**2 - 4 * area * (1 - least) / (1 + least))) / 2
    shrunk = (sides - math.sqrt(sides**2 - 4 * area * (1 - least))) / 4
    grown = (math.sqrt(sides**2 + 4 * area * (1 - least) / least) - sides) / 4
    return max(0, math.floor(min(shifted, shrunk, grown)))


class Smoke(Coder):
    """Its values: a depth, an offset, three sizes, a sine and cosine, and the 2D box's width and height."""

    channels = 10

    def encode(
        self, objects: Objects, camera: np.ndarray, placement: Placement, weights: np.ndarray
    ) -> Targets:
        heat, numbers = self.empty_map(placement), self.class_numbers(objects)
        chosen = np.flatnonzero((numbers >= 0) & (objects.values[:, DEPTH] > geometry.NEAR))[
            : self.max_objects
        ]
        solids = objects.values[chosen, SOLID]
        boxes = geometry.clipped(to_cells(geometry.outlines(solids, camera)), *heat.shape[1:])
        in_view = (boxes[:, 2:] > boxes[:, :2]).all(1)
        solids, boxes, numbers = solids[in_view], boxes[in_view], numbers[chosen][in_view]
        cells, extents = ((boxes[:, :2] + boxes[:, 2:]) // 2).astype(int), boxes[:, 2:] - boxes[:, :2]
        peaks = weights[numbers]
        for row, (number, cell, extent) in enumerate(zip(numbers, cells, extents, strict=True)):
            peaks[row] *= heat[number, cell[1], cell[0]] < 1
            reach = np.full(2, radius(*extent))
            add_bump(heat[number], cell, (2 * reach + 1) / 6, reach)
        rows = {"cells": cells, "classes": numbers, "peaks": peaks, "solids": solids, "extents": extents}
        rows |= {"priors": self.sizes[numbers], "cameras": np.tile(camera, (len(cells), 1, 1))}
        # Its depth knows nothing of the focal length, so a zoomed image would teach a wrong one.
        rows["weights"] = np.outer(weights[numbers], [not placement.is_reframed] * 3 + [True])
        counts = {"heat": peaks.sum()} | dict.fromkeys(BOX_TERMS, DIVISOR_PER_IMAGE)
        return Targets(np.square(np.square(1 - heat)), rows, counts)

    def losses(self, heat: Tensor, values: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        true = batch["solids"]
        size, place, alpha = self._read(values, batch["cells"], batch["priors"], batch["cameras"])
        yaw = alpha + torch.atan2(true[:, 3], true[:, 5])
        # Each group of values is judged by the corners that it gives with the true values of the others.
        mixed = [(true[:, :6], yaw[:, None]), (size, true[:, 3:]), (true[:, :3], place, true[:, 6:])]
        points = geometry.corners(torch.stack([true, *(torch.cat(parts, 1) for parts in mixed)], 1), torch)
        errors = (points[:, 1:] - points[:, :1]).abs().sum((2, 3))
        box = (values[:, 8:] - batch["extents"]).abs().sum(1, keepdim=True)
        sums = (torch.cat([errors, box], 1) * batch["weights"]).sum(0)
        return {"heat": focal_loss(heat.clamp(-MOST_LOGIT, MOST_LOGIT), batch)} | dict(
            zip(BOX_TERMS, sums, strict=True)
        )

    def decode(self, values: Tensor, cells: Tensor, sizes: Tensor, cameras: Tensor) -> Decoded:
        size, place, alpha = self._read(values, cells, sizes, cameras)
        yaw = geometry.wrapped(alpha + torch.atan2(place[..., 0], place[..., 2]))
        half = values[..., 8:].clamp(min=0) / 2
        boxes = to_pixels(torch.cat([cells + 0.5 - half, cells + 0.5 + half], -1))
        return Decoded(boxes, torch.cat([size, place, yaw[..., None]], -1), torch.ones_like(yaw))

    def _read(self, values: Tensor, cells: Tensor, sizes: Tensor, cameras: Tensor) -> tuple[Tensor, ...]:
        z, centre = self.depth + self.depth_spread * values[..., 0], to_pixels(cells + values[..., 1:3])
        size = sizes * (values[..., 3:6].sigmoid() - 0.5).exp()
        x, y = geometry.unprojected(centre[..., 0], centre[..., 1], z, cameras)
        alpha = torch.atan2(values[..., 6], values[..., 7]) - math.pi / 2
        return size, torch.stack([x, y + size[..., 0] / 2, z], -1), alpha
