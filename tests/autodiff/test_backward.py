"""The backward walk: what it skips, how far it goes, and what it refuses."""

import numpy as np
import pytest
import torch

import te_ops
from te_ops import Spec
from te_ops.lang import stop_gradient, te, topi
from tests.autodiff.support import normal, passes, pullback
from tests.ops.autograd import assert_matches_autograd


def test_third_order():
    op = te_ops.op(lambda x, y: topi.sum(topi.sin(x * y), 0))
    assert_matches_autograd(op, lambda x, y: (x * y).sin().sum(0), normal(2, 3), normal(3), order=3)


def test_a_chain_of_a_thousand_stages():
    def chain(x):
        for _ in range(500):
            x = x * 1.001 + 0.5
        return x

    np.testing.assert_allclose(pullback(chain, normal(3), np.ones(3))[0], 1.001**500)


def test_a_zero_cotangent_adds_no_work_and_no_nan():
    op = te_ops.op(lambda x: (x * 3, topi.log(x) / topi.sum(x)))
    assert te_ops.vjp(op)(np.zeros(2), np.ones(2), None)[0].tolist() == [3, 3]
    large = Spec((1 << 24,), "float32")
    assert passes(te_ops.vjp(op).compile(large, large, None)) == 1


def test_an_input_that_nothing_depends_on_gets_zeros():
    dx, dy = pullback(lambda x, y: x, normal(2), np.ones((2, 3), "float16"), np.array([4.0, 5]))
    assert dx.tolist() == [4, 5]
    assert dy.dtype == "float16" and dy.tolist() == [[0] * 3] * 2


def test_one_tensor_as_two_outputs():
    (dx,) = pullback(lambda x: [x * x] * 2, np.array([3.0]), np.array([1.0]), np.array([10.0]))
    assert dx.tolist() == [66]


def test_an_extern_stage_is_refused_by_name():
    with pytest.raises(te_ops.Error, match=r"`running`, which is made with te\.extern.*bprop"):
        pullback(lambda x: topi.scanop(x, te.max, 0, "running"), normal(3), normal(3))


def test_a_scan_is_refused_by_name():
    def running_sum(x):
        state = te.placeholder((3, 2), x.dtype)
        first = te.compute((1, 2), lambda _, i: x[0, i])
        return te.scan(first, te.compute((3, 2), lambda t, i: state[t - 1, i] + x[t, i]), state)

    with pytest.raises(te_ops.Error, match=r"te\.scan"):
        pullback(running_sum, normal(3, 2), normal(3, 2))


def test_what_needs_no_gradient_need_not_be_differentiable():
    def weighted(x, w):
        return x * topi.prod(w) * stop_gradient(topi.prod(x))

    x, w = torch.tensor([2.0, 3]), torch.tensor([5.0, 7])
    assert pullback(weighted, x, w, torch.ones(2), wrt=0)[0].tolist() == [210, 210]
