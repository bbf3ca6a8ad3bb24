"""Scores the KITTI result files that any tool wrote. It needs no torch."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from stoker.errors import DataError
from stoker.spec_loader import load_spec
from stoker.tasks.detect3d.evaluation import evaluate
from stoker.tasks.detect3d.kitti import SCORE, Scenes, read_objects
from stoker.tasks.detect3d.layout import LABELS, Folder, child, find_folder, frame_key, listed_frames
from stoker.tasks.detect3d.spec import Detect3dData, class_key

RESULTS = "results"


def score(truth: Path, predicted: Path, keys: dict[str, Any]) -> dict[str, Any]:
    data = cast(Detect3dData, load_spec("detect3d", keys | {"data.train": truth}).data)
    labels = Folder(find_folder(truth, LABELS) or truth)
    results = Folder(child(predicted, RESULTS, "data") or predicted)
    listed = [listed_frames(source.path, labels) for source in data.val or () if source.path]
    frames = list(dict.fromkeys(frame for own in listed for _, frame in own)) or labels.frames()
    if not frames:
        raise DataError(labels.path, "it holds no label file", "Give a folder such as label_2")
    fix = "Add it, or list the frames to score in data.val=FILE"
    for frame in () if listed else results.frames():
        if frame_key(frame) not in labels.files:
            raise DataError(results.file(frame, "result"), f"it has no label file in {labels.path}", fix)
    files = [
        (labels.file(frame, "label file", fix), results.file(frame, "result file", fix)) for frame in frames
    ]
    true = Scenes.of([read_objects(path) for path, _ in files])
    found = Scenes.of([read_objects(path, has_scores=True) for _, path in files])
    if not set(map(class_key, data.classes)) & set(true.types):
        shown = ", ".join(sorted(set(true.types))[:10]) or "none"
        raise DataError(
            labels.path, f"no object is one of {', '.join(data.classes)}", f"Set data.classes: {shown}"
        )
    unscored = np.isnan(found.values[:, SCORE])
    if unscored.any() and not unscored.all():
        path = files[found.owners[unscored][0]][1]
        raise DataError(path, "an object has no score, and others have", "End each line with its score")
    found.values[unscored, SCORE] = 1
    metrics = evaluate(true, found, data.classes, data.min_iou)
    metrics["notes"] += ["The results have no scores, so all count as equally sure."] * bool(unscored.any())
    return metrics
