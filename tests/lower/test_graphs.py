"""Unusual TE graphs build and give the right values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import te_ops

X = np.random.default_rng(0).integers(-9, 10, (37, 50)).astype("float32")


def run(function, *arrays):
    return te_ops.op(function)(*arrays)


def test_a_chain_of_stencils():
    def smooth(x):
        for _ in range(30):
            x = (
                lambda v: te.compute((v.shape[0] - 2,), lambda i: te.max(v[i], v[i + 2]) + v[i + 1])
            )(x)
        return x

    expected = X.ravel().astype("float64")
    for _ in range(30):
        expected = np.maximum(expected[:-2], expected[2:]) + expected[1:-1]
    assert_array_equal(run(smooth, X.ravel().astype("float64")), expected)


def test_a_matrix_product():
    assert_array_equal(run(lambda a, b: topi.matmul(a, b), X, X.T), X @ X.T)


@pytest.mark.parametrize("step", [1, 2])
def test_a_padded_window(step):
    x = X[:36].reshape(2, 3, 15, 20)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::step, ::step]
    pooled = run(lambda x: topi.nn.pool2d(x, (3, 3), (step, step), (1, 1), (1, 1, 1, 1), "max"), x)
    assert_array_equal(pooled, windows.max((4, 5)))


def test_a_condition_on_a_reduction_is_honoured():
    def some(x):
        k = te.reduce_axis((2, 50))
        return te.compute((37,), lambda i: te.sum(x[i, k], axis=k, where=k < 30))

    assert_array_equal(run(some, X), X[:, 2:30].sum(1))


def test_an_initial_value_is_added_once():
    def total(x):
        k = te.reduce_axis((0, 37))
        return te.compute((50,), lambda j: te.sum(x[k, j], axis=k, init=x[0, j]))

    assert_array_equal(run(total, X), X.sum(0) + X[0])


@pytest.mark.parametrize("shape", [(37, 50), (200_000, 3)])
def test_a_custom_tuple_reducer(shape):
    def merge(a, b):
        return te.max(a[0], b[0]), te.max(te.min(a[0], b[0]), te.max(a[1], b[1]))

    def two_largest(x):
        reducer = te.comm_reducer(merge, lambda *types: tuple(map(te.min_value, types)))
        k = te.reduce_axis((0, shape[0]))
        lowest = te.min_value("float32")
        return te.compute(shape[1:], lambda j: reducer((x[k, j], lowest), axis=k))

    x = np.random.default_rng(0).standard_normal(shape, "float32")
    assert_array_equal(run(two_largest, x), np.sort(x, 0)[:-3:-1])


@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_take_with_indices_out_of_range(mode):
    indices = np.array([3, -2, 99, 36, 0], "int32")
    taken = run(lambda x, i: topi.take(x * 2.0, i, axis=0, mode=mode), X, indices)
    assert_array_equal(taken, np.take(X * 2, indices, axis=0, mode=mode))


def test_a_mirrored_pad():
    padded = run(lambda x: topi.nn.mirror_pad(x, (2, 3), (1, 4), "REFLECT"), X)
    assert_array_equal(padded, np.pad(X, [(2, 1), (3, 4)], "reflect"))


def test_reductions_over_nothing():
    empty = np.zeros((0, 5), "float32")
    assert_array_equal(run(lambda x: topi.sum(x, 0), empty), np.zeros(5))
    with pytest.raises(te_ops.Error, match="max of no elements"):
        run(lambda x: topi.max(x, 0), empty)


def test_equal_constants_of_different_dtypes_stay_apart():
    def signs(a, b):
        return te.compute(a.shape, lambda i: (a[i] > 0) & (b[i] > 0))

    assert_array_equal(run(signs, np.int32([1, 1, 0]), np.int64([1, 0, 1])), [True, False, False])


@pytest.mark.parametrize("size", [(1, 1), (3, 7)])
def test_an_adaptive_pool_is_scheduled(size):
    x = X.reshape(1, 1, 37, 50)
    kernel = te_ops.op(lambda x: topi.nn.adaptive_pool(x, size, "avg")).compile(x)
    rows, columns = (
        [slice(i * n // parts, -(-(i + 1) * n // parts)) for i in range(parts)]
        for n, parts in zip(X.shape, size, strict=True)
    )
    assert "fallback" not in kernel.explain()
    assert_allclose(kernel(x)[0, 0], [[X[r, c].mean() for c in columns] for r in rows], rtol=1e-6)


def test_a_concatenation_of_many_arrays():
    parts = list(X.ravel()[:600].reshape(300, 2))
    assert_array_equal(run(lambda *parts: topi.concatenate(parts), *parts), X.ravel()[:600])


@pytest.mark.parametrize("shape", [(2, 2053), (1, 65_541)])
def test_an_online_softmax_never_combines_two_identities(shape):
    def merge(a, b):
        peak = te.max(a[0], b[0])
        return peak, a[1] * te.exp(a[0] - peak) + b[1] * te.exp(b[0] - peak)

    def statistics(x):
        reducer = te.comm_reducer(merge, lambda s, t: (te.const(-np.inf, s), te.const(0, t)))
        k = te.reduce_axis((0, shape[1]))
        return te.compute(shape[:1], lambda i: reducer((x[i, k], te.const(1, "float32")), axis=k))

    x = np.random.default_rng(0).standard_normal(shape, "float32")
    expected = x.max(1), np.exp(x - x.max(1, keepdims=True)).sum(1)
    assert_allclose(run(statistics, x), expected, rtol=1e-5)
