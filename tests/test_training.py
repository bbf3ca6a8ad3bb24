import copy
import math
import re
from pathlib import Path

import pytest
import timm
import torch
import yaml
from helpers import TINY_VIT, assert_same_run, before_step, last_state, losses, records, write_images
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torchvision.transforms.functional import normalize

import stoker
from stoker.runs.folder import Run
from stoker.tasks.classify.task import Classify


@pytest.fixture
def initial_models(monkeypatch):
    models, build = [], Classify.build_model

    def keep_copy(self, initial_weights):
        model = build(self, initial_weights)
        if initial_weights:
            models.append(copy.deepcopy(model))
        return model

    monkeypatch.setattr(Classify, "build_model", keep_copy)
    return models


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, 1e-3),
    "adam": lambda groups: torch.optim.Adam(groups, 1e-3),
    "sgd": lambda groups: torch.optim.SGD(groups, 1e-3, momentum=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("model_keys", [{}, TINY_VIT], ids=["cnn", "vit"])
def test_losses_equal_a_plain_pytorch_loop(keys, model_keys, name, initial_models):
    batches = []
    settings = {"train.recipe": "plain", "train.optimizer": name, "train.lr": 1e-3, "train.warmup": 0}
    with before_step(lambda _, passes: batches.append(passes[0].tensors)):
        run = stoker.train("classify", keys, model_keys, settings, "train.weight_decay=0.05", "train.steps=8")

    model, expected = initial_models[0], []
    decayed = {
        key: weight.ndim > 1 and key not in ("pos_embed", "cls_token")
        for key, weight in model.named_parameters()
    }
    groups = [
        {"params": [weight], "weight_decay": 0.05 * decayed[key]} for key, weight in model.named_parameters()
    ]
    optimizer = OPTIMIZERS[name](groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for batch in batches:
        images = normalize(batch["images"] / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        loss = cross_entropy(model(images), batch["labels"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    assert losses(run) == pytest.approx(expected, rel=1e-5)


def test_weighted_smoothed_mixed_loss_equals_pytorchs(keys, initial_models):
    batches = []
    settings = {
        "train.class_weights": {"red": 3, "blue": 0.5},
        "train.label_smoothing": 0.2,
        "train.mixup": 1,
    }
    with before_step(lambda _, passes: batches.append(passes[0].tensors)):
        run = stoker.train("classify", keys, TINY_VIT, settings, "train.steps=1")
    model, batch, weights = initial_models[0], batches[0], torch.tensor([0.5, 1, 3])
    kept = batch["kept"][:, None]
    targets = kept * torch.eye(3)[batch["labels"]] + (1 - kept) * torch.eye(3)[batch["partners"]]
    logits = model(
        normalize(batch["images"] / 255, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    )
    total = cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=0.2)
    assert 0 < kept.min() < 1
    assert losses(run) == pytest.approx([(total / (targets @ weights).sum()).item()], rel=1e-5)


@pytest.mark.parametrize("micro_batch", [1, 3, 5])
def test_accumulation_changes_nothing(keys, micro_batch):
    uneven = {
        "train.batch_size": 7,
        "train.class_weights": {"red": 4},
        "train.cutmix": 1,
        "train.randaugment": 9,
    }
    whole = stoker.train("classify", keys, TINY_VIT, uneven)
    split = stoker.train(
        "classify", keys, TINY_VIT, uneven, {"run.micro_batch": micro_batch, "run.dir": "split"}
    )
    assert losses(split) == pytest.approx(losses(whole), rel=1e-5)
    assert split.summary["best"] == pytest.approx(whole.summary["best"], rel=1e-4)


def test_batch_norm_never_normalises_one_image(keys):
    state = last_state(stoker.train("classify", keys, "run.micro_batch=1", "train.steps=2"))
    assert state["model.bn1.num_batches_tracked"] == 0


def test_the_saved_spec_repeats_the_run(keys):
    first = stoker.train("classify", keys)
    again = stoker.train(first.spec_file)
    assert again.path != first.path
    assert_same_run(first, again)
    assert losses(stoker.train("classify", keys, "train.seed=1", "run.dir=other")) != losses(first)


def test_run_folder_holds_what_the_manual_says(trained):
    summary, spec = trained.summary, yaml.safe_load(trained.spec_file.read_text())
    assert (summary["format"], summary["status"], summary["steps"]) == (1, "finished", 30)
    assert summary["parameters"] == sum(
        w.numel() for w in timm.create_model("test_resnet", num_classes=3).parameters()
    )
    assert summary["samples_per_second"] > 0 < summary["peak_memory_bytes"]
    assert [line["step"] for line in records(trained)] == list(range(1, 31))
    assert [line["step"] for line in records(trained, "val")] == [5, 10, 15, 20, 25, 30]
    best = max(records(trained, "val"), key=lambda line: (line["accuracy"], -line["loss"]))
    assert summary["best"] | {"split": "val"} == best
    assert best["accuracy"] == 1
    assert spec["data"]["classes"] == ["blue", "green", "red"]
    assert spec["run"]["micro_batch"] == "auto"
    assert "val: accuracy" in trained.log_file.read_text()

    board = EventAccumulator(str(trained.tensorboard_folder)).Reload()
    norms = [event.value for event in board.Scalars("train/grad_norm")]
    assert norms == pytest.approx([line["grad_norm"] for line in records(trained)])
    assert len(board.Scalars("val/accuracy")) == 6


def test_an_epoch_is_the_samples_over_the_batch_rounded_up(keys):
    run = stoker.train("classify", keys, {"train.steps": None, "train.epochs": 2, "train.eval_every": 4})
    assert run.summary["steps"] == 2 * math.ceil(21 / 8)
    assert [line["step"] for line in records(run, "val")] == [4, 6]


def test_without_validation_data_a_share_is_held_out(keys, capsys):
    run = stoker.train("classify", keys, {"data.val": None, "data.holdout": 0.3})
    assert "holding out 6 of the 21" in capsys.readouterr().err
    assert [split["samples"] for split in run.summary["data"].values()] == [15, 6]
    scores = stoker.eval(run)
    assert run.summary["best"].items() <= scores.items()
    assert [row["samples"] for row in scores["per_class"].values()] == [2, 2, 2]


def test_a_holdout_is_not_drawn_again_from_changed_data(keys, photos):
    run = stoker.train("classify", keys, {"data.val": None})
    write_images(photos / "train", per_class=9, seed=5)
    with pytest.raises(stoker.InputError, match="has changed"):
        stoker.eval(run)
    assert stoker.eval(run, {"data.val": photos / "val"})["samples"] == 9


def test_validation_can_be_turned_off(keys):
    run = stoker.train("classify", keys, "data.val=none")
    assert records(run, "val") == []
    assert run.summary["best"] == {"step": 6}
    assert torch.equal(
        load_file(run.model_folder / "model.safetensors")["fc.weight"], last_state(run)["model.fc.weight"]
    )
    with pytest.raises(stoker.InputError, match="without validation data"):
        stoker.eval(run)


@pytest.fixture
def worsening(keys, photos):
    """Validation labels contradict the training labels, so the first model is the best."""
    (photos / "val/red").rename(photos / "val/swap")
    (photos / "val/blue").rename(photos / "val/red")
    (photos / "val/swap").rename(photos / "val/blue")
    return keys | TINY_VIT | {"train.metric": "loss", "train.eval_every": 3, "train.steps": 18}


def test_an_early_best_is_kept_reported_and_tested(worsening, photos, capsys):
    run = stoker.train("classify", worsening, {"data.test": photos / "val"})
    best = run.summary["best"]
    assert best["loss"] == min(line["loss"] for line in records(run, "val"))
    assert best["step"] < run.summary["steps"] == 18
    assert re.search(
        rf"best model came at step {best['step']} of 18: .* followed it", capsys.readouterr().err
    )
    assert run.summary["test"]["loss"] == stoker.eval(run)["loss"] == best["loss"]
    assert stoker.eval(run, checkpoint="last")["loss"] == records(run, "val")[-1]["loss"] > best["loss"]


def test_early_stopping_waits_its_patience(worsening):
    summary = stoker.train("classify", worsening, "train.patience=2").summary
    assert summary["status"] == "finished"
    assert summary["steps"] == summary["best"]["step"] + 2 * 3 < 18


def test_the_average_is_what_is_validated_and_saved(keys, initial_models, monkeypatch):
    from stoker.engine.learner import Learner

    history, step = [], Learner.step

    def remember(self, *arguments):
        update = step(self, *arguments)
        history.append(self.model.fc.weight.detach().clone())
        return update

    monkeypatch.setattr(Learner, "step", remember)
    run = stoker.train("classify", keys, "train.average=0.3", "train.eval_every=100")
    expected = initial_models[0].fc.weight.detach()
    for number, weight in enumerate(history, 1):
        expected = torch.lerp(weight, expected, min(0.3, number / (number + 9)))
    torch.testing.assert_close(load_file(run.model_folder / "model.safetensors")["fc.weight"], expected)
    assert stoker.eval(run, checkpoint="last")["loss"] == run.summary["best"]["loss"]
    assert losses(run) == losses(stoker.train("classify", keys, "run.dir=unaveraged"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(keys, precision):
    exact = stoker.train("classify", keys, TINY_VIT)
    mixed = stoker.train("classify", keys, TINY_VIT, {"run.precision": precision, "run.dir": "mixed"})
    assert losses(mixed) != losses(exact)
    assert losses(mixed)[0] == pytest.approx(losses(exact)[0], rel=0.02)
    assert losses(mixed)[-1] < losses(mixed)[0]
    assert ("scaler.scale" in last_state(mixed)) == (precision == "fp16")


def poison(*steps):
    def action(number, passes):
        if number in steps:
            passes[0].tensors["images"] = passes[0].tensors["images"] * math.nan

    return before_step(action)


def test_a_step_that_is_not_finite_leaves_no_trace_in_the_model(keys):
    with poison(3):
        run = stoker.train("classify", keys)
    assert [line.get("skipped", False) for line in records(run)] == [False, False, True, False, False, False]
    assert run.summary["skipped_steps"] == 1
    state = last_state(run)
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert state["model.bn1.num_batches_tracked"] == 5


def test_a_run_that_stays_not_finite_fails(keys):
    with poison(*range(3, 100)), pytest.raises(stoker.StokerError, match="steps 3 to 22"):
        stoker.train("classify", keys, "train.steps=40")
    assert Run("run").summary["status"] == "failed"


@pytest.mark.parametrize("validation", [{}, {"data.val": "none"}])
def test_a_model_that_overflows_is_never_kept(keys, validation):
    with pytest.raises(stoker.StokerError, match="finite outputs"):
        stoker.train("classify", keys, validation, "train.lr=1e12", "train.steps=1")
    assert not Path("run/model").exists()


def test_a_run_that_ends_in_skipped_steps_has_failed(keys):
    with poison(4, 5, 6), pytest.raises(stoker.StokerError, match="steps 4 to 6"):
        stoker.train("classify", keys)
    assert Run("run").summary["status"] == "failed"


def test_a_skipped_last_step_does_not_cost_an_unvalidated_model(keys):
    with poison(6):
        run = stoker.train("classify", keys, "data.val=none")
    saved = load_file(run.model_folder / "model.safetensors")
    assert torch.equal(saved["fc.weight"], last_state(run)["model.fc.weight"])


def test_doubtful_settings_get_warnings(keys):
    result = stoker.check(
        "classify", keys, "train.warmup=50", "train.patience=2", "data.val=none", "run.micro_batch=1"
    )
    assert [
        word in warning
        for word, warning in zip(("warmup", "patience", "batch norm"), result["warnings"], strict=True)
    ] == [True] * 3


def test_the_callers_random_state_is_left_alone(keys):
    state = torch.get_rng_state()
    stoker.load(stoker.train("classify", keys, "train.steps=1"))
    assert torch.equal(torch.get_rng_state(), state)
