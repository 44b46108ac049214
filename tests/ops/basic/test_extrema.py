import numpy as np
import pytest
import torch

import te_ops
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd

inf, nan = np.inf, np.nan

BOTH_GRADS = pytest.mark.parametrize(
    "grad", [ops.maximum_grad, ops.minimum_grad], ids=["max", "min"]
)


def lists(result):
    return [None if array is None else array.tolist() for array in result]


@pytest.mark.parametrize("op", [ops.maximum, ops.minimum], ids=["max", "min"])
def test_nan_propagates_from_either_side(op):
    assert np.isnan(op(np.float32([nan, 1, nan]), np.float32([1, nan, nan]))).all()


@BOTH_GRADS
def test_a_tie_goes_to_x_and_a_nan_to_y(grad):
    x, y, dz = np.float32([[1, -0.0, nan, 1], [1, 0, 1, nan], [2, 3, 4, 5]])
    assert lists(grad(x, y, dz)) == [[2, 3, 0, 0], [0, 0, 4, 5]]


def test_a_dropped_infinity_is_zero():
    x, y, dz = np.float32([[2, 1, 2, 1], [1, 2, 1, 2], [inf, inf, -inf, -inf]])
    assert lists(ops.maximum_grad(x, y, dz)) == [[inf, 0, -inf, 0], [0, inf, 0, -inf]]


def test_int32_stays_in_integers():
    big = 2**24 + 1
    x, y, dz = np.int32([big - 1, big, big]), np.int32([big]), np.int32([big, big + 2, 1])
    assert ops.maximum(x, y).tolist() == [big] * 3
    assert lists(ops.maximum_grad(x, y, dz)) == [[0, big + 2, 1], [big]]


@BOTH_GRADS
def test_attributes_pick_the_outputs(grad):
    x = np.float32([1, 2])
    assert lists(grad(x, x, x, grad_y=False)) == [[1, 2], None]
    with pytest.raises(te_ops.Error, match="grad_x and grad_y"):
        grad(x, x, x, grad_x=False, grad_y=False)


def test_a_number_takes_the_other_operands_dtype():
    x = np.float16([-1, 2])
    np.testing.assert_array_equal(ops.maximum(x, 0.5), np.float16([0.5, 2]), strict=True)
    np.testing.assert_array_equal(ops.minimum(0, x), np.float16([-1, 0]), strict=True)


def test_an_integer_beyond_the_range_saturates():
    x = np.uint8([0, 100, 255])
    np.testing.assert_array_equal(ops.minimum(x, 300), x, strict=True)
    np.testing.assert_array_equal(ops.maximum(x, -1), x, strict=True)


def test_a_fraction_is_not_truncated_to_an_integer():
    with pytest.raises(te_ops.Error, match="y must have the dtype of x"):
        ops.maximum(np.int32([1, 2]), 1.5)


def test_a_number_inside_an_op_is_differentiated_around():
    @te_ops.op
    def relu6(x):
        return ops.minimum(ops.maximum(x, 0), 6.0)

    (dx,) = te_ops.vjp(relu6)(np.float16([-1, 0, 3, 6, 7]), np.ones(5, "float16"))
    assert dx.tolist() == [0, 1, 1, 1, 0]


def test_a_broadcast_float16_gradient_is_summed_in_float32():
    ones = np.ones(5000, "float16")
    assert ops.maximum_grad(ones, np.float16([2]), ones).dy.tolist() == [5000]


def test_the_second_order_mask_holds_where_dz_is_zero():
    x, y, dz, gx, gy = np.float32([[2], [1], [0], [5], [7]])
    assert lists(te_ops.vjp(ops.maximum_grad)(x, y, dz, gx, gy)) == [[0], [0], [5]]
    assert lists(te_ops.vjp(ops.minimum_grad)(x, y, dz, gx, gy)) == [[0], [0], [7]]


def test_the_second_order_mask_is_per_element_under_broadcasting():
    x, y, dz = np.float32([1, 3, 1]), np.float32([2]), np.float32([1, 1, -1])
    *_, ddz = te_ops.vjp(ops.maximum_grad)(x, y, dz, np.float32([10, 20, 30]), np.float32([7]))
    assert ddz.tolist() == [7, 20, 7]


def test_a_disabled_output_takes_no_cotangent():
    x, y, dz, gy = np.float32([[2, 0], [1, 1], [1, 1], [5, 7]])
    *_, ddz = te_ops.vjp(ops.maximum_grad)(x, y, dz, gy, grad_x=False)
    assert ddz.tolist() == [0, 7]


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("maximum", [(3, 4), (3, 4)]),
        ("maximum", [(2, 1, 4), (3, 1)]),
        ("minimum", [(), (3, 4)]),
        ("minimum", [(3, 4), (1, 1, 4)]),
    ],
)
def test_gradients_match_autograd(name, shapes):
    random = np.random.default_rng(0)
    x, y = (np.asarray(random.standard_normal(shape)) for shape in shapes)
    assert_matches_autograd(getattr(ops, name), getattr(torch, name), x, y)


@pytest.mark.parametrize(
    ("grad", "x_wins"),
    [(ops.maximum_grad, torch.ge), (ops.minimum_grad, torch.le)],
    ids=["max", "min"],
)
def test_gradients_of_the_gradient_ops_match_autograd(grad, x_wins):
    def formula(x, y, dz):
        return dz.where(x_wins(x, y), 0).sum(1, keepdim=True), dz.where(~x_wins(x, y), 0).sum(0)

    random = np.random.default_rng(0)
    assert_matches_autograd(grad, formula, *map(random.standard_normal, [(3, 1), (4,), (3, 4)]))
