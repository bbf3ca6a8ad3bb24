import sys

import pytest
import torch
from helpers import TINY_VIT, crash_at, losses

import stoker
from stoker.hardware import choose_device, gpu_precision

ACCELERATORS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA H100", (9, 0), "bf16"),
        ("NVIDIA A10G", (8, 6), "bf16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("NVIDIA GeForce GTX 1660", (7, 5), "fp32"),
        ("Tesla P100", (6, 0), "fp32"),
    ],
)
def test_each_gpu_gets_the_precision_it_is_fast_at(name, capability, precision):
    assert gpu_precision(name, capability) == precision


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for nvidia-smi is a shell script")
def test_a_gpu_that_torch_cannot_use_is_pointed_out(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla T4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    device = choose_device()
    assert device.place.type == "cpu"
    assert "GPU (Tesla T4) that torch" in device.warnings[0]
    with pytest.raises(stoker.InputError, match="Tesla T4"):
        choose_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device().warnings == []


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_trains_and_resumes_like_the_cpu(keys, device, precision):
    if not ACCELERATORS[device]:
        pytest.skip(f"this machine has no {device} device")
    expected = stoker.train("classify", keys, TINY_VIT, "run.dir=cpu")
    there = {"run.device": device, "run.precision": precision, "run.workers": None, "run.checkpoint_every": 2}
    with crash_at(4):
        stoker.train("classify", keys, TINY_VIT, there)
    run = stoker.train("classify", keys, TINY_VIT, there)
    assert losses(run) == pytest.approx(losses(expected), abs=0.01 if precision == "fp32" else 0.3)
    assert stoker.eval(run)["loss"] == pytest.approx(run.summary["best"]["loss"], abs=1e-3)
    assert len(stoker.predict(run, keys["data.val"])) == 9
