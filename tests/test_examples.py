"""The examples run, and their gradients are right and on the fast path."""

import re

import pytest
import torch
import torch.nn.functional as F

import te_ops
from examples import (
    adamw,
    batch_norm,
    cross_entropy,
    dropout_add_norm,
    embedding,
    group_norm,
    in_relax,
    layer_norm,
    rms_norm,
    rope,
    softmax,
    swiglu,
    swish,
)
from te_ops import Spec
from te_ops.testing import assert_close
from te_ops.torch import wrap
from tests import philox
from tests.autodiff.support import normal
from tests.ops.autograd import assert_matches_autograd


@pytest.mark.parametrize(
    "example",
    [
        *(swish, swiglu, softmax, layer_norm, rms_norm, group_norm, rope),
        *(cross_entropy, embedding, dropout_add_norm, adamw),
    ],
)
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


def randn(*shape):
    return torch.tensor(normal(*shape), dtype=torch.float32)


def assert_trains_like(op, formula, *inputs):
    """The wrapped op's value and gradients, against the formula's in float64."""

    def run(function, dtype=None):
        given = [
            x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in inputs
        ]
        y = function(*given)
        dy = torch.arange(y.numel()).reshape(y.shape) % 7 - 2.5  # Exact in any dtype.
        gradients = torch.autograd.grad(y, [x for x in given if x.requires_grad], dy.to(y.dtype))
        return y.detach(), *gradients

    assert_close(run(wrap(op)), run(formula, torch.float64))


def test_rms_norm_agrees_with_pytorch():
    def formula(x, gain):
        return F.rms_norm(x, gain.shape, gain, 1e-6)

    assert_trains_like(rms_norm.rms_norm, formula, randn(2, 5, 19).bfloat16(), randn(19))


def test_rope_agrees_with_pytorchs_complex_product():
    def formula(x, cos, sin):
        turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    tables = map(torch.tensor, rope.tables(5, 12))
    assert_trains_like(rope.rope, formula, randn(2, 5, 3, 12), *tables)


def test_rope_makes_no_float32_copy_of_long_tables():
    x, table = Spec((2, 2048, 32, 64), "bfloat16"), Spec((2048, 32), "bfloat16")
    assert "workspace: 0 bytes" in rope.rope.compile(x, table, table).explain()


@pytest.mark.parametrize("labels", [[3, -100, 0, 18, 3], [-100] * 5], ids=["some", "all"])
def test_cross_entropy_ignores_rows_as_pytorch_does(labels):
    logits, labels = 30 * randn(5, 19), torch.tensor(labels)
    assert_trains_like(cross_entropy.cross_entropy, F.cross_entropy, logits, labels)


def test_cross_entropy_refuses_a_label_beyond_the_vocabulary():
    with pytest.raises(te_ops.Error, match="out of bounds"):
        wrap(cross_entropy.cross_entropy)(randn(5, 19).requires_grad_(), torch.arange(15, 20))


def test_cross_entropy_has_no_workspace_of_the_logits_size():
    op = cross_entropy.cross_entropy
    logits, labels = Spec((4096, 128256), "bfloat16"), Spec((4096,), "int64")
    for kernel in op.compile(logits, labels), te_ops.grad(op).compile(logits, labels):
        assert int(re.search(r"workspace: (\d+) bytes", kernel.explain())[1]) < 1 << 20


def test_embedding_agrees_with_pytorch():
    def formula(table, tokens):
        return F.embedding(tokens, table)

    tokens = torch.tensor([[3, 0, 3], [6, 3, 0]])
    assert_trains_like(embedding.embedding, formula, randn(7, 19), tokens)


def test_dropout_add_norm_agrees_with_pytorch_on_the_same_mask():
    def formula(x, residual, gamma, beta, seed):
        kept = torch.tensor(philox.uniform(int(seed), x.shape) >= 0.25)
        return F.layer_norm(x * kept / 0.75 + residual, gamma.shape, gamma, beta)

    op = dropout_add_norm.dropout_add_norm.bind(p=0.25)
    assert_trains_like(op, formula, *randn(2, 5, 19), *randn(2, 19), torch.tensor(42))


def test_adamw_follows_pytorchs_under_a_schedule_with_one_kernel():
    start, *gradients = randn(6, 5, 19)
    state = start.clone(), torch.zeros(5, 19), torch.zeros(5, 19)
    kernel = adamw.adamw.compile(*state, start, 1, *[0.0] * 5)
    weight = start.double()
    optimiser = torch.optim.AdamW([weight])
    for step, grad in enumerate(gradients, start=1):
        lr, betas, epsilon, decay = 0.1 / step, (1 - 0.1 * step, 0.95), 1e-3, 0.1 * step
        kernel(*state, grad, step, lr, *betas, epsilon, decay, out=state)
        optimiser.param_groups[0].update(lr=lr, betas=betas, eps=epsilon, weight_decay=decay)
        weight.grad = grad.double()
        optimiser.step()
    moments = optimiser.state[weight]
    assert_close(state, (weight, moments["exp_avg"], moments["exp_avg_sq"]))
