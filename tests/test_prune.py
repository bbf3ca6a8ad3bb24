import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from helpers import TINY_VIT, assert_same_run, cli, crash_at, losses, write_images
from segment_helpers import TINY_UNET, scenes
from torch import nn

import stoker
from stoker.nn.pruning import prune
from stoker.nn.widths import narrow
from stoker.runs.folder import Run
from stoker.spec_vision import Prune
from stoker.tasks.segment.tao_unet import TaoUnet

HERE = {"run.device": "cpu", "run.precision": "fp32"}
MODELS = {
    "resnet18": lambda: timm.create_model("resnet18", num_classes=3),
    "mobilenetv3_small_050": lambda: timm.create_model("mobilenetv3_small_050", num_classes=3),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", num_classes=3, depth=2, img_size=64),
    "swin": lambda: timm.create_model(
        "swin_tiny_patch4_window7_224", num_classes=3, depths=(1, 1, 1, 1), img_size=64
    ),
    "unet": lambda: smp.Unet("tu-resnet18", encoder_weights=None, classes=3),
    "fpn": lambda: smp.FPN("tu-resnet18", encoder_weights=None, classes=3),
    "tao": lambda: TaoUnet(3),
}


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def head(model):
    return [[layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)][-1]]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return stoker.train(
        "segment", TINY_UNET, scenes(folder), {"train.steps": 30, "train.lr": 0.01, "run.dir": folder / "run"}
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_pruned_network_is_the_original_without_what_its_layers_no_longer_read(name):
    torch.manual_seed(0)
    whole, images = MODELS[name]().eval(), torch.randn(2, 3, 64, 64)
    for weight in whole.parameters():
        weight.data += 0.3 * (weight.ndim == 1) * torch.rand_like(weight)  # some scales start at zero
    pruned, ratio = deepcopy(whole), 0.4 if name in ("convnext", "swin") else 0.7
    layers = dict(zip(pruned.modules(), whole.modules(), strict=True))
    kept = prune(pruned, images, head(pruned), Prune(ratio=ratio), refit=False).kept
    assert 1 - count(pruned) / count(whole) == pytest.approx(ratio, abs=0.02)
    for layer, masks in kept.items():
        if (inputs := int(not isinstance(layer, nn.ConvTranspose2d))) in masks:
            layers[layer].weight.data.transpose(0, inputs)[~masks[inputs]] = 0
    torch.testing.assert_close(pruned(images), whole(images), rtol=1e-3, atol=1e-4)

    rebuilt = MODELS[name]().eval()
    narrow(rebuilt, {name: tensor.shape for name, tensor in pruned.state_dict().items()})
    rebuilt.load_state_dict(pruned.state_dict())
    torch.testing.assert_close(rebuilt(images), pruned(images))
    if name == "vit":
        assert pruned.blocks[0].attn.num_heads < 3
    if name in ("resnet18", "unet", "tao"):
        assert not [
            layer
            for layer in pruned.modules()
            if type(layer) is nn.Conv2d and len(layer.weight) % 16 not in (0, 3)
        ]


@pytest.mark.parametrize("ratio", [0.05, 0.3, 0.5, 0.9, 0.98])
def test_any_ratio_is_met_within_two_points(ratio):
    before = count(model := MODELS["unet"]())
    prune(model, torch.randn(2, 3, 32, 32), head(model), Prune(ratio=ratio), refit=False)
    assert 1 - count(model) / before == pytest.approx(ratio, abs=0.02)


def test_refitting_brings_the_outputs_back_and_earlier_widths_hold():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 3, 3, stride=2, padding=1))
    # Each channel has a twin, so half of them can stand in for all.
    whole[0].weight.data[8:], whole[0].bias.data[8:] = (
        2 * whole[0].weight[:8].data,
        2 * whole[0].bias[:8].data,
    )
    images, others, errors = torch.randn(8, 3, 40, 40), torch.randn(2, 3, 20, 20), []
    for refit in (False, True):
        model = deepcopy(whole)
        assert prune(model, images, head(model), Prune(ratio=0.5), refit=refit).widths == [8]
        errors.append((model(others) - whole(others)).std() / whole(others).std())
    assert errors[0] > 0.3 and errors[1] < 0.05
    assert (
        prune(whole, images, head(whole), Prune(ratio=0.5), chosen=[5]).widths
        == [len(whole[0].weight)]
        == [5]
    )


def test_a_threshold_follows_taos_rule():
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.ConvTranspose2d(32, 16, 2), nn.Conv2d(16, 3, 1))
    norms = (torch.randperm(32, generator=torch.manual_seed(0)) + 1) / 32
    model[0].weight.data = norms.view(-1, 1, 1, 1).repeat(1, 3, 1, 1)
    model[2].weight.data[:, :8] = 0
    images = torch.randn(2, 3, 8, 8)
    with pytest.raises(stoker.InputError, match=r"0.1 removes nothing.*above 0.250"):
        prune(model, images, head(model), Prune(threshold=0.1))
    prune(
        model, images, head(model), Prune(threshold=0.7), refit=False
    )  # ten are above it, which rounds up to 16
    assert torch.equal(model[0].weight[:, 0, 0, 0], norms[norms > 0.5])
    assert model[2].weight.shape[:2] == (16, 16)


def test_a_pruned_run_is_a_run_like_any_other(original):
    shutil.copytree(original.path, "whole")
    printed = cli("prune", "whole", "--ratio", "0.6", "--out", "small", "run.precision=fp32").stdout
    result, small = Run("small").summary["pruning"], Run("small")
    before, after = result["before"], result["after"]
    assert result["ratio"] == pytest.approx(0.6, abs=0.02)
    assert after["parameters"] == small.summary["parameters"]
    assert after["operations"] < before["operations"]
    assert after["miou"] > before["miou"] - 0.05
    assert all(word in printed for word in ("latency", f"{before['parameters']:,}", f"{after['miou']:.2%}"))
    assert small.summary["steps"] == original.summary["steps"]

    assert stoker.train(small, "train.steps=32").summary["steps"] == 32
    assert (
        stoker.prune(small, HERE, "train.steps=2", ratio=0.3, out="smaller")["before"]["parameters"]
        == after["parameters"]
    )
    shutil.rmtree("whole")
    small = Run(small.path.rename("moved"))
    assert stoker.eval(small)["miou"] == small.summary["best"]["miou"]
    assert stoker.eval(small, checkpoint="last")["step"] == 32
    assert stoker.export(small, out="small.onnx", dtype="int8")["file_metric"] > after["miou"] - 0.05
    assert stoker.predict(small, original.path.parent / "val/images/000.png")[0]["shares"]
    with pytest.raises(stoker.InputError, match="put the original back"):
        stoker.train(small, "train.steps=40")


def test_retraining_resumes_exactly_and_learns_from_the_original(original):
    keys = HERE | {"train.steps": 6, "run.checkpoint_every": 2}
    stoker.prune(original, keys, ratio=0.5, out="whole")
    with crash_at(4):
        stoker.prune(original, keys, ratio=0.5, out="run")
    stoker.prune(shutil.copytree(original.path, "moved"), keys, ratio=0.5, out="run")
    assert_same_run("whole", "run")
    stoker.prune(original, keys, "model.prune.distill=0", ratio=0.5, out="alone")
    assert losses("alone")[0] < losses("whole")[0]
    with pytest.raises(stoker.InputError, match=r"model.prune.ratio: 0.5 -> 0.6"):
        stoker.prune(original, keys, ratio=0.6, out="run")


def test_a_vit_classifier_is_pruned_alike_on_two_processes_and_tuned_on():
    write_images(Path("photos"), per_class=6, seed=0)
    vit = {"model.name": "vit_tiny_patch16_224", "data.image_size": 64, "train.start_size": 0.5}
    run = stoker.train("classify", TINY_VIT, vit, "data.train=photos", "run.dir=run")
    result = stoker.prune(run, HERE, ratio=0.4, out="one")
    arguments = "--ratio", "0.4", "--out", "two", "run.processes=2", "run.strategy=fsdp", "run.precision=fp32"
    assert json.loads(cli("prune", run.path, *arguments, "--json").stdout)["ratio"] == result["ratio"]
    assert losses("two") == pytest.approx(losses("one"), abs=1e-4)
    assert Run("one").summary["trainable_parameters"] == result["after"]["parameters"]
    shutil.rmtree("photos/red")
    with pytest.raises(stoker.InputError, match="cannot be told from those it trained on"):
        stoker.prune(run, ratio=0.4, out="leaky")
    later = stoker.train(
        "classify", HERE, "model.name=one", "data.train=photos", "train.steps=2", "run.dir=later"
    )
    assert later.summary["parameters"] < result["after"]["parameters"]
    with pytest.raises(stoker.InputError, match="would hold out images"):
        stoker.prune(run, "train.seed=1", ratio=0.4, out="leaky")


def test_what_cannot_be_removed_is_refused_and_leaves_no_run(original):
    with pytest.raises(stoker.InputError, match="removes nothing"):
        stoker.prune(original, threshold=0.01, out="small")
    with pytest.raises(stoker.InputError, match=r"comes no nearer to 50.0%"):
        stoker.prune(original, "model.prune.multiple=512", ratio=0.5, out="small")
    with pytest.raises(stoker.InputError, match="cannot start from its own model"):
        stoker.prune(original, ratio=0.5, out=original)
    assert not Path("small").exists()
