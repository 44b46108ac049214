"""The examples run, and their gradients are right and on the fast path."""

import pytest
import torch
import torch.nn.functional as F

import te_ops
from examples import batch_norm, in_relax, layer_norm, softmax, swish
from te_ops import Spec
from tests.autodiff.support import normal
from tests.ops.autograd import assert_matches_autograd


@pytest.mark.parametrize("example", [swish, softmax, layer_norm])
def test_an_example_runs(example, capsys):
    example.main()
    assert "pass 1" in capsys.readouterr().out


def test_the_relax_program_runs(capsys):
    in_relax.main()
    assert 'call_dps_packed("te_ops_rms_norm_' in capsys.readouterr().out


def test_the_batch_norm_comparison_runs(capsys):
    batch_norm.main([("NHWC", (4, 5, 5, 8))])
    assert "ratio" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("op", "formula", "vectors"),
    [
        (swish.swish, F.silu, 0),
        (softmax.softmax, lambda x: torch.softmax(x, -1), 0),
        (layer_norm.layer_norm, lambda x, gamma, beta: F.layer_norm(x, (7,), gamma, beta), 2),
    ],
    ids=["swish", "softmax", "layer_norm"],
)
def test_gradients_agree_with_pytorch_and_avoid_the_fallback(op, formula, vectors):
    assert_matches_autograd(op, formula, normal(5, 7), *normal(vectors, 7))
    x, vector = Spec((32, 512, 1000), "float32"), Spec((1000,), "float32")
    assert "fallback" not in te_ops.vjp(op).compile(x, *[vector] * vectors, x).explain()
