"""A seeded sample of PyTorch's OpInfo database, and the faults that the whole of it has shown."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.backend.harness import check
from tests.backend.opinfo import campaign, tally
from tests.backend.opinfo.comparison import Reference
from tests.backend.opinfo.observation import Call, observe
from tests.conftest import ROOT


def test_a_seeded_sample_matches_eager(tmp_path):
    command = [sys.executable, "-m", campaign.__name__, "1", tmp_path, "--pick", "32"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    records = campaign.read(tmp_path / "fixed.0.jsonl").values()
    classes = [tally.classify([record]) for record in records]
    assert len(classes) == 32
    assert classes.count(tally.WHOLE) >= 16


def _with_other_gradient(x):
    return x.exp().detach() + (x - x.detach()) * 1.001 * x.exp().detach()


@pytest.mark.parametrize(
    ("right", "wrong", "part"),
    [
        (lambda x: x / 3, lambda x: x * (1 / 3), "output 0"),
        (lambda x: x * 0, lambda x: x * 0 + 0, "output 0"),
        (torch.exp, lambda x: x.exp() * (1 + 2e-6), "output 0"),
        (lambda x: x.sum(0), lambda x: x.bfloat16().float().sum(0), "output 0"),
        (torch.exp, _with_other_gradient, "gradient 0"),
        (lambda x: -x.T, lambda x: -x.T.contiguous(), "strides of output 0"),
        (torch.clone, lambda x: x[:], "aliases"),
        (torch.neg, lambda x: (-x, x.data.zero_())[0], "input 0"),
        (lambda x: x[99], lambda x: x[0], "error"),
    ],
)
def test_the_comparison_finds_a_planted_fault(right, wrong, part):
    x = torch.randn(8, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    reference = Reference(Call(right, ((x,), {})))
    assert not reference.differences(observe(reference.call))
    assert part in reference.differences(observe(reference.call._replace(function=wrong)))


def test_what_pytorchs_decompositions_and_fake_tensors_get_wrong():
    torch.manual_seed(0)

    def function(x, index, margins, planes, places, broken, mean, variance):
        return (
            x.index_fill(1, index, 7),
            x.take(index.max()),
            F.batch_norm(x.transpose(1, 2), None, None, training=True).relu(),
            F.batch_norm(broken, mean, variance, training=True, momentum=0.0),
            x.clone().as_strided_((2, 2), (1, 1)),
            F.soft_margin_loss(margins, torch.ones(2), reduction="none"),
            F.max_unpool2d(planes, places, 2),
        )

    planes = torch.randn(1, 2, 4, 4).contiguous(memory_format=torch.channels_last)
    check(
        function,
        torch.randn(2, 6, 3),
        torch.tensor([-1, 2, 2]),
        torch.tensor([20.0, 30.0], requires_grad=True),
        *F.max_pool2d(planes, 2, return_indices=True),
        torch.tensor([[torch.nan], [1.0]]),
        torch.zeros(1),
        torch.ones(1),
        left=[
            "aten.as_strided.default",
            "aten.max_unpool2d.default",
            "aten.soft_margin_loss_backward.default",
        ],
        rtol=1e-4,
        atol=1e-20,
    )
