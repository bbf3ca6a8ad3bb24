import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import TINY_DETECTOR, cli
from PIL import Image
from safetensors.torch import load_file, save_file

import stoker
from stoker.hardware import choose_device
from stoker.nn.pruning import prune
from stoker.nn.widths import narrow
from stoker.spec_vision import Prune
from stoker.tasks.detect3d.demo import write_scenes
from stoker.tasks.detect3d.kernels import tune_detector
from stoker.tasks.detect3d.kitti import read_camera
from stoker.tasks.detect3d.networks import Architecture

SMOKE = Architecture("dla34", {}, is_smoke=True)
STILL = {"train.flip": False, "train.reframe": 0, "train.colour": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has learnt its 8 frames by heart."""
    folder = tmp_path_factory.mktemp("detector")
    keys = TINY_DETECTOR | STILL | write_scenes(folder, {"train": 8})
    keys |= {"data.val": keys["data.train"], "data.image_size": [64, 192], "train.batch_size": 4}
    return stoker.train(
        "detect3d",
        keys,
        {"train.steps": 300, "train.lr": 0.004, "train.eval_every": 300, "run.dir": folder / "run"},
    )


@pytest.fixture
def frames(run):
    return run.path.parent / "training"


def test_smoke_has_the_reference_size_and_starts_from_timms_weights():
    weights = timm.create_model("dla34").state_dict()
    torch.nn.init.normal_(weights["level5.root.bn.weight"])
    save_file(weights, "dla.safetensors")
    model = SMOKE.build(3, timm.get_pretrained_cfg("dla34").to_dict() | {"file": "dla.safetensors"})
    parts = (model.backbone, model.neck, model)
    assert [sum(weight.numel() for weight in part.parameters()) for part in parts] == [
        15_229_104,
        3_302_272,
        18_831_165,
    ]
    assert all(weight.equal(weights[name]) for name, weight in model.backbone.named_parameters())
    assert not [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]


@pytest.mark.parametrize("architecture", [SMOKE, Architecture("test_resnet", {})], ids=["smoke", "default"])
def test_the_fast_path_gives_the_plain_networks_values_and_gradients(architecture):
    torch.manual_seed(0)
    plain, images = architecture.build(3), torch.randn(2, 3, 64, 96)
    tuned, owners = deepcopy(plain), torch.tensor([0, 0, 1, 1, 1])
    cells = torch.tensor([[0, 0], [23, 15], [5, 0], [7, 9], [7, 9]])
    tune_detector(tuned, choose_device("cpu", "fp32"))
    expected = plain(images)[owners, 3:, cells[:, 1], cells[:, 0]]
    actual = tuned.values.at(
        tuned.features(images.contiguous(memory_format=torch.channels_last)), owners, cells
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    for values in (actual, expected):
        values.square().sum().backward()
    own, wanted = (
        torch.cat(
            [
                w.grad.flatten()
                for name, w in one.named_parameters()
                if w.grad is not None and not name.startswith("heat")
            ]
        )
        for one in (tuned, plain)
    )
    assert (own - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224", "vgg11"])
def test_other_kinds_of_backbone_train_and_load(name):
    keys = (
        TINY_DETECTOR | write_scenes(Path(), {"train": 2, "val": 2}) | {"model.name": name, "train.steps": 1}
    )
    run = stoker.train("detect3d", keys)
    assert stoker.eval(run)["loss"] == pytest.approx(run.summary["best"]["loss"])


def test_a_classifier_or_a_detector_is_a_start(run, trained):
    keys = (
        TINY_DETECTOR
        | write_scenes(Path(), {"train": 4, "val": 4})
        | {"model.pretrained": True, "train.lr": 1e-9}
    )
    tuned = stoker.train("detect3d", keys, {"model.name": trained.path, "train.steps": 1})
    assert stoker.eval(tuned)["loss"] == pytest.approx(tuned.summary["best"]["loss"])
    for classes, is_kept in (
        (["car", "Pedestrian", "Cyclist"], True),
        (["Car", "Cyclist", "Pedestrian"], False),
    ):
        tuned = stoker.train(
            "detect3d", keys, {"model.name": run.path, "data.classes": classes, "train.steps": 1}
        )
        heads = (load_file(one.model_folder / "model.safetensors")["heat.out.weight"] for one in (run, tuned))
        assert torch.allclose(*heads, atol=1e-6) == is_kept


def test_predict_and_score_give_what_validation_does(run, frames):
    assert run.summary["best"]["car_recall"] > 0.8
    lines = cli("predict", run.path, frames / "image_2", "--out", "out").stdout.splitlines()
    scored, evaluated = stoker.score("detect3d", frames, "out"), stoker.eval(run)
    assert scored["ap"] == evaluated["ap"]
    assert scored["depth_error"] == pytest.approx(evaluated["depth_error"], abs=1e-4)
    first = json.loads(lines[0])
    assert first["objects"][0]["location"] == list(
        map(float, Path(first["result"]).read_text().split()[11:14])
    )
    assert Image.open(first["picture"]).size == (768 + 256, 256)


def test_each_image_needs_its_own_camera_and_depth_follows_the_focal_length(run, frames):
    image, camera = Image.open(frames / "image_2/000000.png"), read_camera(frames / "calib/000000.txt")
    model = stoker.load(run)
    own = model(frames / "image_2/000000.png")["objects"][0]
    longer = camera * [2, 2, 1, 1]
    same, far = (
        one["objects"]
        for one in model([{"image": np.array(image), "calib": one} for one in (camera, longer)])
    )
    assert same[0]["location"] == pytest.approx(own["location"], abs=1e-3)
    twin = min(far, key=lambda one: abs(one["box"][0] - own["box"][0]))
    assert twin["location"][2] == pytest.approx(2 * own["location"][2], abs=1e-2)
    assert "warning" in model({"image": image.resize((256, 85)), "calib": camera})
    with pytest.raises(stoker.InputError, match="scale P2 too"):
        model({"image": image.reduce(3), "calib": camera})
    image.save("alone.png")
    assert "has no calibration" in cli("predict", run.path, "alone.png", status=2).stderr
    with pytest.raises(stoker.InputError, match="needs its camera"):
        model(image)
    assert stoker.predict(run, "alone.png", calib=frames / "calib/000000.txt")[0]["objects"][0] == own


def test_a_file_and_its_metadata_alone_give_the_runs_boxes(run, frames):
    result = stoker.export(run, out="m.onnx")
    assert result["file_metric"] == pytest.approx(result["run_metric"])
    session = onnxruntime.InferenceSession("m.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    steps, image = metadata["preprocessing"], Image.open(frames / "image_2/000001.png")
    # The run keeps a copy at 1.5 times the input's size, and a model that knows it by heart would notice.
    small = image.resize((288, 96), Image.Resampling.BILINEAR).resize(
        steps["fit_within"][::-1], Image.Resampling.BILINEAR
    )
    images = ((np.array(small) / steps["divide_by"] - steps["mean"]) / steps["std"]).transpose(2, 0, 1)
    camera = [[0.5, 0, -0.25], [0, 0.5, -0.25], [0, 0, 1]] @ read_camera(frames / "calib/000001.txt")
    feed = {
        name: np.stack([own] * 3).astype(np.float32)
        for name, own in {"images": images, "camera": camera}.items()
    }
    rows = [dict(zip(metadata["columns"], row, strict=True)) for row in session.run(["boxes"], feed)[0][2]]
    best, own = (
        max(rows, key=lambda row: row["score"]),
        stoker.load(run)(frames / "image_2/000001.png")["objects"][0],
    )
    assert metadata["labels"][int(best["class"])] == own["label"]
    assert [best[name] for name in ("x", "y", "z", "yaw")] == pytest.approx(
        [*own["location"], own["yaw"]], abs=1e-3
    )
    assert stoker.latency("m.onnx", calls=2)["calls"] == stoker.latency(run, calls=2)["calls"]
    with pytest.raises(stoker.InputError, match="DeepStream has no parser"):
        stoker.export(run, out="d.onnx", deepstream=True)


@pytest.mark.parametrize(
    "options", [{"dtype": "fp16"}, {"dtype": "int8", "opset": 13, "batch_size": 3}], ids=str
)
def test_a_narrow_file_decodes_in_fp32(run, options):
    result = stoker.export(run, out="m.onnx", **options)
    assert result["file_metric"] > 0.5 * result["run_metric"] > 0
    graph = onnx.shape_inference.infer_shapes(onnx.load("m.onnx")).graph
    kinds = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    quantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in (node for node in graph.node if node.op_type in ("TopK", "Exp", "Atan")):
        assert kinds[node.input[0]] == onnx.TensorProto.FLOAT
        assert node.input[0] not in quantised


def test_a_pruned_detector_still_finds_its_cars(run, frames):
    result = stoker.prune(run, "train.steps=100", "train.eval_every=100", ratio=0.4, out="small")
    assert result["ratio"] == pytest.approx(0.4, abs=0.02)
    assert result["after"]["operations"] < 0.85 * result["before"]["operations"]
    assert stoker.eval("small")["car_recall"] > 0.7
    assert stoker.predict("small", frames / "image_2/000000.png")[0]["objects"]


def test_smoke_loses_whole_groups_of_its_norms():
    torch.manual_seed(0)
    whole, images = SMOKE.build(3).eval(), torch.randn(2, 3, 32, 64)
    model = deepcopy(whole)
    kept = prune(model, images, [model.heat.out, model.values.out], Prune(ratio=0.5), refit=False).kept
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(18_831_165 / 2, rel=0.04)
    # The same function as the whole network with those channels silenced.
    for (_, own), original in zip(model.named_modules(), whole.modules(), strict=True):
        if isinstance(own, torch.nn.GroupNorm) and own in kept:
            original.weight.data *= kept[own][0]
            original.bias.data *= kept[own][0]
    rebuilt = SMOKE.build(3)
    narrow(rebuilt, {name: tensor.shape for name, tensor in model.state_dict().items()})
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(rebuilt(images), whole(images), atol=2e-3, rtol=0)


def test_smoke_trains_with_the_references_settings_and_exports():
    keys = TINY_DETECTOR | write_scenes(Path(), {"train": 2, "val": 2})
    run = stoker.train("detect3d", keys, "model.name=smoke_dla34", "train.steps=7", "train.eval_every=7")
    train = run.read_spec({}).train
    assert (train.lr, train.lr_groups, train.decay_steps) == (1.25e-4, {"*.bias": 2.5e-4}, [4, 6])
    assert (train.warmup, train.clip, train.weight_decay) == (0, 0, 0)
    assert stoker.export(run, out="smoke.onnx")["max_difference"] < 1e-3
    assert stoker.train(run.path, "train.steps=8").summary["steps"] == 8
