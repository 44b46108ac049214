"""The gradients of cumulative sums and products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import te_ops
from te_ops.lang import topi
from tests.autodiff.support import normal, passes, pullback


def differentiated(op):
    gradient = te_ops.grad(te_ops.op(lambda x: (op(x) * topi.cos(x)).sum()))
    return te_ops.op(lambda x: gradient(x)[0])


def test_a_product_with_zeros_has_derivatives_of_any_order():
    torch = pytest.importorskip("torch")
    x = normal(3, 6)
    x[0, 0] = x[1, 2] = x[1, 4] = x[2, 5] = 0
    given = torch.tensor(x, requires_grad=True)
    expected = given[:, :1]
    for i in range(1, 6):
        expected = torch.cat([expected, expected[:, -1:] * given[:, i : i + 1]], 1)
    op = te_ops.op(lambda x: x.cumprod(1))
    for _ in range(3):
        (expected,) = torch.autograd.grad((expected * given.cos()).sum(), given, create_graph=True)
        op = differentiated(op)
        assert_allclose(op(x), expected.detach(), rtol=1e-10, atol=1e-12)


def test_the_gradient_of_a_sum_is_one_pass():
    x = normal(4, 40)
    kernel = te_ops.vjp(te_ops.op(lambda x: topi.cumsum(x * x, 1))).compile(x, x)
    assert_allclose(kernel(x, x)[0], 2 * x * x[:, ::-1].cumsum(1)[:, ::-1])
    assert passes(kernel) == 1


@pytest.mark.parametrize(
    ("scan", "expected"), [(topi.cumsum, [1 / 2, 1 / 6, 0, 0]), (topi.cumprod, [1, 1 / 3, 0, 0])]
)
def test_what_follows_the_last_result_that_is_used_is_masked(scan, expected):
    x = np.array([4.0, 9.0, -1.0, np.nan])
    (dx,) = pullback(lambda x: scan(topi.sqrt(x))[:2], x, np.ones(2))
    assert_allclose(dx, expected)


def test_a_wrapped_product_has_second_derivatives():
    torch = pytest.importorskip("torch")
    from te_ops.torch import wrap

    x = torch.tensor([[2.0, 0, 3, 0.5], [1, -2, 3, 0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(wrap(te_ops.op(lambda x: x.cumprod(1))), x)


def test_a_float32_products_gradient_outlives_factors_that_leave_float32():
    gradient = te_ops.vjp(te_ops.op(lambda x: x.cumprod(0)))
    x = np.array([0, 0, *[10] * 50], "float32")
    assert gradient(x, np.ones_like(x))[0].tolist() == [1, *[0] * 51]
    x, dy = np.array([1e30, 1, *[0.1] * 50], "float32"), np.eye(52, dtype="float32")[-1]
    assert_allclose(gradient(x, dy)[0][1:], np.prod(x, dtype="float64") / x[1:], rtol=1e-5)
