"""These run where there is a CUDA GPU. One is enough."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import torch
from chat_helpers import TINY_CHAT, write_model, write_rows
from helpers import (
    STOKER,
    TINY_DETECTOR,
    TINY_VIT,
    TINY_WHISPER,
    before_step,
    crash_at,
    faults,
    free_port,
    losses,
    train,
    words,
)
from segment_helpers import SIZE, TINY_UNET, scenes

import stoker
from stoker.runs.folder import Run
from stoker.tasks.detect3d.demo import write_scenes
from stoker.tasks.transcribe.demo import write_config, write_tunes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no CUDA GPU")

# 7 GB or so in one pass.
LARGE = {
    "model.name": "vit_small_patch16_224",
    "data.image_size": 896,
    "train.batch_size": 16,
    "train.steps": 4,
    "run.precision": "bf16",
}


@pytest.fixture
def keys(keys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    return keys | {"run.device": "cuda", "run.processes": 1}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_offload_follows_the_plain_run_and_resumes(keys, strategy, precision):
    settings = TINY_VIT | {"run.device": "cuda", "run.precision": precision, "train.average": 0.5}
    settings |= {"data.test": keys["data.val"], "run.checkpoint_every": 2, "run.micro_batch": 3}
    plain = stoker.train("classify", keys, settings, "run.dir=plain")
    offload = {"run.strategy": strategy, "run.offload": "optimizer"}
    with crash_at(4):
        stoker.train("classify", keys, settings, offload)
    run = stoker.train("classify", keys, settings, offload)
    assert losses(run) == pytest.approx(losses(plain), abs=1e-4 if precision == "fp32" else 0.03)
    assert run.summary["test"]["loss"] == pytest.approx(run.summary["best"]["loss"], abs=1e-4)


def test_a_step_that_runs_out_of_memory_is_done_again(keys, capsys):
    whole = stoker.train("classify", keys, LARGE, "run.dir=whole")
    peak, taken = whole.summary["peak_memory_bytes"], []

    def take_memory(step, _passes):
        if step == 3 and not taken:
            taken.append(torch.empty(int(0.9 * peak), dtype=torch.uint8, device="cuda"))

    torch.cuda.empty_cache()
    with before_step(take_memory):
        run = stoker.train("classify", keys, LARGE, {"run.memory_gb": 1.6 * peak / 1e9})
    assert "Out of memory in step 3. Doing it again" in capsys.readouterr().err
    assert losses(run) == pytest.approx(losses(whole), abs=0.05)


@pytest.mark.parametrize(("gigabytes", "offload"), [(3, "none"), (1.2, "none"), (0.5, "optimizer")])
def test_a_plan_is_found_for_little_memory(keys, gigabytes, offload):
    model = {"model.name": "vit_base_patch32_224", "data.image_size": 224} if offload == "optimizer" else {}
    torch.cuda.empty_cache()
    summary = stoker.train("classify", keys, LARGE, model, {"run.memory_gb": gigabytes}).summary
    assert (summary["status"], summary["layout"]["offload"]) == ("finished", offload)
    assert summary["peak_memory_bytes"] < gigabytes * 1e9


def test_a_killed_process_is_started_again(keys):
    fault = faults({"step": 4, "do": "SIGKILL", "once": True})
    assert "Restart 1 of 1" in train(keys, "run.restarts=1", "run.checkpoint_every=1", env=fault).stderr
    assert Run("run").summary["status"] == "finished"


@pytest.mark.parametrize("layout", ["ddp none", "zero2 optimizer", "fsdp none"])
def test_two_ranks_over_nccl_equal_one(keys, layout):
    """NCCL takes ranks with different host ids for different machines, so the two can share a GPU."""
    keys = keys | {
        "train.optimizer": "sgd",
        "train.lr": 1e-3,
        "train.batch_size": 7,
        "run.checkpoint_every": 2,
    }
    one = stoker.train("classify", keys, "run.dir=one")
    strategy, offload = layout.split()
    command = [
        *STOKER,
        "train",
        "classify",
        *words(keys),
        f"run.strategy={strategy}",
        f"run.offload={offload}",
    ]
    for planned, status in [([{"step": 3, "rank": 1, "do": "SIGTERM"}], 143), ([], 0)]:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        with contextlib.ExitStack() as stack:
            ranks = [
                subprocess.Popen(
                    command, env=faults(*planned, **shared, RANK=rank, NCCL_HOSTID=f"host{rank}")
                )
                for rank in "01"
            ]
            for rank in ranks:
                stack.callback(rank.kill)
            assert [rank.wait(120) for rank in ranks] == [status] * 2
    assert losses("run") == pytest.approx(losses(one), abs=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "setting", ["model.quantize=nf4", "model.lora=none", "train.optimizer=paged_adamw_8bit"]
)
@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt2"])
def test_chat_follows_the_cpu_and_resumes_there(kind, setting, precision, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    data = {"data.train": write_rows("train.jsonl", 12), "data.val": write_rows("val.jsonl", 4, seed=1)}
    keys = TINY_CHAT | data | {"model.name": write_model("base", kind), "train.steps": 12, "train.lr": 1e-6}
    cpu = stoker.train("chat", keys, setting, "run.dir=cpu")
    on_gpu = {
        "run.device": "cuda",
        "run.processes": 1,
        "run.precision": precision,
        "run.checkpoint_every": 10,
    }
    with crash_at(12):
        stoker.train("chat", keys, setting, on_gpu, "run.dir=run")
    run = stoker.train("chat", keys, setting, "run.dir=run")
    assert losses(run) == pytest.approx(losses(cpu), rel=1e-4 if precision == "fp32" else 0.02)
    assert stoker.load(run, "run.device=cuda")("apple", max_new_tokens=4) == stoker.load(
        cpu, "run.device=cpu"
    )("apple", max_new_tokens=4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_transcribe_follows_the_cpu(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    data = {
        "data.train": write_tunes(Path("train"), 24, seed=0),
        "data.val": write_tunes(Path("val"), 5, seed=1),
    }
    keys = (
        TINY_WHISPER | data | {"model.name": write_config(Path("base")), "train.steps": 12, "train.lr": 1e-6}
    )
    cpu = stoker.train("transcribe", keys, "run.dir=cpu", "train.spec_augment=0.1")
    on_gpu = {"run.device": "cuda", "run.processes": 1, "run.precision": precision}
    run = stoker.train("transcribe", keys, on_gpu, "run.dir=run", "train.spec_augment=0.1")
    assert losses(run) == pytest.approx(losses(cpu), rel=1e-4 if precision == "fp32" else 0.02)
    assert stoker.load(run, "run.device=cuda", timestamps=True)("val/0.wav")["seconds"] > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_segment_and_its_pruning_follow_the_cpu(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    keys = TINY_UNET | scenes(".") | {"data.scale": 1, "train.steps": 12, "train.lr": 1e-6}
    cpu = stoker.train("segment", keys, "run.dir=cpu")
    on_gpu = {"run.device": "cuda", "run.processes": 1, "run.precision": precision}
    run = stoker.train("segment", keys, on_gpu, "run.dir=run")
    assert losses(run) == pytest.approx(losses(cpu), rel=1e-4 if precision == "fp32" else 0.03)
    assert stoker.load(run)("val/images/000.png")["ids"].shape == SIZE
    stoker.prune(cpu, "run.device=cpu", "run.precision=fp32", ratio=0.5, out="small-cpu")
    assert stoker.prune(cpu, on_gpu, ratio=0.5, out="small")["after"]["latency_ms"] > 0
    assert losses("small") == pytest.approx(losses("small-cpu"), rel=1e-3 if precision == "fp32" else 0.03)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["test_resnet", "smoke_dla34"])
def test_detect3d_follows_the_cpu(name, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    keys = TINY_DETECTOR | write_scenes(Path(), {"train": 12, "val": 4})
    keys |= {"model.name": name, "train.steps": 24, "train.lr": 1e-7}
    cpu = stoker.train("detect3d", keys, "run.dir=cpu")
    on_gpu = {"run.device": "cuda", "run.processes": 1, "run.precision": precision}
    run = stoker.train("detect3d", keys, on_gpu, "run.dir=run")
    assert losses(run) == pytest.approx(losses(cpu), rel=1e-3 if precision == "fp32" else 0.05)
    assert "objects" in stoker.load(run)("training/image_2/000000.png")
    assert stoker.latency(run, calls=2)["mean_ms"] > 0
