import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import cli
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.tasks.detect3d import overlaps
from stoker.tasks.detect3d.demo import write_scenes
from stoker.tasks.detect3d.evaluation import DIFFICULTIES, evaluate
from stoker.tasks.detect3d.kitti import Objects, Scenes


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: value for name, inner in tree.items() for key, value in flat(inner, (*path, name)).items()}


@pytest.mark.parametrize("results", ["results", "results_frustum"])
def test_every_ap_is_the_devkits(real_data, results):
    folder = real_data / "kitti-eval"
    expected = json.loads((folder / "expected.json").read_text())
    scores = json.loads(cli("score", "detect3d", folder / "label_2", folder / results, "--json").stdout)
    percent = {key: value and 100 * value for key, value in flat(scores["ap"]).items()}
    assert percent == pytest.approx(flat(expected["ap"][results]), abs=0.001)
    assert scores["valid_ground_truth"] == expected["valid_ground_truth"]
    assert scores["car_3d_moderate"] == scores["ap"]["Car"]["3d"]["R40"]["moderate"]


def slow_precisions(frames, level):
    """Car's 2D curve, one frame, threshold and object at a time."""
    least, occluded, truncated = DIFFICULTIES[level]

    def match(truths, founds, threshold):
        free, scores = [one for one in founds if threshold is None or one[1][14] >= threshold], []
        free = [
            (row, row[6] - row[4] >= least) for name, row in free if name == "car" or row[6] - row[4] < least
        ]
        for name, row in (one for one in truths if one[0] in ("car", "van")):
            ious = [overlaps.box_iou(row[None, 3:7], own[None, 3:7])[0] for own, _ in free]
            near = [at for at, iou in enumerate(ious) if iou > 0.7]
            if near:
                merits = [free[at][0][14] if threshold is None else ious[at] * free[at][1] for at in near]
                own, is_valid = free.pop(near[int(np.argmax(merits))])
                scores += [own[14]] * bool(is_valid and counts(name, row))
        regions = [row[None, 3:7] for name, row in truths if name == "dontcare"]
        false = [row[None, 3:7] for row, is_valid in free if is_valid]
        excused = [
            any(overlaps.shared_area(box, one) / overlaps.area(box) > 0.7 for one in regions) for box in false
        ]
        return scores, excused.count(False)

    def counts(name, row):
        return name == "car" and row[6] - row[4] > least and row[1] <= occluded and row[0] <= truncated

    total = sum(counts(*one) for truths, _ in frames for one in truths)
    scores, recall, curve = sorted((s for one in frames for s in match(*one, None)[0]), reverse=True), 0, []
    for at, score in enumerate(scores):
        if at == len(scores) - 1 or not (at + 2) / total - recall < recall - (at + 1) / total:
            recall, results = recall + 1 / 40, [match(*one, score) for one in frames]
            hits = sum(len(own) for own, _ in results)
            curve.append(hits / max(1, hits + sum(false for _, false in results)))
    return [max([0, *curve[at:]]) for at in range(41)]


@given(st.integers(0, 10_000))
def test_crowded_frames_with_ties_score_as_one_object_at_a_time_does(seed):
    rng = np.random.default_rng(seed)

    def objects(types):
        values = np.zeros((count := rng.integers(0, 7), 15))
        values[:, 1], values[:, 14] = rng.choice([0, 0, 0, 2], count), rng.integers(0, 5, count)
        values[:, 3], values[:, 6] = rng.choice([0, 4, 8], count), rng.choice([24, 25, 28, 40, 44], count)
        values[:, 5] = 40
        return Objects(rng.choice(types, count), values)

    frames = [
        (objects(["car", "car", "car", "van", "dontcare"]), objects(["car", "car", "tram"])) for _ in range(4)
    ]
    ap = evaluate(*map(Scenes.of, zip(*frames, strict=True)), ["Car"], {})["ap"]["Car"]["2d"]
    listed = [[list(zip(*side, strict=True)) for side in frame] for frame in frames]
    for level in DIFFICULTIES:
        curve = slow_precisions(listed, level)
        assert (ap["R40"][level], ap["R11"][level]) == pytest.approx(
            (np.mean(curve[1:]), np.mean(curve[::4]))
        )


def test_overlaps_of_known_solids():
    cube = [2, 2, 2, 0, 0, 10, 0]
    others = [[2, 2, 2, 0, 0, 10, np.pi / 4], [2, 2, 2, 1, 1, 10, np.pi], [2, 2, 2, 2, 0, 10, 0], [-1] * 7]
    bev, volume = overlaps.solid_ious(np.array([cube] * 4, float), np.array(others, float))
    assert bev == pytest.approx([2**-0.5, 1 / 3, 0, 0])
    assert volume == pytest.approx([2**-0.5, 1 / 7, 0, 0])


def test_a_full_turn_changes_no_overlap():
    solids = np.array([[1.86, 1.46, 4.34, -2.4, 1.5, 8.13, -0.39]] * 3)
    turned = solids + np.outer([-1, 0, 1], [0, 0, 0, 0, 0, 0, 2 * np.pi])
    assert np.array(overlaps.solid_ious(solids, turned)) == pytest.approx(1)


@pytest.fixture
def perfect():
    write_scenes(Path("truth"), {"val": 60}, (96, 288))
    Path("found").mkdir()
    for path in Path("truth/training/label_2").iterdir():
        Path("found", path.name).write_text(path.read_text().replace("\n", " 1.0\n"))


def test_labels_as_their_own_results_score_all_that_their_count_allows(perfect):
    scores = stoker.score("detect3d", "truth", "found")
    cyclists = scores["valid_ground_truth"]["Cyclist"]["moderate"]
    assert (scores["car_3d_moderate"], scores["recall"], scores["depth_error"]) == (1, 1, 0)
    assert scores["cyclist_3d_moderate"] == pytest.approx((cyclists - 1) / 40)
    assert (
        f"Cyclist has {cyclists}"
        in cli("score", "detect3d", "truth/training/label_2", "truth/training/label_2").stdout
    )


def test_a_missing_result_is_an_error_and_a_list_picks_the_frames(perfect):
    Path("found/000003.txt").unlink()
    assert (
        "000003: this frame has no result file" in cli("score", "detect3d", "truth", "found", status=2).stderr
    )
    Path("ids.txt").write_text("1\n000002\n2")
    assert stoker.score("detect3d", "truth", "found", "data.val=ids.txt")["samples"] == 2
    shutil.copy("truth/training/label_2/000003.txt", "found")
    with pytest.raises(stoker.InputError, match=r"000003.txt: an object has no score"):
        stoker.score("detect3d", "truth", "found")
    with pytest.raises(
        stoker.InputError, match=r"no object is one of Boat\. Set data\.classes: car, cyclist"
    ):
        stoker.score("detect3d", "truth", "found", "data.classes=Boat", "data.val=ids.txt")


def test_scoring_does_not_import_torch(perfect):
    code = "import stoker, sys; stoker.score('detect3d', 'truth', 'found'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
