import math

import ml_dtypes
import numpy as np
import pytest
import torch

import te_ops
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd

inf, nan = np.inf, np.nan


def ranking(row):
    numbers = [float(value) for value in row]
    return sorted(
        range(len(row)), key=lambda i: (0, 0, i) if math.isnan(numbers[i]) else (1, -numbers[i], i)
    )


def assert_selects(x, k, by_rank=True):
    values, indices = ops.top_k(x, k=k, sorted=by_rank)
    expected = [ranking(row)[:k] for row in x]
    expected = np.int32(expected if by_rank else np.sort(expected))
    np.testing.assert_array_equal(indices, expected, strict=True)
    assert values.dtype == x.dtype
    assert values.tobytes() == np.take_along_axis(x, expected, -1).tobytes()


def hard_rows(n, dtype):
    random = np.random.default_rng(n)
    noise = random.standard_normal(n)
    return np.array(
        [
            noise,
            np.sort(noise),
            np.sort(noise)[::-1],
            -np.abs(noise),
            random.integers(3, size=n),
            np.arange(n) % 17,
            random.choice([0.0, -0.0], n),
            random.choice([nan, -nan, inf, -inf, 0.0, -0.0, 1], n),
            np.where(np.arange(n) == n - 1, nan, noise),
            np.where(np.arange(n) % 64 == 5, noise + 10, noise),
            np.full(n, -inf),
            np.full(n, nan),
        ]
    ).astype(dtype)


def test_ties_go_to_the_lower_index():
    values, indices = ops.top_k(np.float32([1, 3, 2, 3, 2, 2]), k=3)
    assert (values.tolist(), indices.tolist()) == ([3, 3, 2], [1, 3, 2])


def test_nan_ranks_above_infinity_and_the_zeros_tie():
    _, indices = ops.top_k(np.float32([-0.0, inf, 0, nan, -0.0, -nan]), k=5)
    assert indices.tolist() == [3, 5, 1, 0, 2]


def test_unsorted_entries_come_in_index_order():
    values, indices = ops.top_k(np.float32([2, 0, 1, 3]), k=3, sorted=False)
    assert (values.tolist(), indices.tolist()) == ([2, 1, 3], [0, 2, 3])


@pytest.mark.parametrize("by_rank", [True, False])
@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (7, 7), (33, 1), (100, 100), (1000, 5), (1000, 50), (1031, 600)]
)
def test_hard_rows(n, k, by_rank):
    assert_selects(hard_rows(n, "float32"), k, by_rank)


@pytest.mark.parametrize("k", [5, 50])
def test_long_rows(k):
    assert_selects(hard_rows(50_000, "float32"), k)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats(dtype):
    assert_selects(hard_rows(515, dtype), 9)


def test_values_closer_than_float32_can_tell():
    assert_selects(1 + np.random.default_rng(0).random((3, 200)) * 1e-12, 6)


def test_int32_keeps_every_bit():
    edges = [-(2**31), 2**31 - 1, 2**31 - 2, 2**24, 2**24 + 1, 0, -1]
    x = np.random.default_rng(0).choice(edges, (4, 70)).astype("int32")
    x[0] = -(2**31)
    assert_selects(x, 45)


def test_rows_that_are_not_contiguous():
    assert_selects(np.asfortranarray(hard_rows(100, "float32")), 4)


def test_selection_composes_with_other_maths():
    @te_ops.op
    def smallest(x):
        values, indices = ops.top_k(-x, k=2)
        return -values, indices

    values, indices = smallest(np.float32([[4, 1, 3, 2]]))
    assert (values.tolist(), indices.tolist()) == ([[1, 2]], [[1, 3]])


def test_the_gradient_goes_to_the_entries_that_made_the_cut():
    (dx,) = te_ops.vjp(ops.top_k)(np.float32([1, 3, 2, 3, 2, 2]), np.float32([10, inf, 30]), k=3)
    assert dx.tolist() == [0, 10, 30, inf, 0, 0]


@pytest.mark.parametrize("by_rank", [True, False])
def test_gradients_match_autograd(by_rank):
    @te_ops.op
    def cubed(x):
        """top_k alone is linear, so most of its higher derivatives would be zero."""
        values = ops.top_k(x, k=3, sorted=by_rank).values
        return values * values * values

    def formula(x):
        indices = torch.topk(x, 3).indices
        return x.gather(-1, indices if by_rank else indices.sort().values) ** 3

    x = np.random.default_rng(0).standard_normal((2, 3, 8))
    assert_matches_autograd(cubed, formula, x, order=3 if by_rank else 2)


def test_gradients_of_the_gradient_op_match_autograd():
    """A repeated index adds up, which makes the op the exact transpose of a gather."""

    def formula(dvalues, indices):
        return dvalues.new_zeros(2, 5).scatter_add(-1, indices.long(), dvalues)

    dvalues, indices = np.float64([[1, 2, 3], [4, 5, 6]]), np.int32([[4, 0, 2], [1, 3, 1]])
    assert_matches_autograd(ops.top_k_grad, formula, dvalues, indices, n=5)


@pytest.mark.parametrize("index", [-1, 4, 2**31 - 1])
def test_an_index_outside_the_row_is_an_error(index):
    with pytest.raises(te_ops.Error, match=r"top_k_grad.*index"):
        ops.top_k_grad(np.float32([[1, 2]]), np.int32([[0, index]]), n=4)
