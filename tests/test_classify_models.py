import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import TINY_VIT, before_step, last_state, words
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics as reference

import stoker
from stoker.hardware import choose_device
from stoker.nn.backbones import Backbone
from stoker.nn.kernels import tune_classifier
from stoker.tasks.classify.metrics import class_metrics


def validation_files(run):
    return sorted(run.path.parent.glob("val/*/*.png"))


def test_check_sizes_the_built_in_vit_without_allocating_it(keys):
    program = """
import json, sys, psutil, stoker
stoker.check("classify", sys.argv[1:])
before = psutil.Process().memory_info().rss
result = stoker.check("classify", sys.argv[1:], "model.name=vit_relpos_152m", "data.image_size=224")
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
print(json.dumps(result | {"grown": peak - before}))
"""
    if sys.platform != "linux":
        pytest.skip("reads the peak memory from /proc")
    result = json.loads(subprocess.check_output([sys.executable, "-c", program, *words(keys)]))
    assert result["parameters"] == result["trainable_parameters"] == 151_942_851
    assert result["grown"] < 151_942_851
    assert result["plan"]["memory_bytes"] > 16 * 151_942_851


def test_the_built_in_vit_starts_as_the_identity_and_learns_its_bias(keys):
    small = {"embed_dim": 64, "num_heads": 4, "depth": 2}
    model = Backbone("vit_relpos_152m", small, None).build(pretrained=False, num_classes=3)
    assert sum(weight.numel() for weight in model.parameters()) == 151_051
    assert all((norm.weight == 1e-6).all() for block in model.blocks for norm in (block.norm1, block.norm2))
    run = stoker.train("classify", keys, {"model.name": "vit_relpos_152m", "model.args": small})
    assert last_state(run)["optimizer.blocks.0.attn.rel_pos.mlp.fc1.weight.exp_avg"].any()
    assert stoker.eval(run)["loss"] == run.summary["best"]["loss"]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40))
@pytest.mark.filterwarnings("ignore:A single label")
def test_metrics_equal_scikit_learns(pairs):
    truth, predicted = zip(*pairs, strict=True)
    ours = class_metrics(truth, predicted, list("abcde"))
    macro = reference.precision_recall_fscore_support(truth, predicted, average="macro", zero_division=0)
    each = reference.precision_recall_fscore_support(truth, predicted, labels=range(5), zero_division=0)
    assert ours["accuracy"] == pytest.approx(reference.accuracy_score(truth, predicted))
    assert (ours["precision"], ours["recall"], ours["f1"]) == pytest.approx(macro[:3])
    assert np.allclose([list(row.values()) for row in ours["per_class"].values()], np.transpose(each))
    assert ours["confusion_matrix"] == reference.confusion_matrix(truth, predicted, labels=range(5)).tolist()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_vit2", "test_convnext"])
def test_a_tuned_model_gives_the_same_outputs_and_gradients(name):
    torch.manual_seed(0)
    stock = timm.create_model(name, num_classes=3).double()
    tuned, images = copy.deepcopy(stock), torch.randn(3, 3, 160, 160, dtype=torch.float64)
    tune_classifier(tuned, choose_device("cpu", "bf16"), (160, 160))

    def results(model):
        logits = model(images)
        return (
            logits,
            torch.autograd.grad(logits.square().sum(), list(model.parameters())),
            model.state_dict(),
        )

    torch.testing.assert_close(results(tuned), results(stock))


def timm_probabilities(run, files):
    model = timm.create_model(f"local-dir:{run.model_folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(file)) for file in files]))
    return model.pretrained_cfg["label_names"], logits.softmax(1).numpy()


@pytest.mark.parametrize(
    "settings", [{}, TINY_VIT | {"data.image_size": [32, 48], "train.start_size": 0.5}], ids=["cnn", "vit"]
)
def test_timm_alone_loads_the_model_and_agrees(keys, photos, settings):
    files = sorted(photos.glob("val/*/*"))
    run = stoker.train("classify", keys, settings)
    labels, expected = timm_probabilities(run, files)
    ours = [[result["probabilities"][label] for label in labels] for result in stoker.predict(run, *files)]
    assert np.allclose(ours, expected, atol=1e-5)


def test_loss_and_top_5_equal_scikit_learns(keys, photos):
    files = sorted(photos.glob("train/*/*"))
    truth = np.arange(len(files)) % 7
    Path("seven.csv").write_text(
        "path,label\n" + "".join(f"{f},{t}\n" for f, t in zip(files, truth, strict=True))
    )
    run = stoker.train("classify", keys, "data.train=seven.csv", "data.val=seven.csv")
    _, probabilities = timm_probabilities(run, files)
    assert (
        run.summary["best"]["top5_accuracy"] == reference.top_k_accuracy_score(truth, probabilities, k=5) < 1
    )
    assert run.summary["best"]["loss"] == pytest.approx(reference.log_loss(truth, probabilities), rel=1e-5)


def test_a_loaded_model_takes_paths_images_and_arrays(trained):
    model, file = stoker.load(trained), validation_files(trained)[-1]
    image = Image.open(file)
    expected = model(file)
    assert (expected["input"], expected["label"]) == (str(file), "red")
    for form in (image, np.asarray(image), np.asarray(image) / 255, image.convert("RGBA"), file.read_bytes()):
        assert model(form)["probabilities"] == expected["probabilities"]
    assert [result["label"] for result in model(file.parent)] == ["red"] * 5
    assert [result["input"] for result in model(np.stack([image, image]))] == [0, 1]
    with pytest.raises(stoker.InputError, match="height x width x channels"):
        model(np.asarray(image).transpose(2, 0, 1))


def test_scoring_predictions_equals_validation(keys, photos):
    run = stoker.train("classify", keys, "train.steps=2")
    results = stoker.predict(run, "photos/val", out="out")
    expected = {
        key: value for key, value in stoker.eval(run).items() if key not in ("step", "loss", "top5_accuracy")
    }
    assert stoker.score("classify", photos / "val", "out/predictions.jsonl") == expected
    lines = [
        f"{Path(result['input']).relative_to('photos/val')};{result['label']}\n"
        for result in reversed(results)
    ]
    Path("other.csv").write_text("File;Prediction\n" + "".join(lines))
    assert stoker.score("classify", photos / "val", "other.csv") == expected
    Path("other.csv").write_text("File;Prediction\n" + "".join(lines[1:]) + "0.png;red\n")
    with pytest.raises(
        stoker.InputError, match=r"(?s)line 10: 0.png matches 3 images.*2.png: it has no prediction"
    ):
        stoker.score("classify", photos / "val", "other.csv")


def test_predictions_for_another_split_are_not_scored(keys, photos):
    stoker.predict(
        stoker.train("classify", keys, "train.steps=1"), photos.glob("train/*/[012].png"), out="out"
    )
    with pytest.raises(stoker.InputError, match="Check which split"):
        stoker.score("classify", photos / "val", "out/predictions.jsonl")


@pytest.fixture
def from_trained(keys, trained):
    return keys | {"model.name": trained.path, "model.pretrained": None}


def unchanged_parts(run, base):
    before, after = (load_file(each.model_folder / "model.safetensors") for each in (base, run))
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    return {name.split(".")[0] for name in before} - changed


def test_a_frozen_backbone_keeps_its_weights_and_statistics(from_trained, trained):
    run = stoker.train("classify", from_trained, "model.freeze_backbone=true")
    assert unchanged_parts(run, trained) == {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"}
    assert run.summary["trainable_parameters"] == 96 * 3 + 3


@pytest.mark.parametrize(
    ("recipe", "sizes", "frozen"),
    [
        ("fast", [128, 128, 160, 192, 224], {"conv1", "bn1", "layer1"}),
        ("plain", [224] * 5, set()),
    ],
)
def test_only_the_fast_recipe_takes_shortcuts(from_trained, trained, recipe, sizes, frozen):
    seen = []
    with before_step(lambda _, passes: seen.append(passes[0].tensors["images"].shape[-1])):
        run = stoker.train(
            "classify", from_trained, {"train.recipe": recipe, "data.image_size": 224, "train.steps": 5}
        )
    assert seen == sizes
    assert unchanged_parts(run, trained) == frozen


def test_an_earlier_runs_head_is_kept_only_for_the_same_classes(from_trained, trained):
    head = load_file(trained.model_folder / "model.safetensors")["fc.weight"]
    still = ["train.lr=1e-12", "train.steps=1"]
    torch.testing.assert_close(
        last_state(stoker.train("classify", from_trained, still))["model.fc.weight"], head
    )
    reordered = stoker.train(
        "classify", from_trained, still, "data.classes=[red, green, blue]", "run.dir=other"
    )
    assert last_state(reordered)["model.fc.weight"].abs().max() < 1e-9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=resnet18x", r"Did you mean resnet18"),
        ("model.name=resnet18.nosuchtag", "cannot be found"),
        ("model.freeze_backbone=true", "random start"),
        ("train.freeze_early=0.5", "random start"),
        ("model.args.depthh=3", "depthh"),
        ("model.args.features_only=true", "one score per class"),
        ("train.class_weights.rde=2", r"Did you mean red\?"),
        (["train.optimizer=anyprecision", "train.weight_dtype=bf16"], "Set run.precision=bf16"),
    ],
)
def test_settings_that_cannot_work_are_refused_and_leave_no_run(keys, override, message):
    for command in (stoker.check, stoker.train):
        with pytest.raises(stoker.InputError, match=message):
            command("classify", keys, override)
    assert not Path("run").exists()


@pytest.mark.parametrize("settings", [{}, TINY_VIT | {"train.start_size": 0.5}], ids=["cnn", "vit"])
def test_an_onnx_file_alone_gives_the_runs_predictions(keys, photos, settings, tmp_path):
    run = stoker.train("classify", keys, settings)
    assert stoker.export(run, out="out/model.onnx")["compared_on"] == "validation samples"
    assert [path.name for path in Path("out").iterdir()] == ["model.onnx"]
    assert b"site-packages" not in Path("out/model.onnx").read_bytes()
    onnx.checker.check_model("out/model.onnx")
    session = onnxruntime.InferenceSession("out/model.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    how = metadata["preprocessing"]

    from torchvision import transforms

    steps = [transforms.Resize(how["resize_to_cover"][0]), transforms.CenterCrop(how["center_crop"])]
    prepare = transforms.Compose(
        [*steps, transforms.ToTensor(), transforms.Normalize(how["mean"], how["std"])]
    )
    files = sorted(photos.glob("val/*/*"))[:7]
    (logits,) = session.run(["logits"], {"images": np.stack([prepare(Image.open(file)) for file in files])})
    ours = [
        [result["probabilities"][label] for label in metadata["labels"]]
        for result in stoker.predict(run, files)
    ]
    assert np.allclose(torch.tensor(logits).softmax(1), ours, atol=1e-4)
    with pytest.raises(stoker.InputError, match="exists"):
        stoker.export(run, out="out/model.onnx")


def test_an_export_that_differs_is_not_written(trained, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: [-run(*arguments)[0]])
    with pytest.raises(stoker.StokerError, match="differs from the model"):
        stoker.export(trained, out="out/model.onnx")
    assert not list(Path("out").iterdir())


def test_a_run_is_used_without_its_data_or_its_base_model(keys, photos, trained):
    shutil.copytree(trained, "base")
    run = stoker.train("classify", keys, {"model.name": "base", "model.pretrained": True})
    shutil.rmtree("base")
    shutil.rmtree(photos)
    assert len(stoker.predict(run, validation_files(trained))) == 15
    assert stoker.export(run, out="model.onnx")["compared_on"] == "noise"
