"""The arguments and results of `vjp` and `grad`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import te_ops
from te_ops.lang import topi

X, Y, ONES = np.array([1.0, 2]), np.array([3.0, 5]), np.ones(2)
COUNT = np.array([2, 2], "int32")


@te_ops.op
def product(x, count, y, *, factor=1.0):
    return count, x * y * factor


def lists(gradients):
    assert type(gradients) is tuple
    return [gradient.tolist() for gradient in gradients]


def test_only_floats_take_cotangents_and_get_gradients():
    assert lists(te_ops.vjp(product)(X, COUNT, Y, ONES)) == [[3, 5], [1, 2]]


def test_wrt_picks_and_orders_the_gradients():
    assert lists(te_ops.vjp(product, wrt=[2, 0])(X, COUNT, Y, ONES)) == [[1, 2], [3, 5]]
    assert lists(te_ops.vjp(product, wrt=2)(X, COUNT, Y, ONES)) == [[1, 2]]


def test_attributes_are_passed_or_bound_on_either_side():
    for call in (
        lambda *arguments: te_ops.vjp(product, 0)(*arguments, factor=2.0),
        te_ops.vjp(product.bind(factor=2.0), 0),
        te_ops.vjp(product, 0).bind(factor=2.0),
    ):
        assert lists(call(X, COUNT, Y, ONES)) == [[6, 10]]


def test_asking_again_does_not_trace_again():
    traces = []

    @te_ops.op
    def double(x):
        traces.append(None)
        return x * 2

    te_ops.vjp(double)(X, ONES)
    before = len(traces)
    assert lists(te_ops.vjp(double)(X, ONES)) == [[2, 2]]
    assert len(traces) == before


def test_the_cached_gradient_of_a_catalogue_op_needs_no_compiler():
    call = "te_ops.vjp(te_ops.ops.relu)(np.array([-1.0, 2]), np.ones(2))[0].tolist() == [0, 1]"
    script = f"import sys, numpy as np, te_ops; assert {call}; print('tvm' in sys.modules)"
    run = [sys.executable, "-c", script]
    outputs = [subprocess.run(run, check=True, capture_output=True, text=True) for _ in range(2)]
    assert outputs[1].stdout == "False\n"


def test_optional_inputs_may_be_left_out():
    backward = te_ops.vjp(te_ops.op(lambda x, y=None: (x, x * x if y is None else x * y)))
    assert lists(backward(X, None, ONES)) == [[2, 4]]
    assert lists(backward(X, None, None, ONES)) == [[2, 4]]
    assert lists(backward(X, Y, None, ONES)) == [[3, 5], [1, 2]]


def test_variadic_inputs():
    backward = te_ops.vjp(te_ops.op(lambda *xs: topi.concatenate(xs)))
    assert lists(backward(X, Y, np.arange(4.0))) == [[0, 1], [2, 3]]


def test_a_disabled_output_may_keep_its_place():
    backward = te_ops.vjp(te_ops.op(lambda x: (None, x * x)))
    assert lists(backward(X, ONES)) == lists(backward(X, None, ONES)) == [[2, 4]]


def test_grad_nests_and_fuses_into_other_ops():
    slope = te_ops.grad(te_ops.op(lambda x: topi.sum(x * x * x)))
    assert lists(slope(X)) == [[3, 12]]
    penalty = te_ops.op(lambda x: topi.sum(slope(x)[0] * slope(x)[0]))
    assert lists(te_ops.grad(penalty)(X)) == [[36, 288]]


def test_a_python_number_is_a_cotangent_of_one_element():
    backward = te_ops.vjp(te_ops.op(lambda x: topi.sum(x, keepdims=True)))
    assert lists(backward(X.astype("float32"), 3.0)) == [[3, 3]]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: te_ops.vjp(np.sin), TypeError, "`op` must be an op"),
        (lambda: te_ops.vjp(product, "x"), TypeError, "`wrt` must be positions"),
        (lambda: te_ops.vjp(product, []), ValueError, "`wrt` must be one or more"),
        (lambda: te_ops.vjp(product, -1), ValueError, "counted from 0"),
        (lambda: te_ops.vjp(product, 3), ValueError, r"among the inputs \(x, count, y\)"),
        (lambda: te_ops.vjp(product, 1)(X, COUNT, Y, ONES), TypeError, "`count`.*got int32"),
        (
            lambda: te_ops.vjp(product)(X, COUNT, Y),
            TypeError,
            r"vjp\(product\).*1 cotangent.*got 0",
        ),
        (lambda: te_ops.vjp(product)(X, COUNT, Y, X, X), TypeError, "1 cotangent.*got 2"),
        (lambda: te_ops.vjp(product)(X, COUNT, Y, X[:1]), ValueError, r"shape \(2,\), got \(1,\)"),
        (lambda: te_ops.vjp(product)(X, COUNT, Y, COUNT), TypeError, "floating-point, got int32"),
        (lambda: te_ops.vjp(te_ops.vjp(product))(X, COUNT, Y, X[:1], X, X), ValueError, "shape"),
        (lambda: te_ops.vjp(te_ops.vjp(product))(X, COUNT, Y, X, X), TypeError, "2 cotangent"),
        (lambda: te_ops.vjp(te_ops.op(lambda n: n))(COUNT), TypeError, "floating-point input"),
        (lambda: te_ops.grad(product)(X, COUNT, Y), ValueError, r"one element.*\(2,\).*vjp"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, te_ops.Error)


def test_a_sum_with_a_constant_start_is_differentiated():
    a, b, dy = np.random.default_rng(0).standard_normal((3, 5, 5))
    da, db = te_ops.vjp(te_ops.op(lambda a, b: topi.einsum("ij,jk->ik", a, b)))(a, b, dy)
    np.testing.assert_allclose([da, db], [dy @ b.T, a.T @ dy], rtol=1e-12)


def test_derived_ops_can_be_pickled():
    again = pickle.loads(pickle.dumps(te_ops.vjp(product.bind(factor=2.0), wrt=2)))
    assert lists(again(X, COUNT, Y, ONES)) == [[2, 4]]
    second = te_ops.vjp(te_ops.grad(te_ops.ops.reduction_layer), wrt=0).bind(axis=0)
    again = pickle.loads(pickle.dumps(second))
    assert lists(again(X, ONES, op="SUMSQ", coeff=3.0)) == [[6, 6]]
