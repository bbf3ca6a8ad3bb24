from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import stoker
from stoker.engine.anyprecision import AnyPrecisionAdamW
from stoker.engine.loading import Share, divide
from stoker.engine.optimizers import LossScale, parameter_groups
from stoker.engine.order import SampleOrder
from stoker.engine.pace import Pace
from stoker.engine.plan import Plan
from stoker.engine.schedule import rate_factor
from stoker.nn.backbones import layers_by_depth
from stoker.spec import TrainSection
from stoker.tasks.protocol import Step, Unit


def train_section(**keys):
    return TrainSection(metric="loss", **keys)


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({"schedule": "constant"}, lambda o: lr_scheduler.ConstantLR(o, 1)),
        ({"schedule": "linear"}, lambda o: lr_scheduler.LinearLR(o, 1, 0, 20)),
        ({"schedule": "cosine", "lr_floor": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1)),
        ({"schedule": "step", "decay_steps": 6}, lambda o: lr_scheduler.StepLR(o, 6)),
        ({"schedule": "step", "decay_steps": [4, 15]}, lambda o: lr_scheduler.MultiStepLR(o, [4, 15])),
        ({"schedule": "exponential", "decay_steps": 5}, lambda o: lr_scheduler.ExponentialLR(o, 0.1**0.2)),
    ],
)
def test_schedules_equal_pytorchs(keys, reference):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
    schedule = reference(optimizer)
    for number in range(1, 21):
        assert rate_factor(train_section(warmup=0, **keys), Step(number, 20)) == pytest.approx(
            schedule.get_last_lr()[0]
        )
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("warmup", [4, 0.5])
def test_warm_up_rises_then_decay_takes_the_rest(warmup):
    train = train_section(warmup=warmup, schedule="linear")
    assert [rate_factor(train, Step(n, 8)) for n in range(1, 9)] == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]


def test_rates_by_layer_and_by_group():
    model = timm.create_model("test_vit", depth=2)
    train = train_section(
        lr=1, layer_decay=0.5, weight_decay=0.1, lr_groups={"blocks.0.mlp": 7, "*.qkv.bias": 9}
    )
    groups = parameter_groups(model, layers_by_depth(model, ["head.weight", "head.bias"]), train)
    found = {
        id(weight): (group["lr"], group["weight_decay"]) for group in groups for weight in group["params"]
    }
    expected = {
        "head.weight": (1, 0.1),
        "head.bias": (1, 0),
        "blocks.1.mlp.fc1.weight": (0.5, 0.1),
        "blocks.0.attn.proj.weight": (0.25, 0.1),
        "pos_embed": (0.125, 0),
        "blocks.0.mlp.fc1.weight": (7, 0.1),
        "blocks.1.attn.qkv.bias": (9, 0),
    }
    assert {name: found[id(model.get_parameter(name))] for name in expected} == expected
    with pytest.raises(stoker.InputError, match="fc matches no trainable parameter"):
        parameter_groups(model, [], train_section(lr=1, layer_decay=1, lr_groups={"fc": 1}))


def descend(weight, optimizer, gradients):
    for gradient in gradients:
        weight.grad = torch.as_tensor(gradient, dtype=weight.dtype).expand_as(weight).clone()
        optimizer.step()
    return weight.detach().float()


def test_anyprecision_in_fp32_is_adamw():
    gradients = torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    ours, theirs = torch.ones(20, requires_grad=True), torch.ones(20, requires_grad=True)
    optimizer = AnyPrecisionAdamW(
        [ours], weight_decay=0.1, momentum_dtype=torch.float32, variance_dtype=torch.float32
    )
    torch.testing.assert_close(
        descend(ours, optimizer, gradients),
        descend(theirs, torch.optim.AdamW([theirs], weight_decay=0.1), gradients),
    )


@pytest.mark.parametrize(("kahan", "expected"), [(False, 1.0), (True, 0.9)])
def test_kahan_summation_keeps_updates_that_bf16_rounds_away(kahan, expected):
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    optimizer = AnyPrecisionAdamW(
        [weight], momentum_dtype=torch.float32, variance_dtype=torch.float32, kahan=kahan
    )
    assert descend(weight, optimizer, [1.0] * 100).item() == pytest.approx(expected, abs=0.003)


def test_weight_and_variance_still_decay_in_bf16():
    weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    assert descend(weight, AnyPrecisionAdamW([weight], weight_decay=0.1), [0.0] * 1000) == pytest.approx(
        0.905, abs=0.005
    )
    optimizer = AnyPrecisionAdamW([weight])
    descend(weight, optimizer, [10.0] + [0.0] * 1000)
    assert optimizer.state[weight]["exp_avg_sq"].item() == pytest.approx(0.1 * 0.999**1000, rel=0.05)


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 9), st.integers(0, 3))
def test_each_epoch_sees_every_sample_once_and_no_batch_is_tiny(size, batch, seed, epoch):
    order = SampleOrder([(size, 1)], batch, seed)
    steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    batches = [order.indices(step).tolist() for step in steps]
    assert sorted(np.concatenate(batches)) == list(range(size))
    assert len(batches) == -(-size // batch)
    assert all(len(indices) == batch for indices in batches[:-2])
    assert all(min(batch, size) / 4 <= len(indices) <= batch for indices in batches)
    assert SampleOrder([(size, 1)], batch, seed).indices(steps[-1]).tolist() == batches[-1]


def test_epochs_differ_and_weights_repeat_a_source():
    order = SampleOrder([(4, 3), (20, 0.5)], 22, seed=0)
    first, second = order.indices(1), order.indices(2)
    assert np.bincount(first)[:4].tolist() == [3] * 4
    assert len(set(first[first >= 4])) == 10
    assert set(first) != set(second)


@given(st.integers(1, 40), st.integers(1, 2), st.integers(1, 50), st.integers(1, 9))
def test_passes_hold_each_unit_once_and_evenly(count, width, micro_batch, processes):
    units = [Unit(position, (0,) * width) for position in range(count)]
    by_rank = [divide(units, Share(micro_batch, rank, processes)) for rank in range(processes)]
    passes = [part for own in by_rank for part in own]
    assert len(set(map(len, by_rank))) == 1
    assert [unit for part in passes for unit in part] == units
    assert max(map(len, passes)) * width <= max(width, micro_batch)
    assert max(map(len, passes)) - min(map(len, passes)) <= 1


def test_the_loss_scale_moves_as_torchs_does():
    ours, theirs = LossScale(enabled=True), torch.amp.GradScaler("cpu")
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for finite in [False, True, False, False, *[True] * 2100, False]:
        theirs.scale(weight * (1 if finite else float("inf"))).backward()
        theirs.step(optimizer)
        theirs.update()
        optimizer.zero_grad()
        ours.update(finite)
        assert ours.value == theirs.get_scale()


def test_the_eta_leaves_out_start_up_and_counts_validations_and_growing_steps():
    plan = Plan(SampleOrder([(100, 1)], 10, 0), 40, 15, validation_samples=60)
    pace = Pace(plan, SimpleNamespace(cost=lambda step: 0.5 if step.number <= 20 else 1))
    pace.add_step(1, seconds=500, samples=10)
    assert pace.seconds_left(1) is None
    pace.add_step(2, seconds=1, samples=10)
    assert pace.samples_per_second() == 10
    assert pace.seconds_left(2) == pytest.approx(18 * 1 + 20 * 2 + 3 * 4)  # validations at 15, 30 and 40
    pace.validation_seconds = 7
    assert pace.seconds_left(31) == pytest.approx(9 * 2 + 7)
