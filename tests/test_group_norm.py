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
def test_the_tuned_norm_gives_torchs_values_and_gradients(place, dtype, tolerance, groups, shape):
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
