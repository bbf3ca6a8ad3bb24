"""Boxes in KITTI's camera frame: metres, x right, y down, z forward.

A solid is a label's last seven numbers: height, width, length, the x, y and z of its bottom centre, and
its yaw. A camera is a 3x4 projection matrix. Functions with `xp` take arrays of NumPy or of torch.
"""

import math
from typing import Any

import numpy as np

NEAR = 0.1  # what is closer to the camera's plane has no sensible place in the picture
# The bottom four corners, then the top four. Corners 0, 1, 5 and 4 are the front.
EDGES = np.array(
    [(0, 1), (1, 2), (2, 3), (3, 0), (4, 5), (5, 6), (6, 7), (7, 4), (0, 4), (1, 5), (2, 6), (3, 7)]
)


def wrapped(angle: Any) -> Any:
    return (angle + math.pi) % (2 * math.pi) - math.pi


def corners(solids: Any, xp: Any = np) -> Any:
    """... x 8 x 3"""
    height, width, length, x, y, z, yaw = (solids[..., column] for column in range(7))
    along = xp.stack([length, length, -length, -length] * 2, -1) / 2
    across = xp.stack([width, -width, -width, width] * 2, -1) / 2
    cos, sin = xp.cos(yaw)[..., None], xp.sin(yaw)[..., None]
    xs, zs = x[..., None] + along * cos + across * sin, z[..., None] - along * sin + across * cos
    return xp.stack([xs, xp.stack([y] * 4 + [y - height] * 4, -1), zs], -1)


def centres(solids: np.ndarray) -> np.ndarray:
    return solids[..., 3:6] - solids[..., :1] * (0, 0.5, 0)


def alphas(solids: Any, xp: Any = np) -> Any:
    """The yaw against the line of sight, which is what a picture shows."""
    return wrapped(solids[..., 6] - xp.atan2(solids[..., 3], solids[..., 5]))


def mirrored(solids: np.ndarray) -> np.ndarray:
    return np.column_stack([solids[:, :3], -solids[:, 3], solids[:, 4:6], wrapped(math.pi - solids[:, 6])])


def projected(points: np.ndarray, camera: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pixels, and depths. Pixels of points nearer than NEAR are finite, and mean nothing."""
    scaled = points @ camera[:, :3].T + camera[:, 3]
    return scaled[..., :2] / np.maximum(scaled[..., 2:], NEAR), scaled[..., 2]


def unprojected(u: Any, v: Any, z: Any, cameras: Any) -> tuple[Any, Any]:
    """The x and y of the point with this z that shows at this pixel."""
    one, other = (cameras[..., row, :] - at[..., None] * cameras[..., 2, :] for row, at in enumerate((u, v)))
    rest, other_rest = (row[..., 2] * z + row[..., 3] for row in (one, other))
    determinant = one[..., 0] * other[..., 1] - one[..., 1] * other[..., 0]
    return (
        (one[..., 1] * other_rest - other[..., 1] * rest) / determinant,
        (other[..., 0] * rest - one[..., 0] * other_rest) / determinant,
    )


def visible_edges(solids: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """Solids x 12 x 2 ends x 2, in pixels. An edge is cut where it passes the camera, and NaN behind it."""
    ends = corners(solids)[:, EDGES]
    depths = projected(ends, camera)[1]
    is_behind, gaps = depths < NEAR, depths[..., ::-1] - depths
    share = np.divide(NEAR - depths, gaps, out=np.zeros_like(gaps), where=is_behind & (gaps != 0))
    pixels = projected(ends + share[..., None] * (ends[:, :, ::-1] - ends), camera)[0]
    pixels[is_behind.all(-1)] = np.nan
    return pixels


def outlines(solids: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """Each solid's bounds in the picture: left, top, right, bottom. NaN for one behind the camera."""
    pixels = visible_edges(solids, camera).reshape(len(solids), 2 * len(EDGES), 2)
    return np.hstack([np.fmin.reduce(pixels, 1), np.fmax.reduce(pixels, 1)])


def clipped(boxes: np.ndarray, height: float, width: float) -> np.ndarray:
    return boxes.clip(0, [width - 1, height - 1] * 2)
