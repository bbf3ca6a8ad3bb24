"""Says what is wrong with a split as a whole, and takes the priors from the training labels."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from stoker import wording
from stoker.errors import DataError
from stoker.spec import rounded
from stoker.tasks.detect3d import geometry, overlaps
from stoker.tasks.detect3d.evaluation import meets, too_few_note
from stoker.tasks.detect3d.framing import OFF_CENTRE, fitted, is_off_centre
from stoker.tasks.detect3d.kitti import BOX, DEPTH, DONT_CARE, SOLID
from stoker.tasks.detect3d.samples import Part
from stoker.tasks.detect3d.spec import Detect3dSpec, class_key
from stoker.tasks.protocol import Data

KITTI_TYPES = {"car", "van", "truck", "pedestrian", "person_sitting", "cyclist", "tram", "misc", DONT_CARE}
# A 2D box fits its 3D box within this overlap, factor between heights, and share of the height between tops.
LEAST_IOU, MOST_FACTOR, MOST_DROP = 0.25, 1.6, 0.35
DIGITS = 4
LEAST_SPREAD = 0.1  # of the mean depth


def _objects(parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray]:
    return (
        np.concatenate([part.scenes.types[part.used] for part in parts]),
        np.concatenate([part.scenes.values[part.used] for part in parts]),
    )


def class_counts(parts: Sequence[Part], classes: list[str]) -> np.ndarray:
    """How often an epoch meets each."""
    own = [[(part.scenes.types[part.used] == class_key(name)).sum() for name in classes] for part in parts]
    return np.array([part.weight for part in parts]) @ own


def fill_priors(spec: Detect3dSpec, parts: Sequence[Part]) -> None:
    """Without an object they are placeholders, and `review` or the faults refuse the data."""
    assert spec.data.image_size
    (types, values), keys = _objects(parts), list(map(class_key, spec.data.classes))
    is_wanted = np.isin(types, keys) & (values[:, DEPTH] > geometry.NEAR)
    types, solids = types[is_wanted], values[is_wanted, SOLID]
    if not len(solids):
        types, solids = np.array([""]), np.ones((1, 7))
    sizes = {
        name: tuple(
            rounded(side, DIGITS)
            for side in (solids[types == key] if key in types else solids)[:, :3].mean(0)
        )
        for name, key in zip(spec.data.classes, keys, strict=True)
    }
    focals = [
        part.cameras[at, 1, 1] * fitted(part.sizes[at], spec.data.image_size)[0] / part.sizes[at, 0]
        for part in parts
        for at in part.positions
    ]
    depths = solids[:, 5]
    spec.model.fill(
        size_priors=sizes,
        depth_prior=(
            rounded(depths.mean(), DIGITS),
            rounded(max(depths.std(), LEAST_SPREAD * depths.mean()), DIGITS),
        ),
        focal_prior=rounded(float(np.median(focals or [1])), DIGITS),
    )


def review(role: str, parts: Sequence[Part], spec: Detect3dSpec, data: Data) -> None:
    if not any(map(len, parts)):
        return
    (types, values), classes = _objects(parts), spec.data.classes
    seen, place = Counter(types.tolist()), (getattr(spec.data, role) or spec.data.train)[0]
    counts = {name: seen[class_key(name)] for name in classes}
    data.findings.setdefault("objects", {})[role] = counts
    if not any(counts.values()) and (spec.data.skip_bad or not data.faults):
        shown = ", ".join(name for name, _ in seen.most_common(10) if name != DONT_CARE)
        fix = f"Name your own, as in data.classes=[{shown}]" if shown else "Give frames with objects"
        if role == "val" and spec.data.val is None:
            raise DataError(
                place, "the frames that were held out have no object", "Give data.val, or raise data.holdout"
            )
        raise DataError(place, f"no {role} object is one of {', '.join(classes)}", fix)
    if absent := [name for name in classes if not counts[name]]:
        data.warnings.append(f"No {role} object for {len(absent)} of the classes: {', '.join(absent[:5])}.")
    if others := sorted(seen.keys() - KITTI_TYPES - set(map(class_key, classes))):
        listing = ", ".join(f"{name} ({seen[name]:,})" for name in others[:10])
        data.warnings.append(
            f"These {role} types are not in data.classes, and count as background: {listing}."
        )
    if role != "train":
        moderate = Counter(types[meets(values, "moderate")].tolist())
        if note := too_few_note({name: moderate[class_key(name)] for name in classes if counts[name]}):
            data.notes.append(f"The {role} set is small. {note}")
    off_centre = [
        part.images.files.name(part.images.rows[at])
        for part in parts
        for at in part.positions
        if part.sizes[at].prod() > 1 and is_off_centre(part.cameras[at], part.sizes[at, 1])
    ]
    if off_centre:
        data.warnings.append(
            f"In {wording.counted(len(off_centre), f'{role} frame')}, such as {off_centre[0]}, {OFF_CENTRE}."
        )
    widths, lengths = values[types == "car", SOLID][:, 1:3].T
    if 2 * np.sum(widths > lengths) > len(widths):
        raise DataError(
            place, f"most {role} cars are wider than long", "Write sizes as height, width, length"
        )
    if misfits := _misfits(parts, list(map(class_key, classes))):
        cause = (
            f"{len(misfits):,} of {wording.counted(sum(counts.values()), f'{role} object')} have a 3D box "
            f"that does not show where their 2D box is, as in {misfits[0]}"
        )
        fix = (
            "Check that P2 is for images of this size, and that labels give height, width, length "
            "and the bottom centre, in metres and in the camera's frame"
        )
        if 2 * len(misfits) > sum(counts.values()):
            raise DataError(place, cause, fix)
        data.warnings.append(f"{cause}. {fix}.")


def _misfits(parts: Sequence[Part], keys: list[str]) -> list[str]:
    """The image of each object whose label, camera and image disagree."""
    names = []
    for part in parts:
        for at in (at for at in part.positions if part.sizes[at].prod() > 1):  # or it went bad in the run
            objects = part.scenes.frame(at)
            values = objects.values[np.isin(objects.types, keys)]
            drawn = geometry.clipped(geometry.outlines(values[:, SOLID], part.cameras[at]), *part.sizes[at])
            one, other = (boxes[:, 3] - boxes[:, 1] for boxes in (drawn, values[:, BOX]))
            fits = overlaps.box_iou(np.nan_to_num(drawn), values[:, BOX]) > LEAST_IOU
            fits &= np.maximum(one, other) < MOST_FACTOR * np.minimum(one, other)
            fits &= np.abs(drawn[:, 1] - values[:, BOX][:, 1]) < MOST_DROP * one
            fits |= ~(overlaps.area(drawn) > 0) & (other <= 0)  # labels from a lidar go all the way round
            names += [part.images.files.name(part.images.rows[at])] * int((~fits).sum())
    return names
