"""How much pairs of boxes overlap: in the picture, from above, and in space."""

import numpy as np
import shapely

from stoker.tasks.detect3d.geometry import corners

GRID = 1e-9  # metres. Without one, edges that all but coincide can give an empty overlap.


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def shared_area(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (np.minimum(one[:, 2:], other[:, 2:]) - np.maximum(one[:, :2], other[:, :2])).clip(0).prod(1)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(np.shape(part)), where=whole > 0)


def box_iou(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    shared = shared_area(one, other)
    return ratio(shared, area(one) + area(other) - shared)


def solid_ious(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the footprints, and of the volumes."""
    reach = (np.hypot(one[:, 1], one[:, 2]) + np.hypot(other[:, 1], other[:, 2])) / 2
    near = np.hypot(one[:, 3] - other[:, 3], one[:, 5] - other[:, 5]) < reach
    near &= (one[:, :3] > 0).all(1) & (other[:, :3] > 0).all(1)
    shared = np.zeros(len(one))
    footprints = (shapely.polygons(corners(solids[near])[:, :4, ::2]) for solids in (one, other))
    shared[near] = shapely.area(shapely.intersection(*footprints, grid_size=GRID))
    top = np.maximum(one[:, 4] - one[:, 0], other[:, 4] - other[:, 0])
    volume = shared * (np.minimum(one[:, 4], other[:, 4]) - top).clip(0)
    return (
        ratio(shared, one[:, 1:3].prod(1) + other[:, 1:3].prod(1) - shared),
        ratio(volume, one[:, :3].prod(1) + other[:, :3].prod(1) - volume),
    )
