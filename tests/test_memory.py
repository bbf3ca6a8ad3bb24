"""The plan: what it picks, what it says, and how it shrinks."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import TINY_VIT, assert_same_run, before_step, cli, crash_at, last_state, losses, words
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.engine.estimate import Hardware
from stoker.engine.footprint import Cost, Footprint, WeightKind
from stoker.engine.learner import Learner
from stoker.engine.planner import Planner
from stoker.engine.weights import spilled
from stoker.hardware import Device
from stoker.runs.folder import Run
from stoker.spec_loader import load_spec
from stoker.tasks.classify.task import Classify

LOSS = Classify.loss
VIT_LARGE = {"model.name": "vit_large_patch16_224", "data.image_size": 224, "run.precision": None}


@pytest.mark.parametrize(
    ("gpus", "gigabytes", "strategy", "offload"),
    [(4, 80, "ddp", "none"), (4, 4, "zero2", "none"), (8, 1.3, "fsdp", "none"), (1, 3, "zero2", "optimizer")],
)
def test_described_gpus_get_the_simplest_plan_that_fits(keys, gpus, gigabytes, strategy, offload):
    plan = stoker.check("classify", keys, VIT_LARGE, gpus=gpus, gpu_memory=gigabytes)["plan"]
    assert (plan["processes"], plan["strategy"], plan["offload"]) == (gpus, strategy, offload)
    assert plan["batch_size"] == 8
    assert plan["memory_bytes"] <= plan["device_memory_bytes"] == gigabytes * 1e9
    assert ("fastest of all" in plan["reason"]) == (strategy != "ddp")
    assert (plan["host_memory_bytes"] > 16 * 300e6) == (offload == "optimizer")


def test_if_nothing_fits_check_says_what_would(keys):
    settings = [*words(keys | VIT_LARGE), "run.offload=none", "--gpus=1", "--gpu-memory=2"]
    result = cli("check", "classify", *settings, "--json", status=2)
    assert json.loads(result.stdout)["ok"] is False
    assert "What would fit" in result.stderr
    advice = result.stderr.split("; ")[1].split()
    assert "run.offload=optimizer" in advice
    assert "optimizer offloaded" in cli("check", "classify", *settings, *advice).stdout


def test_a_run_that_cannot_fit_is_refused_before_it_begins(keys):
    with pytest.raises(stoker.InputError, match="Nothing fits"):
        stoker.train("classify", keys, VIT_LARGE, "run.memory_gb=2")
    assert not Path("run").exists()


def test_batch_norm_gets_recomputation_and_others_get_smaller_passes(keys):
    def squeezed(name):
        settings = {"model.name": name, "data.image_size": 448, "train.batch_size": 21, "run.precision": None}
        roomy = stoker.check("classify", keys, settings, gpu_memory=80)["plan"]
        assert (roomy["micro_batch"], roomy["recompute"]) == (21, 0)
        return stoker.check("classify", keys, settings, gpu_memory=0.9e-9 * roomy["memory_bytes"])["plan"]

    cnn, vit = squeezed("resnet50"), squeezed("vit_base_patch16_224")
    assert cnn["micro_batch"] == 21 > cnn["recompute"] > 0
    assert vit["micro_batch"] < 21 or vit["recompute"]


def test_recomputing_changes_nothing_and_keeps_less(keys):
    noisy = {"model.drop_path": 0.3, "model.args": {"drop_rate": 0.2}}
    kept = {"run": [], "recomputed": []}
    for name, count in [("run", 0), ("recomputed", 4)]:
        note = lambda tensor, sizes=kept[name]: sizes.append(tensor.numel()) or tensor  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            stoker.train("classify", keys, noisy, {"run.dir": name, "run.recompute": count})
    assert_same_run("run", "recomputed")
    assert sum(kept["recomputed"]) < sum(kept["run"]) / 2


@pytest.fixture
def short_of_memory(monkeypatch):
    """From step 3 on, a backward pass over more than 3 samples fails half-way."""
    steps, loss = [0], LOSS

    def fail(_gradient):
        raise torch.OutOfMemoryError("out of memory")

    def hungry(self, model, batch):
        if steps[-1] >= 3 and len(batch["labels"]) > 3 and type(batch["labels"]) is torch.Tensor:
            hook = next(model.children()).register_forward_hook(
                lambda *call: call[2].register_hook(fail) and None
            )
            try:
                return loss(self, model, batch)
            finally:
                hook.remove()
        return loss(self, model, batch)

    monkeypatch.setattr(Classify, "loss", hungry)
    return before_step(lambda step, _: steps.append(step))


@pytest.mark.parametrize("layout", [[], ["run.offload=optimizer"]], ids=["plain", "offloaded"])
def test_one_process_does_the_step_again_in_smaller_passes(keys, short_of_memory, layout, capsys):
    keys = keys | TINY_VIT
    whole = stoker.train("classify", keys, "run.dir=whole")
    with short_of_memory:
        run = stoker.train("classify", keys, layout)
    assert "Out of memory in step 3" in capsys.readouterr().err
    assert run.summary["layout"]["micro_batch"] <= 3
    assert losses(run) == pytest.approx(losses(whole), abs=1e-5)


def test_a_model_that_cannot_be_sized_still_shrinks(keys, short_of_memory, monkeypatch, capsys):
    loss = Classify.loss
    monkeypatch.setattr(Classify, "loss", lambda *call: bool(call[2]["kept"].sum()) and loss(*call))
    with short_of_memory:
        layout = stoker.train("classify", keys, TINY_VIT).summary["layout"]
    assert "could not be sized" in capsys.readouterr().err
    assert layout["micro_batch"] == 2


def test_a_smaller_plan_is_kept_until_a_key_changes(keys, short_of_memory, monkeypatch):
    with short_of_memory:
        shrunk = stoker.train("classify", keys).summary["layout"]
    monkeypatch.setattr(Classify, "loss", LOSS)
    assert stoker.train("run", "train.steps=7").summary["layout"] == shrunk
    assert stoker.train("run", "train.steps=8", "run.memory_gb=50").summary["layout"]["micro_batch"] == 8


@pytest.mark.parametrize(
    "name", ["coat_lite_tiny", "regnetx_002", "test_efficientnet", "swin_tiny_patch4_window7_224"]
)
def test_other_architectures_shard_recompute_and_resume(keys, name):
    keys = keys | {"model.name": name, "train.steps": 3, "train.optimizer": "sgd", "train.lr": 1e-4}
    plain = stoker.train("classify", keys, "run.dir=plain")
    for step, strategy in [(2, "fsdp"), (3, "ddp")]:
        with crash_at(step):
            stoker.train("classify", keys, f"run.strategy={strategy}", "run.checkpoint_every=1")
    sharded = stoker.train("classify", keys, "run.strategy=fsdp", "run.recompute=99")
    assert sharded.summary["layout"]["recompute"] > 2
    assert losses(sharded) == pytest.approx(losses(plain), abs=2e-3)


def test_a_pass_that_is_done_again_updates_the_statistics_once(keys, short_of_memory):
    with short_of_memory:
        run = stoker.train("classify", keys, "train.steps=3", "data.image_size=64")
    passes = math.ceil(5 / run.summary["layout"]["micro_batch"])
    assert last_state(run)["model.bn1.num_batches_tracked"] in (2 + passes, 1 + passes)


def test_the_probe_meets_a_shortage_before_the_first_step(keys, monkeypatch, capsys):
    keys = keys | TINY_VIT | {"data.image_size": 160, "run.memory_gb": 1.5}
    whole, probe = stoker.train("classify", keys, "run.dir=whole", "run.memory_gb=100"), Learner.probe

    def hungry(self, batch, accumulates):
        probe(self, batch, accumulates)
        if batch.samples > 4:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Learner, "probe", hungry)
    assert losses(stoker.train("classify", keys)) == pytest.approx(losses(whole), abs=1e-5)
    assert "Out of memory on the largest batch" in capsys.readouterr().err


def test_when_no_plan_is_left_the_run_says_what_would_fit(keys):
    def fail(step, _passes):
        if step == 3:
            raise torch.OutOfMemoryError

    with (
        before_step(fail),
        pytest.raises(stoker.StokerError, match=r"in step 3. Nothing fits .* What would fit"),
    ):
        stoker.train("classify", keys)
    assert Run("run").summary["status"] == "failed"


def test_a_large_model_is_built_in_mapped_files():
    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(1024, 512), torch.nn.Linear(512, 1024))
        model[1].weight = model[0].weight
        torch.nn.init.trunc_normal_(model[0].weight)
        return model

    weights = spilled(build)
    torch.testing.assert_close(weights, build().state_dict(), rtol=0, atol=0)
    assert weights["0.weight"].is_shared()
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()
    assert not list(Path("cache").iterdir())


@given(
    st.sampled_from(["cpu", "cuda"]),
    st.integers(1, 8),
    st.integers(1, 70),
    st.floats(0.5, 40),
    st.booleans(),
)
def test_a_plan_fits_if_any_does_and_shrinking_ends(kind, processes, batch, gigabytes, batch_norm):
    blocks = [Cost(kept=3e7, entering=2e6, forward=1e9, backward=2e9, calls=20) for _ in range(6)]
    footprint = Footprint(
        blocks, Cost(1e7), 4e6, {WeightKind(True, True, 4): 3 * 10**8}, [5 * 10**7] * 6, batch_norm
    )
    hardware = Hardware(Device(torch.device(kind), "bf16", kind, []), processes, gigabytes * 1e9, math.inf)
    planner = Planner(load_spec("classify", {"data.train": "any"}), footprint, hardware, batch, 1)
    layout = planner.choose()
    assert planner.fits(layout) == any(map(planner.fits, planner._layouts()))
    for _ in range(20):
        assert layout.micro_batch * processes > 1 or not batch_norm or batch == 1
        if (successor := planner.smaller(layout)) is None:
            return
        assert successor.micro_batch <= layout.micro_batch
        layout = successor
    pytest.fail("still shrinking")
