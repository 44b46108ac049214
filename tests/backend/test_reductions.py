"""Reductions, softmax and losses."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.backend.harness import check

aten = torch.ops.aten
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def of_any_dtype(x):
    return (
        (x.sum(0), x.prod(-1), x.cumsum(-1), x.logsumexp(-1), x.sum(dtype=torch.bool)),
        (x.amax(0), x.min(), x.aminmax(dim=-1), x.max(-1), x.min(0, keepdim=True)),
        (x.any(-1), x.all(), x.any(())),
    )


def of_floats(x):
    norms = [torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, -1.5, math.inf)]
    moments = x.mean(-1), x.var(-1), x.std(-1, keepdim=True, correction=2.5)
    softmaxes = x.softmax(-1), x.log_softmax(-1), aten._safe_softmax(x, -1)
    return norms, moments, softmaxes, x.argmax(), x.argmin(-1)


def test_floats_with_ties_nan_and_infinities():
    x = torch.randn(6, 7)
    x[0, 2] = x[0, 4] = math.nan
    x[1, 3], x[2], x[3], x[4] = math.inf, -math.inf, 1.5, -(2.0**30)
    check(lambda x: (of_any_dtype(x), of_floats(x)), x, **CLOSE)


def test_booleans():
    check(of_any_dtype, torch.rand(3, 4) < 0.7, **CLOSE)


def test_no_axes():
    check(lambda x: (of_any_dtype(x), x.softmax(0), x.argmax()), torch.tensor(-2.5), **CLOSE)


def test_gradients_with_run_time_extents():
    def reductions(x):
        rows = F.layer_norm(x, x.shape[1:]), x.softmax(1), x.max(1)
        return rows, x.log_softmax(0), torch.var_mean(x, 0), x.norm()

    check(reductions, torch.randn(5, 7, requires_grad=True), dynamic=True, **CLOSE)


def test_a_running_product_of_floats_is_left_to_pytorch():
    x = torch.tensor([0.0, *[1e30] * 63])
    check(lambda x: x.cumprod(0), x, left=["aten.cumprod.default"], exact=True)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_negative_log_likelihood(reduction):
    def losses(x, labels, weight):
        return (
            F.cross_entropy(x, labels, weight, ignore_index=2, reduction=reduction),
            F.nll_loss(x[..., 0], labels[:, 0], ignore_index=2, reduction=reduction),
            F.nll_loss(x[0, :, 0], labels[0, 0], weight, reduction="sum"),
        )

    x, labels = torch.randn(4, 5, 3, requires_grad=True), torch.arange(12).view(4, 3) % 5
    labels[1, 0] = 2
    check(losses, x, labels, torch.rand(5), **CLOSE)


def test_cross_entropy_stores_nothing_of_the_logits_size_but_their_gradient():
    x, labels = torch.randn(128, 1000, requires_grad=True), torch.randint(1000, (128,))
    labels[3] = -100
    graphs = check(F.cross_entropy, x, labels, **CLOSE)
    large = [
        sum(o.spec.shape == x.shape for region, _ in g.regions for o in region.program.outputs)
        for g in graphs
    ]
    assert large == [0, 1]


def test_a_bad_label_or_probability_gets_eagers_error():
    loss = torch.compile(F.cross_entropy, backend="te_ops")
    for label in (5, -1):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            loss(torch.randn(3, 5), torch.tensor([0, label, 1]))
    loss = torch.compile(F.binary_cross_entropy, backend="te_ops")
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        loss(torch.tensor([0.5, 1.5]), torch.ones(2))


def test_pointwise_losses():
    def losses(x, p, target):
        by_distance = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss
        return (
            [loss(x, target) for loss in by_distance],
            F.binary_cross_entropy(p, target, target[0], reduction="none"),
            F.binary_cross_entropy_with_logits(p, target),
        )

    p = torch.rand(3, 5)
    p[0, 0] = 0
    inputs = torch.randn(3, 5, requires_grad=True), p.requires_grad_(), torch.rand(3, 5)
    check(losses, *inputs, **CLOSE)
    check(F.smooth_l1_loss, torch.tensor([math.nan, 3.0], requires_grad=True), torch.zeros(2))
