import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import COLOURS, before_step, cli, losses, words
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import stoker
from stoker.spec_loader import load_spec
from stoker.tasks.classify.task import Classify
from stoker.tasks.image_splits import choose_holdout


def scan(keys, **data):
    task = Classify(load_spec("classify", keys | {f"data.{key}": value for key, value in data.items()}))
    return task.prepare(), task.spec


def content(keys, **data):
    found, spec = scan(keys, **data)
    return found.splits["train"].fingerprint, spec.data.classes, found.faults


def rows(photos):
    return [
        (path.relative_to(photos).as_posix(), path.parent.name) for path in sorted(photos.glob("train/*/*"))
    ]


def table(photos, header="path,label", row="{0},{1}", end="\n", top=""):
    lines = [header, *(row.format(*cells) for cells in rows(photos))]
    (photos / "list.csv").write_bytes((top + end.join(lines) + end).encode())
    return photos / "list.csv"


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"top": "\ufeff", "end": "\r\n"},
        {"end": "\r"},
        {"header": "Path;Label", "row": "{0};{1}"},
        {"header": "Class\tFile Name", "row": "{1}\t{0}"},
        {"top": "Leaves, spring survey\n\n", "end": "\n,\n\n"},
        {"header": '"path", "label",', "row": ' "{0}", "{1}" ,'},
        {"header": ",image,note,label", "row": '7,{0},"two\nlines",{1}'},
    ],
    ids=["clean", "excel", "old-mac", "semicolons", "tabs", "title", "quotes", "more-columns"],
)
def test_a_csv_as_people_save_it_equals_the_folder(keys, photos, form):
    assert content(keys, train=table(photos, **form)) == content(keys)


@pytest.mark.parametrize("spelling", ["RED", "red.", "red\0", "\uff52\uff45\uff44"])
def test_a_label_spelt_another_way_is_no_new_class(keys, photos, spelling):
    path = table(photos)
    path.write_text(path.read_text().replace("0.png,red", f"0.png,{spelling}"))
    assert content(keys, train=path) == content(keys)
    assert f"Reading {spelling!r} as 'red'" in scan(keys, train=path)[0].warnings[0]
    assert (
        scan(keys, train=path, classes=["blue", "green", "red", spelling])[0].splits["train"].labels.max()
        == 3
    )


def test_a_passing_read_error_is_not_remembered(keys, monkeypatch):
    def fail(_path):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        assert len(scan(keys)[0].faults) == 30
    assert scan(keys)[0].faults == []


def test_backslashes_and_named_columns(keys, photos):
    path = table(photos, header="photo,disease")
    path.write_text(path.read_text().replace("/", "\\"))
    assert content(keys, train=path, image_column="photo", label_column="disease") == content(keys)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"header": "photo,disease"}, "no header with the columns path and label .found: photo,disease"),
        ({"header": "path,label,class", "row": "{0},{1},x"}, "Choose with data.label_column"),
        ({"row": "{0},{1},spots"}, "line 2: 3 cells under a header of 2"),
        ({"row": '{0},"{1}'}, "line 2: .*Close its quotes"),
        ({"row": "{0},same"}, "two classes or more"),
        ({"row": "{0},a\n{0},A"}, "'a' and 'A' may be one class or several"),
    ],
)
def test_an_ambiguous_csv_names_the_cause(keys, photos, form, message):
    with pytest.raises(stoker.InputError, match=message):
        scan(keys, train=table(photos, **form))


def test_clutter_links_and_letter_case_change_nothing(keys, photos):
    clean = content(keys)
    train = photos / "train"
    for name in (
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        "__MACOSX/red/0.png",
        ".ipynb_checkpoints/0.png",
    ):
        (train / name).parent.mkdir(parents=True, exist_ok=True)
        (train / name).write_bytes(b"clutter")
    (train / "red/6.png").rename(train / "red/6 листок.PNG")
    (train / "green").rename(photos / "stored")
    (train / "green").symlink_to(photos / "stored")
    (train / "red/up").symlink_to(train)
    (photos / "val/red").rename(photos / "val/Red")
    assert content(keys) == clean


def test_validation_labels_keep_the_training_ids(keys, photos):
    shutil.rmtree(photos / "val/blue")
    (photos / "val/green").rename(photos / "val/teal")
    data, _ = scan(keys)
    assert data.splits["val"].labels.tolist() == [2, 2, 2]
    assert [fault.cause for fault in data.faults] == [
        "its label 'teal' is not one of the classes (blue, green, red)"
    ] * 3


def test_numbered_classes_are_in_numeric_order(keys, photos):
    for name, number in zip(COLOURS, ("10", "9", "0"), strict=True):
        (photos / "train" / name).rename(photos / "train" / number)
    assert content(keys, val="none")[1] == ["0", "9", "10"]


def test_a_folder_of_splits_is_not_taken_for_classes(keys, photos):
    with pytest.raises(stoker.InputError, match="holds splits"):
        scan(keys, train=photos)


@pytest.mark.parametrize("cell", ["bytes", "path", "pair"])
def test_parquet_equals_the_folder(keys, photos, cell):
    paths, labels = zip(*rows(photos), strict=True)
    images = [(photos / path).read_bytes() for path in paths]
    column = {
        "bytes": images,
        "path": paths,
        "pair": [{"bytes": image, "path": "x.png"} for image in images],
    }[cell]
    whole = pa.table({"image": column, "labels": labels})
    parquet.write_table(whole[:10], photos / "train-0.parquet", row_group_size=4)
    parquet.write_table(whole[10:], photos / "train-1.parquet")
    assert content(keys, train=photos) == content(keys)


def test_parquet_keeps_its_class_order_and_reports_bad_rows(keys, photos):
    import datasets

    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=["red", "green", "blue"])}
    )
    good = {"bytes": (photos / "train/red/0.png").read_bytes(), "path": None}
    cells = {"img": [good, {"bytes": b"no", "path": None}, None, good, good], "label": [2, 0, 0, -1, 1]}
    datasets.Dataset.from_dict(cells, features).to_parquet("set.parquet")
    data, spec = scan(keys, train="set.parquet")
    assert spec.data.classes == ["red", "green", "blue"]
    assert data.splits["train"].labels.tolist() == [2, 1]
    assert sorted(fault.file[-5:] for fault in data.faults) == ["row 2", "row 3", "row 4"]


def test_sources_are_joined_weighted_and_limited(keys, photos):
    sources = [photos / "train", {"path": photos / "val", "weight": 3}]
    result = stoker.check("classify", keys, {"data.train": sources, "train.steps": None, "train.epochs": 1})
    assert (result["samples"]["train"], result["plan"]["steps"]) == (30, (21 + 3 * 9) // 8)
    data, _ = scan(keys, limit=6)
    assert [np.bincount(split.labels).tolist() for split in data.splits.values()] == [[2, 2, 2]] * 2


@given(st.lists(st.integers(0, 40), min_size=1, max_size=80), st.floats(0.05, 0.95), st.integers(0, 9))
def test_a_holdout_never_leaks_or_empties_a_class(digests, share, seed):
    digests = np.array(digests)
    labels = digests % 4
    held = choose_holdout(labels, digests, share, seed)
    assert not set(digests[held]) & set(digests[~held])
    assert set(labels[~held]) == set(labels)
    assert held.any() == (len(set(digests)) > len(set(labels)))


def test_a_holdout_has_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [800, 150, 50])
    held = choose_holdout(labels, np.arange(1000), 0.1, seed=0)
    assert np.abs(np.bincount(labels[held]) - [80, 15, 5]).max() <= 1


def test_bad_samples_stop_a_run_before_it_begins(keys, photos):
    (photos / "train/red/1.png").write_bytes(b"")
    (photos / "val/blue/2.png").write_bytes((photos / "val/blue/2.png").read_bytes()[:300])
    told = cli("train", "classify", *words(keys), status=2).stderr
    assert "train/red/1.png: the file is empty" in told
    assert "val/blue/2.png: the image cannot be decoded" in told
    result = json.loads(cli("check", "classify", *words(keys), "--json", status=2).stdout)
    assert [Path(fault["file"]).name for fault in result["faults"]] == ["1.png", "2.png"]
    assert result["samples"] == {"train": 20, "val": 8}
    assert not Path("run").exists()
    run = stoker.train("classify", keys, "data.skip_bad=true")
    assert run.summary["best"]["samples"] == 8
    assert "Leaving out 2 samples" in run.log_file.read_text()


def test_a_tables_faults_name_their_lines(keys, photos):
    path = table(photos, top="A title\n")
    path.write_text(path.read_text() + "train/red/gone.png,red\ntrain/red/0.png,\n")
    unlabelled, missing = scan(keys, train=path)[0].faults
    assert (unlabelled.line, unlabelled.cause) == (25, "the row has no label")
    assert "gone.png: no such file" in str(missing)
    assert "line 24 of" in str(missing)


def test_check_reports_data_that_cannot_be_listed_at_all(keys):
    result = stoker.check("classify", keys, "data.train=nowhere")
    assert (result["ok"], result["faults"][0]["cause"]) == (False, "no such file or folder")


def test_copies_across_splits_and_labels_get_warnings(keys, photos):
    shutil.copy(photos / "train/red/0.png", photos / "val/red/renamed.png")
    shutil.copy(photos / "train/blue/0.png", photos / "train/red/copy.png")
    result = stoker.check("classify", keys)
    assert result["ok"]
    assert "1 training image with a copy under another label" in result["warnings"][0]
    assert "1 of 10 validation samples also occur in training" in result["warnings"][1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_goes_bad_in_mid_run_is_skipped_and_reported(keys, photos, workers, capsys):
    victims = [photos / "train/red/1.png", photos / "val/red/1.png"]
    with before_step(lambda number, _: number == 1 and [victim.write_bytes(b"gone") for victim in victims]):
        run = stoker.train("classify", keys, {"run.cache_gb": 0, "train.steps": 12, "run.workers": workers})
    assert sorted(run.summary["skipped_files"]) == list(map(str, victims))
    assert run.summary["best"]["samples"] == 8
    assert capsys.readouterr().err.count("went bad") == 2


def test_the_cache_does_not_change_a_run(keys):
    uncached = stoker.train("classify", keys, "run.cache_gb=0", "run.dir=uncached")
    assert losses(uncached) == losses(stoker.train("classify", keys))
