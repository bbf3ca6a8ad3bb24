import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import cli, words
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from pyarrow import parquet
from pycocotools import mask as rle
from pycocotools.coco import COCO
from segment_helpers import SIZE, TINY_UNET, labels_of, masks_in, prepared, rewrite, scenes

import stoker
from stoker.spec_loader import load_spec
from stoker.tasks.segment.augment import augment
from stoker.tasks.segment.classes import IGNORED, ClassMap
from stoker.tasks.segment.framing import Frame, cut
from stoker.tasks.segment.pairing import pair

COLOURS = np.array([(0, 0, 0), (0, 255, 0), (255, 0, 0)], np.uint8)


@pytest.fixture
def keys():
    return scenes(".", train=4, val=3)


def flat(masks):
    return np.concatenate([mask.ravel() for mask in masks])


def faults_of(keys):
    return "\n".join(
        f"{one['file']}: {one['cause']}. {one['fix']}"
        for one in stoker.check("segment", TINY_UNET, keys)["faults"]
    )


def with_palette(ids, colours):
    picture = Image.fromarray(ids.astype(np.uint8))
    picture.putpalette(colours.tobytes())
    return picture


def with_own_palette(ids):
    order = np.random.default_rng(int(ids.sum())).permutation(3)
    return with_palette(np.argsort(order)[ids], COLOURS[order])


@pytest.mark.parametrize(
    ("convert", "names"),
    [
        (lambda ids: ids, ["0", "1", "2"]),
        (lambda ids: np.array([0, 7, 26], np.uint8)[ids], ["0", "7", "26"]),
        (lambda ids: np.array([0, 128, 255], np.uint8)[ids], ["0", "128", "255"]),
        (lambda ids: ids.astype(np.uint16) * 300, ["0", "300", "600"]),
        (lambda ids: np.dstack([ids] * 3), ["0", "1", "2"]),
        (lambda ids: with_palette(ids, COLOURS[::-1]), ["0", "1", "2"]),
        (lambda ids: COLOURS[ids], ["0", "#00ff00", "#ff0000"]),
        (
            lambda ids: np.dstack([COLOURS[ids] | 9 * (ids == 0)[..., None], 255 * (ids > 0)]).astype(
                np.uint8
            ),
            ["0", "#00ff00", "#ff0000"],
        ),
        (with_own_palette, ["0", "#00ff00", "#ff0000"]),
    ],
    ids=[
        "ids",
        "gaps",
        "greys",
        "16-bit",
        "ids-as-rgb",
        "palette",
        "colours",
        "transparent",
        "palette-per-file",
    ],
)
def test_every_kind_of_mask_gives_the_same_classes(keys, convert, names):
    expected = flat(masks_in("val/masks"))
    for split in ("train", "val"):
        rewrite(f"{split}/masks", convert)
    task, data = prepared(keys)
    assert (ClassMap(task.spec.data).names, data.faults) == (names, [])
    assert (labels_of(data.splits["val"]) == expected).all()


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".jpg"])
@pytest.mark.parametrize("classes", [None, ["soil", "leaf"], {"soil": "#000000", "leaf": 255}])
def test_black_and_white_masks_have_two_classes(keys, suffix, classes):
    expected = flat(masks_in("val/masks")) > 0
    for split in ("train", "val"):
        rewrite(
            f"{split}/masks",
            lambda ids: Image.fromarray(ids > 0).convert("1" if suffix == ".bmp" else "L"),
            suffix,
        )
    task, data = prepared(keys, {"data.classes": classes})
    assert ClassMap(task.spec.data).names == list(classes or ["background", "foreground"])
    assert (labels_of(data.splits["val"]) == expected).all()
    assert "If 255 marks the object" in faults_of(keys | {"data.ignore_index": 255})


def test_255_is_void_beside_ids_and_never_guessed_where_it_may_be_the_object(keys):
    rewrite("train/masks", lambda ids: np.where(ids == 2, 255, ids).astype(np.uint8))
    task, data = prepared(keys, "data.val=none")
    assert (task.spec.data.ignore_index, ClassMap(task.spec.data).names) == (["255"], ["0", "1"])
    assert "255 are ignored" in data.notes[0]
    values = iter([1, 255] * 2)
    rewrite("train/masks", lambda ids: (ids > 0).astype(np.uint8) * next(values))
    assert "some masks hold 0 and 1, and the others 0 and 255" in faults_of(keys)
    rewrite("train/masks", lambda ids: (ids > 0).astype(np.uint8) * 255)
    assert "which no class has" in faults_of(keys)


def test_classes_are_named_merged_and_ignored(keys):
    ids = flat(masks_in("val/masks"))
    Path("names.txt").write_text("\ufeffground\r\ndisc\r\n\r\nsquare\r\n")
    for settings, names, table in [
        ({"data.classes": "names.txt"}, ["ground", "disc", "square"], [0, 1, 2]),
        ({"data.classes": "names.txt", "data.ignore_index": 1}, ["ground", "square"], [0, IGNORED, 1]),
        ({"data.classes": "names.txt", "data.ignore_index": "ground"}, ["disc", "square"], [IGNORED, 0, 1]),
        ({"data.classes": {"shape": [1, 2], "ground": 0}}, ["shape", "ground"], [1, 0, 0]),
    ]:
        task, data = prepared(keys, settings)
        assert ClassMap(task.spec.data).names == names
        assert (labels_of(data.splits["val"]) == np.array(table)[ids]).all()


def test_check_shows_shares_and_names_each_fault():
    keys = scenes(".", train=6, val=3)
    shares = np.bincount(flat(masks_in("val/masks")[1:])) / (2 * SIZE[0] * SIZE[1])
    Path("train/masks/000.png").rename("train/masks/stray.png")
    Image.new("L", (9, 9)).save("train/masks/001.png")
    Path("train/images/002.png").write_bytes(b"cut")
    Image.open("train/masks/003.png").save("train/masks/003.jpg")
    Path("train/masks/003.png").unlink()
    Image.new("L", SIZE[::-1], 9).save("val/masks/000.png")
    printed = cli("check", "segment", *words(TINY_UNET | keys), status=2).stdout
    for expected in [
        "images/000.png: it has no mask",
        "No train image for 1 mask",
        "masks/001.png: the mask is 9x9, and",
        "images/002.png: not an image",
        "masks/003.jpg: a JPEG blurs its values",
        "val/masks/000.png: it holds 9, which no class has",
        *(f"{share:.2%}" for share in shares),
    ]:
        assert expected in printed
    with pytest.raises(stoker.InputError, match="5 samples cannot be used"):
        stoker.train("segment", TINY_UNET, keys, "run.dir=run")
    assert not Path("run").exists()


def test_a_mask_is_compared_with_the_upright_image_and_grey_images_are_read(keys):
    exif = Image.Exif()
    exif[274] = 6
    upright = Image.open("val/images/000.png").convert("L")
    upright.transpose(Image.Transpose.ROTATE_90).save("val/images/000.png", exif=exif)
    _, data = prepared(keys, {"data.image_size": SIZE})
    batch = data.splits["val"].batch(data.splits["val"].units(np.array([0]), None), None)
    assert not data.faults
    assert (batch.tensors["images"][0].numpy() == np.array(upright)).all()


@pytest.mark.parametrize(
    ("images", "masks", "suffix"),
    [
        (["a.JPG", "B.jpg"], ["b.png", "A.png"], None),
        (["1_image.png", "2_image.png"], ["2_annotation.png", "1_annotation.png"], None),
        (["img_1.png", "img_2.png"], ["mask_2.png", "mask_1.png"], None),
        (["a.jpg", "b.jpg"], ["b.jpg.png", "a.jpg.png"], None),
        (["x/1.png", "y/1.png"], ["y/1.png", "x/1.png"], None),
        (["é.png", "b.png"], ["deep/b.png", "deep/e\u0301.png"], None),
        (
            ["u/u_1_leftImg8bit.png", "u/u_2_leftImg8bit.png"],
            ["u/u_2_gtFine_labelIds.png", "u/u_1_gtFine_labelIds.png"],
            None,
        ),
        (["1.png", "2.png"], ["2m.png", "1m.png"], "m"),
    ],
)
def test_files_pair_by_name(images, masks, suffix):
    assert pair(images, masks, suffix, "here") == {0: 1, 1: 0}


def test_names_that_could_pair_in_two_ways_are_refused():
    with pytest.raises(stoker.InputError, match=r"a.png and a.bmp could each belong to a.jpg"):
        pair(["a.jpg"], ["a.png", "a.bmp"], None, "here")
    assert pair(["left_1.png", "right_2.png"], ["left_2.png", "right_1.png"], None, "here") == {}


def test_masks_that_would_mislead_are_named(keys):
    assert pair(["train_1.jpg", "train_2.jpg"], ["val_1.png", "val_2.png"], None, "here") == {}
    Path("images.txt").write_text("val/images/000.png\nval/images/001.png")
    Path("masks.txt").write_text("val/masks/001.png\nval/masks/000.png")
    unsorted = {"data.val": "images.txt", "data.val_masks": "masks.txt"}
    assert "001.png is listed for 000.png" in faults_of(keys | unsorted)

    for split in ("train", "val"):
        rewrite(f"{split}/masks", lambda ids: 40 * ids)
    Image.open("train/masks/000.png").resize((20, 20)).resize(SIZE[::-1]).save("train/masks/000.png")
    task, data = prepared(keys)
    assert ClassMap(task.spec.data).names == ["0", "40", "80"]
    assert [Path(fault.file).name for fault in data.faults] == ["000.png"]

    keys = scenes("shrunk", train=4, val=3)
    rewrite("shrunk/train/masks", lambda ids: with_palette(ids, COLOURS))
    rewrite("shrunk/val/masks", lambda ids: with_palette(2 - ids, COLOURS[::-1]))
    assert "other masks have it elsewhere" in faults_of(keys)
    with_palette(masks_in("shrunk/train/masks")[0], COLOURS // 2).save("shrunk/train/masks/000.png")
    assert "give one index several colours" in faults_of(keys)

    keys = scenes("lossy", train=4, val=3)
    rewrite("lossy/train/masks", lambda ids: np.array([0, 128, 255], np.uint8)[ids], ".jpg")
    assert "a JPEG blurs its values" in faults_of(keys) or "values, and there are at most" in faults_of(keys)


def test_lists_tables_and_one_folder_give_the_same_samples(keys):
    expected = prepared(keys)[1].splits["val"].fingerprint
    names = sorted(path.name for path in Path("val/images").iterdir())
    Path("images.txt").write_text("\ufeff" + "".join(f"val\\images\\{name}\r\n\r\n" for name in names))
    Path("masks.txt").write_text("\n".join(f"val/masks/{name}" for name in names))
    Path("both.txt").write_text("\n".join(f"val/images/{name} val/masks/{name}" for name in names))
    Path("both.csv").write_text(
        "My set\nImage;Mask\n" + "\n".join(f"val/images/{name};val/masks/{name}" for name in names)
    )
    rows = [
        {
            role: Path(f"val/{folder}/{name}").read_bytes()
            for role, folder in (("image", "images"), ("label", "masks"))
        }
        for name in names
    ]
    parquet.write_table(pa.Table.from_pylist(rows), "both.parquet")
    for images, masks in [
        ("images.txt", "masks.txt"),
        ("images.txt", "val/masks"),
        ("both.txt", None),
        ("both.csv", None),
        ("both.parquet", None),
    ]:
        assert (
            prepared(keys | {"data.val": images, "data.val_masks": masks})[1].splits["val"].fingerprint
            == expected
        )
    Path("masks.txt").write_text(f"val/masks/{names[0]}")
    assert "lists 1 masks for the 3 images" in faults_of(
        keys | {"data.val": "images.txt", "data.val_masks": "masks.txt"}
    )
    for split in ("train", "val"):
        for mask in Path(f"{split}/masks").iterdir():
            mask.rename(f"{split}/images/{mask.stem}_seg.png")
    beside = {"data.train": "train/images", "data.val": "val/images", "data.mask_suffix": "_seg"}
    assert prepared(beside)[1].splits["val"].fingerprint == expected


TRIANGLE, BOX = [4.5, 3, 40, 8, 12, 30.2], [30, 20, 50, 20, 50, 36, 30, 36]


def polygon_run(**masks):
    keys = {"data.train": "train/images", "data.val": "train/images"} | {
        f"data.{key}": value for key, value in masks.items()
    }
    task, data = prepared(keys)
    assert not data.faults
    return ClassMap(task.spec.data).names, labels_of(data.splits["val"]).reshape(-1, *SIZE), data


def coco_file(keys):
    blob = np.asfortranarray(np.tri(*SIZE, dtype=np.uint8))
    runs = np.diff(np.flatnonzero(np.diff(blob.ravel("F"), prepend=0, append=2)), prepend=0).tolist()
    shapes = [
        [TRIANGLE],
        [BOX],
        {"size": SIZE, "counts": runs},
        {"size": SIZE, "counts": rle.encode(blob)["counts"].decode()},
    ]
    tree = {
        "categories": [{"id": 7, "name": "roof"}, {"id": 2, "name": "car"}],
        "images": [
            {"id": number, "file_name": f"{number:03d}.png", "height": SIZE[0], "width": SIZE[1]}
            for number in range(4)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": category, "segmentation": shape}
            for number, (image, category, shape) in enumerate(
                zip([0, 0, 1, 2], [7, 2, 2, 7], shapes, strict=True)
            )
        ],
    }
    Path("coco.json").write_text(json.dumps(tree))
    reference, expected = COCO("coco.json"), np.zeros((4, *SIZE), np.uint8)
    for entry in tree["annotations"]:
        expected[entry["image_id"]][reference.annToMask(reference.anns[entry["id"]]) > 0] = 1 + (
            entry["category_id"] == 2
        )
    return tree, expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_and_yolo_polygons_are_drawn_as_pycocotools_does(keys):
    tree, expected = coco_file(keys)
    names, labels, _ = polygon_run(train_masks="coco.json", val_masks="coco.json")
    assert names == ["background", "roof", "car"]
    assert (labels == expected).all()
    Path("guessed").mkdir()
    for number, ids in enumerate(expected):
        Image.fromarray(ids).save(f"guessed/{number:03d}.png")
    Path("cars.json").write_text(json.dumps(tree | {"annotations": tree["annotations"][2:3]}))
    assert stoker.score("segment", "coco.json", "guessed")["miou"] == 1
    assert stoker.score("segment", "cars.json", "guessed")["per_class"]["car"]["recall"] == 1

    Path("train/labels").mkdir()
    Path("train/data.yaml").write_text("names:\n  0: roof\n  1: car\n")
    lines = (
        f"{number} {' '.join(map(str, (np.reshape(shape, (-1, 2)) / SIZE[::-1]).ravel()))}"
        for number, shape in enumerate([TRIANGLE, BOX])
    )
    Path("train/labels/000.txt").write_text("\r\n".join(lines))
    names, labels, data = polygon_run()
    assert names == ["background", "roof", "car"]
    assert (labels[0] == expected[0]).all()
    assert not labels[1:].any()
    assert "3 images without a label file" in data.notes[0]

    Path("train/labels/001.txt").write_text("0 0.5 0.5 0.2 0.2")
    assert "001.txt: line 1 is a box" in faults_of({"data.train": "train/images", "data.val": "none"})
    tree["annotations"][0]["segmentation"] = [[0, 0, 1e12, 5, 5, 1e12]]
    tree["images"][1]["height"] = 41
    Path("coco.json").write_text(json.dumps(tree))
    found = faults_of({"data.train": "train/images", "data.train_masks": "coco.json", "data.val": "none"})
    assert "image 000.png: a shape lies far outside" in found
    assert "image 001.png: a run-length mask has another size" in found


def test_labelme_files_beside_their_images_are_found(keys):
    expected = Image.new("L", SIZE[::-1])
    ImageDraw.Draw(expected).polygon(TRIANGLE, 2, 2)
    ImageDraw.Draw(expected).rectangle((30, 20, 50, 36), 1)
    ImageDraw.Draw(expected).ellipse((5, 25, 15, 35), IGNORED)
    shapes = [
        {"label": "roof", "points": np.reshape(TRIANGLE, (-1, 2)).tolist()},
        {"label": "car", "shape_type": "rectangle", "points": [[50, 36], [30, 20]]},
        {"label": "__ignore__", "shape_type": "circle", "points": [[10, 30], [13, 34]]},
    ]
    for image in list(Path("train/images").iterdir()):
        tree = {"shapes": shapes, "imageHeight": SIZE[0], "imageWidth": SIZE[1]}
        image.with_suffix(".json").write_text(json.dumps(tree), encoding="utf-8-sig")
        shapes[0]["label"] = " rOOF"
    names, labels, _ = polygon_run()
    assert [name.lower() for name in names] == ["background", "car", "roof"]
    assert (labels == np.array(expected)).all()


def test_a_holdout_is_scored_again_and_the_data_may_move():
    keys = scenes("before", train=10)
    own = {
        "data.train": keys["data.train"],
        "data.train_masks": keys["data.train_masks"],
        "data.holdout": 0.3,
    }
    run = stoker.train("segment", TINY_UNET, own, "run.dir=run")
    assert [split["samples"] for split in run.summary["data"].values()] == [7, 3]
    assert stoker.eval(run)["miou"] == run.summary["best"]["miou"]
    shutil.move("before", "after")
    moved = {"data.train": "after/train/images", "data.train_masks": "after/train/masks", "train.steps": 8}
    assert stoker.train(run, moved).summary["steps"] == 8
    rewrite("after/train/masks", lambda ids: ids[::-1].copy())
    with pytest.raises(stoker.InputError, match="files or labels have changed"):
        stoker.train(run, "train.steps=9")


SIDES = st.tuples(st.integers(8, 90), st.integers(8, 90))


@given(SIDES, SIDES, SIDES, st.integers(0, 1000))
def test_augmentation_moves_image_and_mask_alike_and_pads_with_ignore(stored, whole, size, seed):
    spec = load_spec(
        "segment",
        {
            "data.train": "x",
            "data.mean": [0.5] * 3,
            "train.zoom": [0.5, 2],
            "train.brightness": 0,
            "train.flip_vertical": True,
        },
    )
    codes = np.zeros(stored, np.uint8)
    codes[: stored[0] // 3] = 1
    codes[:, : stored[1] // 2] = 2
    table = np.array([3, 9, 5], np.uint8)
    image, labels = augment(
        255 * np.eye(3, dtype=np.uint8)[codes], codes, table, whole, size, spec, np.random.default_rng(seed)
    )
    assert set(labels.unique().tolist()) <= {3, 9, 5, IGNORED}
    assert ((labels == IGNORED) == (image == 128).all(0)).all()
    pure = image.amax(0) > 215
    assert (labels[pure] == torch.from_numpy(table)[image.argmax(0)][pure]).all()


@given(st.tuples(st.integers(1, 200), st.integers(1, 200)), SIDES, st.sampled_from([None, 0.3, 1, 1.7, 4]))
def test_tiles_cover_each_pixel_once_at_its_place(original, size, scale):
    data = load_spec("segment", {"data.train": "x", "data.image_size": size, "data.mean": [0] * 3}).data
    pixels = np.random.default_rng(0).integers(0, 256, (*Frame(size, scale).size_of(original), 3), np.uint8)
    covered = np.zeros(original, int)
    for image, tile in cut(pixels, original, data):
        covered[tile.target] += 1
        assert image.shape == (3, *size)
        assert scale != 1 or (image.permute(1, 2, 0).numpy()[tile.core] == pixels[tile.target]).all()
    assert (covered == 1).all()


def test_real_colour_and_one_bit_masks_are_clean(real_data):
    folder = real_data / "segment-colour/train"
    shares = {}
    for masks in ("annotations", "masks"):
        result = stoker.check(
            "segment",
            TINY_UNET,
            {"data.train": folder / "images", "data.train_masks": folder / masks, "data.val": "none"},
        )
        assert (result["faults"], result["samples"]["train"]) == ([], 40)
        shares |= result["pixel_shares"]["train"]
    assert list(shares) == ["0", "#00ff00", "#ff0000", "(ignored)", "background", "foreground"]
    assert shares["0"] == pytest.approx(shares["foreground"], abs=0.01)
