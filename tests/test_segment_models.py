import json
import os
from copy import deepcopy
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from helpers import TINY_CNN, cli, last_state, losses, write_images
from PIL import Image
from safetensors.torch import load_file
from segment_helpers import SIZE, TINY_UNET, masks_in, prepared, rewrite, scenes
from torch.nn.functional import cross_entropy, interpolate
from torchmetrics.functional import classification as reference

import stoker
from stoker.hardware import choose_device
from stoker.spec_loader import load_spec
from stoker.tasks.segment import inference, networks
from stoker.tasks.segment.classes import IGNORED
from stoker.tasks.segment.framing import Tile
from stoker.tasks.segment.kernels import tune_segmenter
from stoker.tasks.segment.losses import loss_terms
from stoker.tasks.segment.spec import DECODERS
from stoker.tasks.segment.tao_unet import TaoUnet


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its masks have gaps in their ids and a void, and are not of the network's size."""
    folder = tmp_path_factory.mktemp("segment")
    keys = scenes(folder)
    for split in ("train", "val"):
        rewrite(
            folder / split / "masks",
            lambda ids: np.where(np.arange(SIZE[1]) < 5, 11, 3 * ids).astype(np.uint8),
        )
    return stoker.train(
        "segment",
        TINY_UNET,
        keys,
        {"data.ignore_index": 11, "train.steps": 40, "train.lr": 0.01, "run.dir": folder / "run"},
    )


def test_the_demo_learns_with_no_network():
    printed = cli("demo", "segment", env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}).stdout
    assert json.loads(Path("runs/demo/segment/summary.json").read_text())["best"]["miou"] > 0.85
    assert list(json.loads(printed.splitlines()[-1])["shares"]) == ["ground", "disc", "square"]


def test_taos_unet_has_its_published_count_and_operations():
    from torch.utils.flop_counter import FlopCounterMode

    classes = {"data.classes": list("abcdef"), "model.name": "tao_unet_vgg16", "model.args": {}}
    assert stoker.check("segment", TINY_UNET, scenes("."), classes)["parameters"] == 31_241_414
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        assert TaoUnet(6)(torch.empty(1, 3, 704, 1280)).shape == (1, 6, 704, 1280)
    assert round(counter.get_total_flops() / 1e9) == 1032


def test_metrics_are_torchmetrics_at_the_masks_own_size_and_score_agrees(run):
    data = run.path.parent / "val"
    results = stoker.predict(run, data / "images", out="out")
    assert Image.open(results[0]["overlay"]).size == SIZE[::-1]
    truth, predicted = (torch.tensor(np.stack(masks_in(folder))) for folder in (data / "masks", "out/masks"))
    assert set(predicted.unique().tolist()) == {0, 3, 6}
    arguments = predicted.long() // 3, torch.where(truth == 11, -1, truth.long() // 3), 3
    scores = stoker.eval(run)
    for name, function in {
        "iou": reference.multiclass_jaccard_index,
        "precision": reference.multiclass_precision,
        "recall": reference.multiclass_recall,
        "f1": reference.multiclass_f1_score,
    }.items():
        expected = function(*arguments, average="none", ignore_index=-1)
        assert [row[name] for row in scores["per_class"].values()] == pytest.approx(expected.tolist())
        assert scores[name.replace("iou", "miou")] == pytest.approx(expected.mean().item())
    assert scores["miou"] == run.summary["best"]["miou"] > 0.5
    rescored = json.loads(
        cli("score", "segment", data / "masks", "out", "data.ignore_index=11", "--json").stdout
    )
    assert rescored.items() <= scores.items()
    Path(results[0]["mask"]).unlink()
    with pytest.raises(stoker.InputError, match=r"000.png: it has no prediction"):
        stoker.score("segment", data / "masks", "out")


def test_the_saved_model_loads_in_its_library_and_gives_the_same_mask(run):
    context = json.loads((run.model_folder / "preprocessing.json").read_text())
    image = Image.open(run.path.parent / "val/images/000.png")
    pixels = np.array(image.resize(context["image_size"][::-1], Image.Resampling.BILINEAR)) / 255
    inputs = torch.tensor((pixels - context["mean"]) / context["std"]).float().permute(2, 0, 1)[None]
    logits = smp.from_pretrained(str(run.model_folder)).predict(inputs)
    expected = interpolate(logits, SIZE, mode="bilinear")[0].argmax(0).numpy()
    assert (stoker.load(run)(np.array(image))["ids"] == expected).all()


def test_inputs_of_one_name_keep_their_own_masks(run):
    inputs = [run.path.parent / f"{split}/images/000.png" for split in ("train", "val", "val")]
    assert len({result["mask"] for result in stoker.predict(run, inputs, out="out")}) == 3


def test_large_images_train_on_crops_and_are_predicted_in_tiles():
    keys = scenes(".", train=6, val=2, size=(70, 150)) | {
        "data.scale": 1,
        "data.image_size": 64,
        "train.steps": 60,
        "train.lr": 0.01,
    }
    run = stoker.train("segment", TINY_UNET, keys, "run.dir=run")
    stoker.predict(run, "val/images", out="out")
    assert stoker.score("segment", "val/masks", "out")["miou"] == pytest.approx(
        run.summary["best"]["miou"], abs=1e-3
    )
    assert run.summary["best"]["miou"] > 0.7


def test_many_classes_are_enlarged_a_few_at_a_time(monkeypatch):
    logits = torch.randn(7, 5, 6, generator=torch.manual_seed(0))
    monkeypatch.setattr(inference, "SCORES_AT_A_TIME", 2 * 11 * 13)
    expected = interpolate(logits[None], (11, 13), mode="bilinear")[0].argmax(0)
    assert (inference.likeliest(logits, Tile(None, (slice(0, 11), slice(0, 13)))) == expected).all()


def test_losses_equal_torchs_and_the_librarys():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 9, 11), torch.randint(4, (2, 9, 11))
    labels[labels == 3] = IGNORED
    pixels = torch.stack([one.flatten().bincount()[:3] for one in labels]).float()

    def terms(loss, weights):
        train = load_spec("segment", {"data.train": "x", "train.loss": loss}).train
        return loss_terms(
            logits, {"labels": labels.byte(), "pixels": pixels, "class_weights": weights}, train
        )

    weights, even = torch.tensor([0.5, 1, 3]), torch.ones(3)
    weighted = cross_entropy(logits, labels, weights, ignore_index=IGNORED)
    torch.testing.assert_close(terms("ce", weights)["pixel"] / (pixels @ weights).sum(), weighted)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORED)
    torch.testing.assert_close(
        terms("dice", even), {"dice": sum(map(dice, logits[:, None], labels[:, None]))}
    )
    assert list(terms("ce_dice", even)) == ["pixel", "dice"]
    own = cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none")
    torch.testing.assert_close(terms("focal", even)["pixel"], ((1 - (-own).exp()) ** 2 * own).sum())


def test_penalties_are_part_of_the_loss_and_of_the_step():
    keys = (
        TINY_UNET
        | scenes(".")
        | {
            "train.steps": 1,
            "train.optimizer": "sgd",
            "train.weight_decay": 0,
            "train.clip": 0,
            "train.lr": 0.1,
        }
    )
    start = last_state(stoker.train("segment", keys, "train.lr=1e-30", "run.dir=start"))
    plain, penalized = (
        stoker.train("segment", keys, *more)
        for more in (["run.dir=a"], ["run.dir=b", "train.l1=1e-3", "train.l2=0.02"])
    )
    weights = {
        name: tensor for name, tensor in start.items() if name.startswith("model.") and tensor.ndim > 1
    }
    penalty = sum(1e-3 * tensor.abs().sum() + 0.01 * tensor.square().sum() for tensor in weights.values())
    assert losses(penalized)[0] - losses(plain)[0] == pytest.approx(float(penalty), rel=1e-4)
    one, other = last_state(plain), last_state(penalized)
    for name, tensor in weights.items():
        torch.testing.assert_close(one[name] - other[name], 0.1 * (1e-3 * tensor.sign() + 0.02 * tensor))


def test_the_faster_decoder_gives_the_librarys_outputs_and_gradients():
    torch.manual_seed(0)
    plain = smp.Unet(
        "tu-test_resnet", encoder_weights=None, classes=3, decoder_channels=(16, 16, 8, 8, 8)
    ).double()
    tuned, inputs = deepcopy(plain), torch.randn(2, 3, 64, 96).double()
    tune_segmenter(tuned, choose_device("cpu"))
    results = []
    for model in (plain, tuned):
        (output := model(inputs)).square().sum().backward()
        results.append([output, *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("encoder", "decoder"),
    [("test_resnet", decoder) for decoder in get_args(DECODERS) if decoder != "dpt"]
    + [
        ("test_vit", "dpt"),
        ("test_convnext", "unet"),
        ("test_efficientnet", "fpn"),
        ("tao_unet_vgg16", None),
    ],
)
def test_every_decoder_trains_at_any_size_and_loads_again(encoder, decoder):
    size = [64, 96] if decoder == "dpt" else [45, 70]
    model = {"model.name": encoder, "model.decoder": decoder, "model.args": {}, "data.image_size": size}
    run = stoker.train(
        "segment", TINY_UNET | scenes(".", 4, 2) | model, "train.steps=1", "train.batch_size=2", "run.dir=run"
    )
    assert stoker.eval(run)["loss"] == pytest.approx(run.summary["best"]["loss"])


def test_a_run_starts_from_another_with_frozen_blocks_and_other_classes(run):
    start = {
        "model.name": run.path,
        "model.pretrained": None,
        "model.args": {},
        "model.freeze_blocks": [1, 3],
    }
    later = stoker.train(
        "segment",
        TINY_UNET | scenes(".") | start,
        {"data.classes": {"ground": 0, "shape": [1, 2]}, "run.dir": "later"},
    )
    before, after = (load_file(one.model_folder / "model.safetensors") for one in (run, later))
    same = {
        name.split(".")[2]
        for name in before
        if name.endswith("weight") and torch.equal(before[name], after[name])
    }
    assert same == {"conv1", "bn1", "layer2"}
    assert len(after["segmentation_head.0.bias"]) == 2


def test_a_classifier_gives_its_encoder():
    write_images(Path("photos"), per_class=3, seed=0)
    classifier = stoker.train("classify", TINY_CNN, "data.train=photos", "run.dir=classifier")
    task, _ = prepared(scenes("."), {"model.name": classifier.path, "model.pretrained": True})
    expected = load_file(classifier.model_folder / "model.safetensors")["layer2.0.conv1.weight"]
    assert torch.equal(task.build_model(True).encoder.model.layer2[0].conv1.weight, expected)


def test_a_models_config_cannot_name_a_file_to_load(run, tmp_path):
    config = json.loads((run.model_folder / "config.json").read_text())
    for change in ({"checkpoint_path": "x.pt"}, {"encoder_name": "tu-hf-hub:a/b"}):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(stoker.InputError, match=r"cannot be set here|not one of timm's"):
            networks.load(tmp_path)
