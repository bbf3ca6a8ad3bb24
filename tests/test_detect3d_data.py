import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_DETECTOR, cli, words
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stoker
from stoker.errors import DataError
from stoker.spec_loader import load_spec
from stoker.tasks.detect3d import centred, demo, geometry
from stoker.tasks.detect3d.coding import collate
from stoker.tasks.detect3d.framing import Placement
from stoker.tasks.detect3d.kitti import BOX, SOLID, Objects, read_camera, read_objects
from stoker.tasks.detect3d.smoke import Smoke, radius
from stoker.tasks.detect3d.task import Detect3d

CAR = "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59"
P2 = "721.5 0 609.5 44.8 0 721.5 172.8 0.2 0 0 1 0.003"
PRIORS = {
    "model.size_priors": {name: size for name, (size, _) in demo.KINDS.items()},
    "model.depth_prior": [20, 10],
    "model.focal_prior": 300,
    "model.max_objects": 50,
}
SPEC = load_spec(
    "detect3d",
    PRIORS | {"data.train": ".", "train.reframe": 0.8, "train.shift": 0.3, "train.zoom": [0.6, 1.7]},
)


@pytest.fixture
def keys():
    return TINY_DETECTOR | demo.write_scenes(Path("kitti"), {"train": 10, "val": 4})


def prepared(*keys):
    task = Detect3d(load_spec("detect3d", {key: value for own in keys for key, value in own.items()}))
    return task, task.prepare()


def written(text, name="file.txt"):
    Path(name).write_bytes(text.encode())
    return Path(name)


def scene(seed):
    """With a camera that is skewed, moved and tilted, so that no entry of its matrix is idle."""
    rng = np.random.default_rng(seed)
    original = tuple(rng.integers((90, 250), (200, 500)).tolist())
    camera, (names, solids) = demo.draw_camera(original, rng), demo.draw_solids(rng)
    camera += rng.uniform(-1, 1, (3, 4)) * [[9, 2, 0, 9], [2, 9, 0, 9], [0.02, 0.02, 0, 0.1]]
    values = np.zeros((len(names), 15))
    values[:, SOLID], values[:, BOX] = solids, geometry.clipped(geometry.outlines(solids, camera), *original)
    placement = Placement.random(original, (96, 320), SPEC.train, rng)
    return Objects(np.char.lower(names), values), camera, placement


def perfect_values(coder, batch, camera):
    if isinstance(coder, centred.Centred):
        bins = torch.nn.functional.one_hot(batch["bins"], centred.BINS)
        return torch.cat([batch["wanted"], torch.zeros(len(bins), 1), bins], 1)
    solids = batch["solids"].double().numpy()
    offsets = (geometry.projected(geometry.centres(solids), camera)[0] + 0.5) / 4 - batch["cells"].numpy()
    turn, shares = (
        geometry.alphas(solids) + math.pi / 2,
        np.log(solids[:, :3] / batch["priors"].numpy()) + 0.5,
    )
    columns = [(solids[:, 5] - 20) / 10, offsets, np.log(shares / (1 - shares)), np.sin(turn), np.cos(turn)]
    return torch.tensor(np.column_stack([*columns, batch["extents"]]), dtype=torch.float32)


@pytest.mark.parametrize("kind", [centred.Centred, Smoke])
@given(seed=st.integers(0, 100_000))
def test_targets_decode_to_their_labels_under_every_augmentation(kind, seed):
    coder, (objects, camera, placement) = kind(SPEC), scene(seed)
    moved, camera = placement.objects(objects), placement.camera(camera)
    batch, _ = collate([coder.encode(moved, camera, placement, np.ones(3))])
    values, sizes = perfect_values(coder, batch, camera), torch.tensor(coder.sizes).float()[batch["classes"]]
    boxes, solids, _ = (
        own.numpy() for own in coder.decode(values, batch["cells"], sizes, torch.tensor(camera).float())
    )
    solids = geometry.mirrored(solids) if placement.is_mirrored else solids
    gaps = np.abs(geometry.corners(solids)[:, None] - geometry.corners(objects.values[:, SOLID])).max((2, 3))
    assert np.all(gaps.min(1) < 1e-3)
    own = gaps.argmin(1)
    assert np.array_equal(batch["classes"], coder.class_numbers(objects)[own])
    left, top, right, bottom = placement.shown
    shown = moved.values[:, BOX].clip([left, top] * 2, [right - 1, bottom - 1] * 2)
    # All that is well in view has a target, unless another object's peak is in the same cell.
    middles = (shown[:, :2] + shown[:, 2:]) / 2
    is_alone = (np.abs(middles[:, None] - middles)[..., 0] < 60).sum(1) == 1
    assert set(np.flatnonzero((shown[:, 2:] - shown[:, :2] > 8).all(1) & is_alone)) <= set(own)
    if kind is centred.Centred:
        assert boxes == pytest.approx(shown[own], abs=0.01)
    terms = coder.losses(torch.zeros(1, 3, 24, 80), values, batch)
    assert all(terms[name] < 1e-2 for name in terms.keys() - {"heat", "depth", "angle" * (kind is not Smoke)})


@given(seed=st.integers(0, 100_000))
def test_a_point_of_the_world_shows_where_the_augmented_camera_puts_it(seed):
    _, camera, placement = scene(seed)
    (height, width), point = placement.original, np.array([[1, 1, 1, 0.5, 0.4, 12, 0]])
    u, v = geometry.projected(point[0, 3:6], camera)[0]
    spot = 255 * np.exp(-((np.arange(width) - u) ** 2 + (np.arange(height)[:, None] - v) ** 2) / 18)
    pixels = placement.pixels(Image.fromarray(spot.round().astype(np.uint8)).convert("RGB"))[..., 0]
    point = geometry.mirrored(point) if placement.is_mirrored else point
    expected = geometry.projected(point[0, 3:6], placement.camera(camera))[0]
    if np.all((expected > 20) & (expected < (300, 76))):
        assert np.average(np.indices(pixels.shape)[::-1], (1, 2), pixels) == pytest.approx(expected, abs=0.05)


def test_real_labels_project_onto_their_own_2d_boxes(real_data):
    for path in (real_data / "kitti/training/label_2").iterdir():
        objects, camera = read_objects(path), read_camera(path.parents[1] / "calib" / path.name)
        cars = objects.values[(objects.types == "car") & (objects.values[:, 0] == 0)]
        assert geometry.outlines(cars[:, SOLID], camera) == pytest.approx(cars[:, BOX], abs=4)
        assert np.all(np.abs(geometry.wrapped(geometry.alphas(cars[:, SOLID]) - cars[:, 2])) < 0.06)


def test_the_real_split_passes_the_check(real_data):
    lists = {f"data.{name}": real_data / f"kitti/ImageSets/{name}.txt" for name in ("train", "val")}
    task, data = prepared(lists, {"data.root": real_data / "kitti", "model.name": "smoke_dla34"})
    assert (data.faults, data.warnings, task.size) == ([], [], (384, 1280))
    assert data.findings["objects"]["train"] == {"Car": 31, "Pedestrian": 6, "Cyclist": 1}
    assert task.spec.model.size_priors["Car"] == pytest.approx((1.53, 1.63, 3.88), rel=0.05)


def test_a_box_that_passes_the_camera_has_a_finite_outline_and_one_behind_it_none():
    solids = np.array([[1.5, 1.6, 4, 2, 1.6, 1, math.pi / 2], [1.5, 1.6, 4, 2, 1.6, -9, 0]])
    beside, behind = geometry.outlines(solids, read_camera(written(P2)))
    assert beside[0] == pytest.approx((721.5 * 1.2 + 609.5 * 3 + 44.8) / 3.003)
    assert beside[2] > 10_000
    assert np.isnan(behind).all()


@given(st.floats(0.5, 300), st.floats(0.5, 95))
def test_smokes_radius_is_the_least_of_its_three_roots(width, height):
    sides, area = width + height, width * height
    polynomials = [
        (1, -sides, area * 0.3 / 1.7),
        (4, -2 * sides, 0.3 * area),
        (2.8, 1.4 * sides, -0.3 * area),
    ]
    least = min(root for own in polynomials for root in np.roots(own) if root > 0)
    assert least - 1 - 1e-6 < radius(width, height) <= least + 1e-6


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{CAR}\r\n\r\n",
        f"\n  {CAR.upper()} 0.9",
        CAR.replace(" ", "\t"),
        CAR.replace(" ", ","),
        CAR.replace(" ", ", "),
        CAR.replace(" ", ";").replace(".", ","),
        f"Labels of frame 7\ntype truncated occluded alpha x1 y1 x2 y2 h w l x y z ry\n{CAR}\n;;;\n",
    ],
)
def test_labels_as_people_save_them(text):
    clean, objects = read_objects(written(CAR, "clean.txt")), read_objects(written(text))
    assert objects.types.tolist() == ["car"]
    assert np.array_equal(objects.values, clean.values)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("0 0.5 0.5 0.2 0.2", "line 1: 4 numbers follow the type"),
        (f"{CAR}\n{CAR[:40]}", "line 2: 7 numbers"),
        (CAR.replace("1.65", "nan"), "not finite"),
        (CAR.replace("1.65", "1.6S"), "'1.6S' is no number"),
        ("Car 0", "line 1: this is no object"),
        (f"Car 0.00\n{CAR}", "line 1: 1 numbers"),
        (CAR.replace("Car", "Pallet 2"), "truncated is 2"),
        (f"{CAR}\n" * 1001, "at most 1,000 objects"),
        (" " * (2 << 20), "larger than 1 MB"),
    ],
    ids=range(9),
)
def test_bad_labels_are_told_by_line(text, told):
    with pytest.raises(DataError, match=told):
        read_objects(written(text))


def test_cameras_as_people_save_them():
    clean = read_camera(written(f"P0: {P2.replace('44.8', '0')}\nP2: {P2}\nR0_rect: 1 0 0 0 1 0 0 0 1\n\n"))
    assert clean.ravel().tolist() == list(map(float, P2.split()))
    rows = "\r\n".join(",".join(map(str, row)) for row in clean)
    for text in (
        f"p2 {P2}",
        f"P2:{P2}",
        f"calib_time: 09-Jan-2012 13:57:47\nP_rect_02: {P2}",
        f"Camera\n{rows}",
    ):
        assert np.array_equal(read_camera(written(text)), clean)
    assert np.array_equal(read_camera(written("721.5 0 609.5\n0 721.5 172.8\n0 0 1"))[:, :3], clean[:, :3])
    for text, told in {
        f"P0: {P2}": "no P2",
        "P2: 721 0 0 0 721 0 609 172 1": "row after row",
        "P2: 1 2": "not 2",
    }.items():
        with pytest.raises(DataError, match=told):
            read_camera(written(text))


@pytest.mark.parametrize(
    "moves",
    [
        {"training": "object/training"},
        {"ImageSets": "training/ImageSets"},
        {"training/image_2": "Images", "training/label_2": "labels", "training/calib": "calib"},
        {
            f"training/{name}": f"data_object_{name}/training/{name}"
            for name in ("image_2", "label_2", "calib")
        },
    ],
)
def test_each_layout_gives_the_same_frames(keys, moves):
    clean = prepared(keys)[1].splits["train"].fingerprint
    for old, new in moves.items():
        Path("kitti", new).parent.mkdir(parents=True, exist_ok=True)
        Path("kitti", old).rename(Path("kitti", new))
    listing = next(Path("kitti").rglob("train.txt"))
    written(
        "\ufeffTraining frames\r\n\r\nimage_2\\000000.png\r\n" + "\r\n".join(map(str, range(1, 10))), listing
    )
    for path in Path("kitti").rglob("000001.*"):
        written("", path.with_name(f"._{path.name}"))
        path.rename(path.with_suffix(path.suffix.upper()))
    assert prepared(keys, {"data.train": listing, "data.val": "none"})[1].splits["train"].fingerprint == clean
    assert len(prepared(keys, {"data.train": "kitti", "data.val": "none"})[1].splits["train"]) == 14


def test_every_fault_is_listed_before_step_1(keys):
    Path("kitti/training/calib/000001.txt").unlink()
    Path("kitti/training/label_2/000002.txt").unlink()
    written("", "kitti/training/image_2/000003.png")
    written(CAR.replace("1.65 1.67 3.64", "0 0 0"), "kitti/training/label_2/000004.txt")
    written("", "kitti/training/label_2/000005.txt")
    told = cli("train", "detect3d", *words(keys), status=2).stderr
    for cause in (
        "4 samples",
        "no calibration",
        "no label file",
        "file is empty",
        "has no height, width or length",
    ):
        assert cause in told
    assert stoker.train("detect3d", keys, "data.skip_bad=true").summary["data"]["train"]["samples"] == 6


def test_images_that_were_resized_without_their_camera_are_refused(keys):
    for path in Path("kitti/training/image_2").iterdir():
        Image.open(path).reduce(3).save(path)
    with pytest.raises(DataError, match="does not show where their 2D box is"):
        prepared(keys)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda h, w, length, x, y, z, yaw: (h, length, w, x, y, z, yaw), "wider than long"),
        (lambda h, w, length, x, y, z, yaw: (h, w, length, x, y - h / 2, z, yaw), "does not show where"),
        (lambda *solid: (*solid[:6], np.degrees(solid[6])), "Write radians"),
    ],
)
def test_labels_in_another_convention_are_refused(keys, change, told):
    for path in Path("kitti/training/label_2").iterdir():
        rows = [line.split() for line in path.read_text().splitlines()]
        path.write_text(
            "".join(" ".join([*row[:8], *map(str, change(*map(float, row[8:]))), "\n"]) for row in rows)
        )
    with pytest.raises(stoker.InputError, match=told):
        stoker.train("detect3d", keys)


def test_kittis_test_ids_never_name_training_frames(keys):
    shutil.copytree("kitti/training/image_2", "kitti/testing/image_2")
    shutil.copy("kitti/ImageSets/val.txt", "kitti/ImageSets/test.txt")
    with pytest.raises(DataError, match="test frames have no labels"):
        prepared(keys, {"data.test": "kitti/ImageSets/test.txt"})


def test_own_classes_and_a_holdout_that_may_leak(keys):
    for path in Path("kitti/training/label_2").iterdir():
        path.write_text(path.read_text().replace("Car", "FORK lift").replace("Cyclist", "pallet"))
    keys |= {"data.train": "kitti", "data.val": None, "data.holdout": 0.3}
    with pytest.raises(DataError, match=r"data.classes=\[fork_lift"):
        prepared(keys, {"data.classes": "Boat"})
    own = {"data.classes": ["Fork lift", "Pedestrian"]}
    warnings = " ".join(stoker.check("detect3d", keys, own)["warnings"])
    assert "may leak" in warnings
    assert "count as background: pallet" in warnings
    run = stoker.train("detect3d", keys, own, "train.class_weights=balanced")
    assert run.read_spec({}).train.metric == "mean_3d_moderate"
    assert stoker.eval(run)["loss"] == pytest.approx(run.summary["best"]["loss"])
    assert stoker.train(run.path, "train.steps=7").summary["steps"] == 7
