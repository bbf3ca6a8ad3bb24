"""KITTI's official average precision, for all frames and score thresholds at once."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.tasks.detect3d import overlaps
from stoker.tasks.detect3d.kitti import (
    ALPHA,
    BOX,
    DEPTH,
    DONT_CARE,
    NO_ALPHA,
    OCCLUDED,
    SCORE,
    SOLID,
    TRUNCATED,
    Scenes,
)
from stoker.tasks.detect3d.spec import KINDS, class_key

# The least height in pixels, and the most occlusion and truncation.
DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
LOOKALIKES = {"car": "van", "pedestrian": "person_sitting"}
CAR_IOU, OTHER_IOU, FOUND_IOU = 0.7, 0.5, 0.5
SLOTS = 41
PAIRS_AT_A_TIME = 1 << 19


class Pairs(NamedTuple):
    """Truths and detections of one frame, by truth and then by detection."""

    truth: np.ndarray
    found: np.ndarray
    overlap: np.ndarray

    def where(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


def lookalike(key: str, classes: Sequence[str]) -> str:
    """The type that is neither right nor wrong to find as this class, unless it is a class itself."""
    other = LOOKALIKES.get(key, key)
    return key if other in map(class_key, classes) else other


def meets(values: np.ndarray, difficulty: str) -> np.ndarray:
    height, occluded, truncated = DIFFICULTIES[difficulty]
    return (
        (_heights(values) > height) & (values[:, OCCLUDED] <= occluded) & (values[:, TRUNCATED] <= truncated)
    )


def too_few_note(counts: Mapping[str, int]) -> str | None:
    """For the moderate objects of each class."""
    few = ", ".join(f"{name} has {count}" for name, count in counts.items() if count < SLOTS)
    return f"AP needs {SLOTS} moderate objects of a class to reach 100%: {few}." if few else None


def evaluate(
    truth: Scenes, found: Scenes, classes: Sequence[str], min_iou: Mapping[str, float]
) -> dict[str, Any]:
    pairs, given = _overlapping(truth, found), {class_key(name): iou for name, iou in min_iou.items()}
    has_alphas = not np.any(found.values[:, ALPHA] == NO_ALPHA)
    judges = {
        name: _Judge(truth, found, pairs, key, lookalike(key, classes), given.get(key) or _official_iou(key))
        for name, key in zip(classes, map(class_key, classes), strict=True)
    }
    ap = {name: judge.table(has_alphas) for name, judge in judges.items()}
    counts = {
        name: {level: int(judge.counted(level).sum()) for level in DIFFICULTIES}
        for name, judge in judges.items()
    }
    present = [name for name in classes if counts[name]["moderate"]]
    flat: dict[str, Any] = {}
    for kind in KINDS:
        own = {name: ap[name][kind]["R40"]["moderate"] for name in classes}
        flat |= {f"{class_key(name)}_{kind}_moderate": value for name, value in own.items()}
        flat[f"mean_{kind}_moderate"] = sum(own[name] for name in present) / max(1, len(present))
    hits = {name: len(judge.matches("3d").truth) for name, judge in judges.items()}
    moderate = {name: counts[name]["moderate"] for name in classes}
    flat |= {f"{class_key(name)}_recall": hits[name] / max(1, moderate[name]) for name in classes}
    errors = np.concatenate([judge.depth_errors() for judge in judges.values()])
    return flat | {
        "recall": sum(hits.values()) / max(1, sum(moderate.values())),
        "depth_error": float(errors.mean()) if len(errors) else None,
        "samples": len(truth.starts) - 1,
        "ap": ap,
        "min_iou": {name: judge.least for name, judge in judges.items()},
        "valid_ground_truth": counts,
        "notes": list(filter(None, [too_few_note(moderate)])),
    }


def _official_iou(key: str) -> float:
    return CAR_IOU if key == "car" else OTHER_IOU


def _heights(values: np.ndarray) -> np.ndarray:
    return np.abs(np.diff(values[:, BOX][:, 1::2]))[:, 0]


def _all_pairs(truth: Scenes, found: Scenes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    owners = truth.owners
    partners = np.diff(found.starts)[owners]
    cuts = np.searchsorted(np.cumsum(partners), np.arange(PAIRS_AT_A_TIME, partners.sum(), PAIRS_AT_A_TIME))
    for truths in np.split(np.arange(len(owners)), cuts):
        counts = partners[truths]
        firsts = found.starts[owners[truths]] - (np.cumsum(counts) - counts)
        yield np.repeat(truths, counts), np.repeat(firsts, counts) + np.arange(counts.sum())


def _overlapping(truth: Scenes, found: Scenes) -> dict[str, Pairs]:
    """By kind, and under DONT_CARE the share of a detection that such a region covers."""
    parts: dict[str, list[Pairs]] = {kind: [] for kind in (*KINDS, DONT_CARE)}
    is_region = truth.types == DONT_CARE
    for truths, founds in _all_pairs(truth, found):
        one, other = truth.values[truths], found.values[founds]
        covered = overlaps.ratio(
            overlaps.shared_area(one[:, BOX], other[:, BOX]), overlaps.area(other[:, BOX])
        )
        bev, volume = overlaps.solid_ious(one[:, SOLID], other[:, SOLID])
        values = {"2d": overlaps.box_iou(one[:, BOX], other[:, BOX]), "bev": bev, "3d": volume}
        for kind, own in (values | {DONT_CARE: covered * is_region[truths]}).items():
            parts[kind].append(Pairs(truths, founds, own).where(own > 0))
    return {kind: Pairs(*map(np.concatenate, zip(*own, strict=True))) for kind, own in parts.items()}


class _Judge:
    """Of one class."""

    def __init__(
        self, truth: Scenes, found: Scenes, pairs: dict[str, Pairs], key: str, lookalike: str, least: float
    ) -> None:
        self._truth, self._found, self._pairs, self.least = truth.values, found.values, pairs, least
        self._frames, self._scores = truth.owners, found.values[:, SCORE]
        self._is_true, self._is_claimed = truth.types == key, found.types == key
        self._takes_part = self._is_true | (truth.types == lookalike)
        regions = pairs[DONT_CARE]
        self._is_excused = np.isin(np.arange(len(self._scores)), regions.found[regions.overlap > least])

    def counted(self, difficulty: str) -> np.ndarray:
        return self._is_true & meets(self._truth, difficulty)

    def table(self, has_alphas: bool) -> dict[str, Any]:
        curves = {kind: {level: self._curves(kind, level) for level in DIFFICULTIES} for kind in KINDS}

        def averages(kind: str, row: int) -> dict[str, dict[str, float]]:
            return {
                name: {level: float(own[row, slots].mean()) for level, own in curves[kind].items()}
                for name, slots in (("R11", slice(None, None, 4)), ("R40", slice(1, None)))
            }

        table: dict[str, Any] = {kind: averages(kind, 0) for kind in reversed(KINDS)}
        return table | {"aos": averages("2d", 1) if has_alphas else None}

    def matches(self, kind: str) -> Pairs:
        """Each moderate object with the surest detection of its class that finds it."""
        pairs = self._pairs[kind]
        pairs = pairs.where(
            (pairs.overlap > FOUND_IOU)
            & self.counted("moderate")[pairs.truth]
            & self._is_claimed[pairs.found]
        )
        return pairs.where(self._assigned(pairs, self._scores[pairs.found], np.array([-np.inf]))[:, 0])

    def depth_errors(self) -> np.ndarray:
        pairs = self.matches("2d")
        true, guessed = self._truth[pairs.truth, DEPTH], self._found[pairs.found, DEPTH]
        return (np.abs(guessed - true) / np.abs(true).clip(1e-6))[(true > 0) & (guessed > 0)]

    def _curves(self, kind: str, difficulty: str) -> np.ndarray:
        """Precision and orientation similarity at each step of recall."""
        # A detection that is too small can use up a truth, whatever its class.
        is_small = _heights(self._found) < DIFFICULTIES[difficulty][0]
        is_valid, counted, pairs = self._is_claimed & ~is_small, self.counted(difficulty), self._pairs[kind]
        pairs = pairs.where(
            (pairs.overlap > self.least) & self._takes_part[pairs.truth] & (is_valid | is_small)[pairs.found]
        )
        scores, is_hit = self._scores[pairs.found], counted[pairs.truth] & is_valid[pairs.found]
        surest = self._assigned(pairs, scores, np.array([-np.inf]))[:, 0]
        thresholds = _thresholds(scores[surest & is_hit], int(counted.sum()))
        taken = self._assigned(pairs, pairs.overlap * is_valid[pairs.found], thresholds)

        can_be_false = is_valid & ~self._is_excused if kind == "2d" else is_valid
        above = can_be_false.sum() - np.searchsorted(np.sort(self._scores[can_be_false]), thresholds)
        hits = taken[is_hit].sum(0)
        claims = hits + above - taken[can_be_false[pairs.found]].sum(0)
        turns = self._truth[pairs.truth, ALPHA] - self._found[pairs.found, ALPHA]
        similarity = ((1 + np.cos(turns[is_hit])) / 2) @ taken[is_hit]
        curves = np.zeros((2, SLOTS))
        curves[:, : len(thresholds)] = overlaps.ratio(np.stack([hits, similarity]), claims)
        return np.maximum.accumulate(curves[:, ::-1], 1)[:, ::-1]

    def _assigned(self, pairs: Pairs, merit: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Pairs x thresholds. Each truth, in its file's order, takes the free detection of most merit.

        Frames are independent, so the first truths of all frames choose together, then the second ones.
        """
        taken = np.zeros((len(merit), len(thresholds)), bool)
        truths, of_pair = np.unique(pairs.truth, return_inverse=True)
        founds, found_of_pair = np.unique(pairs.found, return_inverse=True)
        frames = self._frames[truths]
        turns = (np.arange(len(truths)) - np.searchsorted(frames, frames))[of_pair]
        order = np.lexsort((pairs.found, -merit, pairs.truth, turns))
        is_free = self._scores[founds, None] >= thresholds
        for rows in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1) if len(order) else ():
            ranks = np.where(is_free[found_of_pair[rows]], np.arange(len(rows))[:, None], len(rows))
            best = np.minimum.reduceat(ranks, np.unique(pairs.truth[rows], return_index=True)[1])
            chosen, columns = rows[best[best < len(rows)]], np.nonzero(best < len(rows))[1]
            taken[chosen, columns] = True
            is_free[found_of_pair[chosen], columns] = False
        return taken


def _thresholds(scores: np.ndarray, objects: int) -> np.ndarray:
    """The scores at which recall comes nearest to each fortieth, with the devkit's own rounding."""
    thresholds, recall = [], 0.0
    for count, score in enumerate(np.sort(scores)[::-1].tolist(), 1):
        if count == len(scores) or (count + 1) / objects - recall >= recall - count / objects:
            thresholds.append(score)
            recall += 1 / (SLOTS - 1)
    return np.array(thresholds)
