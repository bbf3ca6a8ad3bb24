from pathlib import Path

import pytest
import yaml

import stoker
from stoker.spec_loader import load_spec, parse_overrides

SPEC = "task: classify\ndata:\n  train: photos\ntrain:\n  lr: 1e-3\n  epochs: 5\n"


def load(text, *overrides):
    file = Path("specs/leaves.yaml")
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_spec(file, parse_overrides(overrides))


def test_paths_start_from_the_file_or_the_current_folder(tmp_path):
    spec = load(SPEC, "data.val=held")
    assert spec.data.train[0].path == tmp_path / "specs/photos"
    assert spec.data.val[0].path == tmp_path / "held"


def test_text_takes_the_type_of_its_key():
    spec = load(
        SPEC,
        "data.classes=[no, 007, 1e3]",
        "data.image_size=[64, 96]",
        "model.args={depth: 2, qk_norm: true}",
    )
    assert spec.train.lr == 0.001
    assert spec.data.classes == ["no", "007", "1e3"]
    assert spec.data.image_size == (64, 96)
    assert spec.model.args == {"depth": 2, "qk_norm": True}
    assert load(yaml.safe_dump(spec.model_dump(mode="json"))).model_dump() == spec.model_dump()


def test_a_file_from_notepad_is_the_same_spec():
    assert load(b"\xef\xbb\xbf" + SPEC.replace("\n", "\r\n\r\n").encode()) == load(SPEC)


def test_choices_take_any_letter_case():
    spec = load(SPEC.replace("classify", "Classify"), "train.optimizer=SGD", "run.micro_batch=Auto")
    assert (spec.task, spec.train.optimizer, spec.run.micro_batch) == ("classify", "sgd", "auto")


def test_overrides_win_and_clear_what_they_contradict():
    spec = load(
        SPEC + "  start_size: 0.7\n", "train.steps=9", {"train": {"recipe": "plain"}}, "train.lr=auto"
    )
    assert (spec.train.steps, spec.train.epochs, spec.train.start_size, spec.train.lr) == (
        9,
        None,
        None,
        None,
    )


def test_sources_take_weights_and_hub_names():
    spec = load(
        SPEC, "data.train=[a, {path: b, weight: 2}]", "data.val.hub=owner/name", "data.val.split=test"
    )
    assert [(source.path.name, source.weight) for source in spec.data.train] == [("a", 1), ("b", 2)]
    assert (spec.data.val[0].hub, spec.data.val[0].split) == ("owner/name", "test")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            SPEC.replace("epochs", "epoch"),
            [],
            r"leaves.yaml, line 6: unknown key train.epoch. Did you mean train.epochs\?",
        ),
        (SPEC, ["lr=1"], r"^unknown key lr. Did you mean train.lr\?"),
        (SPEC, ["trian.seed=1"], r"unknown key trian.seed. Did you mean train.seed\?"),
        (SPEC, ["train.learning_rate=1"], r"Did you mean train.lr\?"),
        (SPEC, ["data.val.hb=x"], r"Did you mean data.val.hub\?"),
        (SPEC.replace("1e-3", "fast"), [], "line 5: train.lr is 'fast', but should be a valid number"),
        (SPEC, ["train.lr=nan"], "train.lr"),
        (SPEC, ["run.micro_batch=0"], "should be greater than 0, or 'auto'"),
        (SPEC + "  steps: 3\n", [], "train.epochs or train.steps, not both"),
        (SPEC + "  lr: 2\n", [], "line 7: train.lr is given twice"),
        (SPEC + " x: [", [], "line 7: not valid YAML"),
        ("task: classify\n", [], "data.train is required"),
        ("data: {train: x}\n", [], "names no task"),
        (SPEC.replace("classify", "clasify"), [], r"Did you mean classify\?"),
        (SPEC, ["epochs"], "Write key=value"),
        (SPEC, ["data.val="], "Write key=value"),
        (SPEC, ["model.args.checkpoint_path=x"], "cannot be set here"),
        (SPEC.encode("utf-16"), [], "not UTF-8"),
        (SPEC + "x: &a [*a]\n", [], "levels of nesting"),
        (SPEC + "x: " + "[" * 3000, [], "levels of nesting"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "task:" not in value else "",
)
def test_mistakes_are_told_by_place_and_cause(text, overrides, message):
    with pytest.raises(stoker.InputError, match=message):
        load(text, *overrides)


def test_a_spec_runs_no_code():
    with pytest.raises(stoker.InputError):
        load(SPEC + "  seed: !!python/object/apply:os.mkdir [made]\n")
    assert not Path("made").exists()
