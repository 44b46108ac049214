"""Stages that only TVM can lower."""

import functools
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi

import te_ops
from te_ops import lang

X = np.random.default_rng(0).integers(-9, 10, (37, 50)).astype("float32")


def run(function, *arrays):
    return te_ops.op(function)(*arrays)


def sums(x, axis=None):
    return topi.scanop(x, operator.add, 0, "sums", axis)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: sums(x + 1.0, 1) * 2.0, lambda x: np.cumsum(x + 1, 1) * 2),
        (lambda x: topi.sort(topi.transpose(x)), lambda x: np.sort(x.T)),
        (
            lambda x: te.compute(x.shape, lambda i, j: te.popcount(x[i, j].astype("uint32") & 7)),
            lambda x: np.bitwise_count(x.astype("int32") & 7),
        ),
    ],
    ids=["scanop", "sort", "popcount"],
)
def test_what_only_tvm_can_lower_takes_the_fallback(function, reference):
    x = np.abs(X).ravel()[1:1801].reshape(36, 50)
    kernel = te_ops.op(function).compile(x)
    assert_allclose(kernel(x), reference(x))
    assert "fallback, because" in kernel.explain()


def test_a_scan_which_tvm_cannot_lower_either_is_refused():
    def running_sums(x):
        state = te.placeholder(X.shape)
        first = te.compute((1, 50), lambda _, j: x[0, j])
        update = te.compute(X.shape, lambda t, j: state[t - 1, j] * 0.5 + x[t, j])
        return te.scan(first, update, state, inputs=[x])

    with pytest.raises(te_ops.Error, match=r"te\.scan"):
        run(running_sums, X)


@pytest.mark.parametrize("n", [4, 64, 1000])
def test_a_fallback_stage_sees_and_feeds_its_neighbours(n):
    x = X.ravel()[:n]
    kernel = te_ops.op(lambda x: sums(sums(x + x) * x) + x).compile(x)
    assert_array_equal(kernel(x), np.cumsum(np.cumsum(x + x) * x) + x)


def test_a_fallback_stage_refuses_what_tvm_gets_wrong():
    def sort_by_tvm(x):
        call = functools.partial(tirx.call_packed, "tvm.contrib.sort.sort")
        return te.extern(x.shape, [x], lambda ins, outs: call(*ins, *outs, -1, 1), name="sort")

    with pytest.raises(te_ops.Error, match=r"sort.*bfloat16"):
        run(lambda x: sort_by_tvm(topi.cast(x, "bfloat16")), X)
    with pytest.raises(te_ops.Error, match=r"sort.*dtype"):
        run(sort_by_tvm, X.astype("int8"))


def test_a_start_that_is_not_neutral_counts_once():
    def total(x):
        from_one = te.comm_reducer(
            lambda a, b: (a[0] + b[0], te.min(a[1], b[1])),
            lambda *dtypes: tuple(te.const(1, dtype) for dtype in dtypes),
        )
        k = te.reduce_axis((0, 50))
        return te.compute((37,), lambda i: from_one((x[i, k], x[i, k] + 9), axis=k))

    assert_array_equal(run(total, X), [X.sum(1) + 1, np.minimum(X.min(1) + 9, 1)])


def test_markers_may_stand_in_a_fallback_stage():
    def following(x):
        return te.compute(x.shape, lambda i: lang.exact(tirx.nextafter(x[i], x[i] + 1)))

    assert_array_equal(run(following, X[0]), np.nextafter(X[0], X[0] + 1))


def test_a_fallback_stage_does_not_write_outside_its_array():
    def store(inputs, outputs):
        return tirx.BufferStore(outputs[0], te.const(7, "int64"), [inputs[0][0]])

    put = te_ops.op(lambda i: te.extern((1,), [i], store, dtype="int64"))
    assert_array_equal(put(np.array([0])), [7])
    with pytest.raises(te_ops.Error, match="indices"):
        put(np.array([2**40]))
