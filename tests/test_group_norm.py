import os
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn

from stoker.hardware import choose_device
from stoker.nn.group_norm import tune_group_norms

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize(
    ("groups", "shape"),
    [(16, (2, 16, 150, 97)), (5, (3, 40, 7, 9)), (32, (1, 512, 2, 3)), (4, (2, 12, 5, 5))],
)
def test_the_tuned_norm_gives_torchs_values_and_gradients(
    place, dtype, tolerance, groups, shape, monkeypatch
):
    monkeypatch.setenv("STOKER_TRITON", "1")
    torch.manual_seed(0)
    plain = nn.GroupNorm(groups, shape[1])
    for weight in plain.parameters():
        nn.init.normal_(weight)
    tuned, device = (
        deepcopy(plain).to(place),
        choose_device(place, "fp32" if dtype == torch.float32 else "bf16"),
    )
    tune_group_norms(tuned, device)
    maps, gradient = ((torch.randn(shape) + shift).to(dtype) for shift in (3, 0.2))
    results = []
    for norm, own in (
        (plain.double(), maps.double()),
        (tuned, maps.to(place, memory_format=torch.channels_last)),
    ):
        with device.autocast():
            normed = norm(own.requires_grad_())
        results.append([normed, *torch.autograd.grad(normed, [own, *norm.parameters()], gradient.to(normed))])
    for expected, actual in zip(*results, strict=True):
        assert (actual.cpu() - expected).norm() < tolerance * expected.norm()


INTERPRETED = """
import torch
from stoker.nn.group_norm_triton import GroupNorm

torch.manual_seed(0)
for groups, shape in [(16, (2, 16, 150, 37)), (5, (3, 40, 7, 9))]:
    maps = (torch.randn(shape) + 3).contiguous(memory_format=torch.channels_last)
    inputs = [one.requires_grad_() for one in (maps, torch.randn(shape[1]), torch.randn(shape[1]))]
    own, plain = GroupNorm.apply(*inputs, groups, 1e-5), torch.group_norm(maps, groups, *inputs[1:])
    gradient = torch.randn(shape)
    results = [[normed, *torch.autograd.grad(normed, inputs, gradient)] for normed in (own, plain)]
    for actual, expected in zip(*results):
        print(((actual - expected).norm() / expected.norm()).item())
"""


def test_the_triton_kernel_gives_torchs_results_in_the_interpreter():
    pytest.importorskip("triton")
    printed = subprocess.check_output(
        [sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert list(map(float, printed.split())) == pytest.approx([0] * 8, abs=1e-4)
