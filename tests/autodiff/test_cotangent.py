"""What an op does not select leaks no NaN into its gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_ops
from te_ops import ops
from te_ops.lang import te, topi
from te_ops.torch import wrap
from tests.autodiff.support import pullback


def positive(x, value):
    return topi.where(topi.greater(x, 0.0), value, topi.full_like(value, 0.0))


def test_a_guard_passes_through_the_stages_before_a_select():
    backward = te_ops.vjp(te_ops.op(lambda x: positive(x, topi.exp(topi.log(x) * 0.5))))
    x, ones = np.array([-1.0, 0, 4, np.nan]), np.ones(4)
    np.testing.assert_allclose(backward(x, ones)[0], [0, 0, 0.25, 0])
    second = te_ops.vjp(backward)(x, ones, ones)
    np.testing.assert_allclose(second, [[0, 0, -1 / 32, 0], [0, 0, 0.25, 0]])


def test_an_infinite_cotangent_is_dropped_not_multiplied_by_zero():
    x, dy = np.array([-1.0, 2]), np.array([np.inf, 3])
    assert pullback(lambda x: topi.nn.relu(x), x, dy)[0].tolist() == [0, 3]


def test_a_guard_on_rows_passes_through_a_sum_along_them():
    def unit_rows(x, keep):
        return positive(keep, x / topi.sqrt(topi.sum(x * x, 1, keepdims=True)))

    x, keep = np.array([[0.0, 0], [3, 4]]), np.array([[0.0], [1]])
    (dx,) = pullback(unit_rows, x, keep, np.ones((2, 2)), wrt=0)
    np.testing.assert_allclose(dx, [[0, 0], [4 / 125, -3 / 125]])


def test_elements_that_a_slice_leaves_out_get_exactly_zero():
    def even_logs(x):
        logs = topi.log(x)
        return te.compute((2,), lambda i: logs[2 * i])

    (dx,) = pullback(even_logs, np.array([2.0, 0, 4, np.nan]), np.ones(2))
    assert dx.tolist() == [0.5, 0, 0.25, 0]


def test_a_factor_is_not_taken_out_of_a_sum_whose_terms_are_all_masked():
    def scaled(x, bias, scale):
        return positive(x, (x + bias) * scale)

    x, scale = np.array([[-1.0, 1], [-2, 1]]), np.array([np.inf, 3])
    (dbias,) = pullback(scaled, x, np.zeros(2), scale, np.ones((2, 2)), wrt=1)
    assert dbias.tolist() == [0, 6]


def root_of_squares(x):
    return topi.sqrt(topi.sum(x * x, 1, keepdims=True))


#: Ways to say that a row of zeros is left out, by a mask that has an entry for each element.
ROW_MASKS = {
    "broadcast": lambda x: topi.broadcast_to(topi.greater(root_of_squares(x), 0.0), x.shape),
    "reshaped": lambda x: topi.reshape(
        topi.repeat(topi.any(topi.greater(x, 0.0), 1), 2, 0), (2, 2)
    ),
    "by the data": lambda x: topi.not_equal(x, 0.0),
}


@pytest.mark.parametrize("mask", ROW_MASKS)
def test_a_row_that_is_masked_element_by_element(mask):
    def unit_rows(x):
        return topi.where(ROW_MASKS[mask](x), x / root_of_squares(x), topi.full_like(x, 0.0))

    (dx,) = pullback(unit_rows, np.array([[0.0, 0], [3, 4]]), np.ones((2, 2)))
    np.testing.assert_allclose(dx, [[0, 0], [4 / 125, -3 / 125]])


def assert_as_on_the_rows_kept(op, formula, x, *others):
    """To second order, and for a cotangent of 0 too. The first row of x is the one masked out."""
    inputs = [torch.tensor(value, requires_grad=True) for value in (x, *others)]

    def derivatives(y):
        dy = torch.ones_like(y).cumsum(-1).sub(1).requires_grad_()
        first = torch.autograd.grad(y, inputs, dy, create_graph=True)
        return first, torch.autograd.grad(sum(g.sin().sum() for g in first), [*inputs, dy])

    kept = formula(inputs[0][1:], *inputs[1:])
    expected = derivatives(torch.cat([torch.zeros_like(kept[:1]), kept]))
    torch.testing.assert_close(derivatives(wrap(te_ops.op(op))(*inputs)), expected)


def test_padding_reaches_neither_its_own_gradient_nor_a_parameters():
    def op(x, gain):
        scaled = x * gain
        return positive(x, scaled / root_of_squares(scaled))

    def formula(x, gain):
        return torch.where(x > 0, F.normalize(x * gain), 0)

    x = np.array([[np.nan] * 3, [1, -2, 3], [4, 5, -6]])
    assert_as_on_the_rows_kept(op, formula, x, np.array([0.5, 2, 3]))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_row_that_a_loss_ignores(reduction):
    def loss(logits, labels, weights):
        return topi.nn.nll_loss(topi.nn.log_softmax(logits), labels, weights, reduction, -100)

    logits, labels = np.array([[-np.inf] * 2, [0, np.log(3)], [np.nan, 1]]), [-100, 0, -100]
    dy = np.ones(3 if reduction == "none" else ())
    (dlogits,) = pullback(loss, logits, np.array(labels), np.ones(2), dy, wrt=0)
    np.testing.assert_allclose(dlogits, [[0, 0], [-0.75, 0.75], [0, 0]])


def test_an_element_that_wins_none_of_its_windows():
    def pooled_roots(x):
        return topi.nn.pool1d(topi.sqrt(x), [3], [1], [1], [0, 0], "max")

    (dx,) = pullback(pooled_roots, np.array([[[1.0, 0, 4, 0, 1]]]), np.ones((1, 1, 3)))
    assert dx.tolist() == [[[0, 0, 0.75, 0, 0]]]


def test_an_element_that_lies_in_no_window():
    def pooled_logs(x):
        return topi.nn.pool1d(topi.log(x), [4], [2], [1], [0, 0], "avg")

    (dx,) = pullback(pooled_logs, np.array([[[1.0] * 6 + [0]]]), np.ones((1, 1, 2)))
    assert dx.tolist() == [[[0.25, 0.25, 0.5, 0.5, 0.25, 0.25, 0]]]


def test_a_nan_that_is_not_masked_stays():
    def first_of_each_row(x, keep):
        return positive(keep, x / root_of_squares(x))

    keep = np.array([[1.0, 0], [0, 0]])
    (dx,) = pullback(first_of_each_row, np.zeros((2, 2)), keep, np.ones((2, 2)), wrt=0)
    np.testing.assert_array_equal(dx, [[np.nan, np.nan], [0, 0]])


def test_the_mask_of_a_rule_passes_through_the_stages_before_it():
    (dx,) = pullback(lambda x: ops.relu(topi.log(x)), np.array([0.0, 0.5, 4]), np.ones(3))
    assert dx.tolist() == [0, 0, 0.25]


@pytest.mark.parametrize(("leak", "expected"), [(0.0, [0, 0.25]), (1.0, [np.nan, 1.25])])
def test_a_mask_passes_through_a_rule_where_that_adds_nothing(leak, expected):
    reversed_root = te_ops.op(lambda x: topi.flip(topi.sqrt(x)))

    @reversed_root.bprop
    def rule(x, *, out, dout):
        gradient = topi.flip(dout / (out + out))
        return (gradient + leak if leak else gradient,)

    def masked(x):
        return positive(topi.flip(x), reversed_root(x))

    (dx,) = pullback(masked, np.array([0.0, 4]), np.ones(2))
    np.testing.assert_array_equal(dx, expected)
