"""Lays curves out for an SVG chart."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker import wording
from stoker.reporting.history import Curve

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 58, 466, 10, 194
MOST_POINTS, MOST_DOTS = 300, 40
TRAINING_NAMES = {"lr": "learning rate", "grad_norm": "gradient norm"}


class Line(NamedTuple):
    label: str
    colour: int
    points: list[tuple[float, float]]
    has_dots: bool


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    columns: list[tuple[float, str]]  # the ticks
    rows: list[tuple[float, str]]
    hover: str  # JSON: for each line its label, and the x, y, step and value of each point


def chart(title: str, name: str, curves: Sequence[tuple[str, int, Curve]]) -> Chart | None:
    """Of the metric `name`. Each curve has a label and a colour."""
    curves = [
        (label, colour, curve.thinned(MOST_POINTS)) for label, colour, curve in curves if len(curve.steps)
    ]
    if not curves:
        return None
    steps, values = (np.concatenate(own) for own in zip(*(curve for *_, curve in curves), strict=True))
    across, levels = _ticks(0, max(4, steps.max())), _ticks(values.min(), values.max())
    is_share = name not in TRAINING_NAMES and wording.is_share(name)

    def placed(own: Curve) -> list[tuple[float, float]]:
        xs = np.interp(own.steps, (0, max(4, steps.max())), (LEFT, RIGHT))
        ys = np.interp(own.values, levels[[0, -1]], (BOTTOM, TOP))
        return list(zip(xs.round(1).tolist(), ys.round(1).tolist(), strict=True))

    def shown(value: float) -> str:
        return f"{value:.4g}" if name in TRAINING_NAMES else wording.metric(name, value)

    lines = [
        Line(label, colour, placed(curve), len(curve.steps) <= MOST_DOTS) for label, colour, curve in curves
    ]
    hover = [
        [
            line.label,
            [
                [*point, f"{step:,.0f}", shown(value)]
                for point, step, value in zip(line.points, *curve, strict=True)
            ],
        ]
        for line, (*_, curve) in zip(lines, curves, strict=True)
    ]
    across = across[across <= max(4, steps.max())]
    columns = [
        (x, f"{step:,.0f}") for (x, _), step in zip(placed(Curve(across, across)), across, strict=True)
    ]
    rows = [
        (y, f"{100 * level:.5g}%" if is_share else f"{level:.5g}")
        for (_, y), level in zip(placed(Curve(levels, levels)), levels, strict=True)
    ]
    return Chart(title, lines, columns, rows, json.dumps(hover, separators=(",", ":")))


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that enclose the range."""
    if high - low < 1e-4 * abs(high) or high == low:
        low, high = low - 0.1 * abs(low), high + (0.1 * abs(high) or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    apart = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5)
    return apart * np.arange(math.floor(low / apart + 1e-9), math.ceil(high / apart - 1e-9) + 1)
