"""Wrong graphs and wrong indices are errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, tirx, topi

import te_ops

X = np.random.default_rng(0).integers(-9, 10, (37, 50)).astype("float32")


def run(function, *arrays):
    return te_ops.op(function)(*arrays)


@pytest.mark.parametrize("bad", [37, -1, 2**40])
def test_a_computed_index_out_of_bounds_is_an_error(bad):
    @te_ops.op
    def gather(x, indices):
        return te.compute(indices.shape, lambda i: x[indices[i], 1], "picked")

    assert_array_equal(gather(X, np.array([36, 0, 5])), X[[36, 0, 5], 1])
    with pytest.raises(te_ops.Error, match=r"gather: .*out of bounds.*picked"):
        gather(X, np.array([36, bad, 5]))


def test_a_guarded_index_may_be_out_of_bounds():
    def gather(x, indices):
        return te.compute((3,), lambda i: tirx.Select(indices[i] >= 0, x[indices[i], 0], -1.0))

    assert_array_equal(run(gather, X, np.array([4, -(2**50), 7])), [X[4, 0], -1, X[7, 0]])


def test_a_fixed_index_out_of_bounds_is_refused():
    with pytest.raises(te_ops.Error, match=r"positions 1 to 50 along axis 1 of 'x', which has 50"):
        run(lambda x: te.compute(x.shape, lambda i, j: x[i, j + 1]), X)


def test_a_foreign_placeholder_is_refused():
    with pytest.raises(te_ops.Error, match="placeholder 'stray'"):
        run(lambda x: x + te.placeholder((50,), name="stray"), X)


@pytest.mark.parametrize("bad", [0, 1])
def test_each_of_several_like_gathers_is_checked(bad):
    indices = [np.array([0, 1]), np.array([0, 1])]
    indices[bad][1] = 99
    with pytest.raises(te_ops.Error, match="out of bounds"):
        run(lambda x, i, j: topi.take(x, i, axis=0) + topi.take(x, j, axis=0), X, *indices)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: topi.reshape(a, (3, 3)),
        lambda a, b: topi.reshape(a, (2, 2)),
        lambda a, b: topi.matmul(a, b),
        lambda a, b: topi.tensordot(a, b, 1),
        lambda a, b: topi.concatenate([a, b], 0),
        lambda a, b: topi.stack([a, b], 0),
    ],
)
def test_shapes_that_numpy_refuses_are_refused(function):
    with pytest.raises(te_ops.Error, match=r"topi's \w+ cannot make .* \(2, 3\)"):
        run(function, np.ones((2, 3)), np.ones((4, 5)))


def test_an_output_too_large_for_memory_is_an_error():
    with pytest.raises(te_ops.Error, match="allocate"):
        run(lambda x: topi.broadcast_to(x, (2**25, 2**25, 1)), X[:1, 0])


def test_a_float_function_of_integers_is_refused():
    with pytest.raises(te_ops.Error, match="exp of int32"):
        run(lambda x: topi.exp(x), X.astype("int32"))
