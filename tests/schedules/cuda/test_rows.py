"""top_k's selection and scatter."""

import ml_dtypes
import numpy as np
import pytest

from te_ops._frontend import primitives
from tests.cuda import emulator
from tests.schedules.cuda.harness import Built, assert_same, check, integers

pytestmark = pytest.mark.usefixtures("needs_device")


def select(x, k, *, by_rank):
    is_number = x == x
    # A complement, unlike a negation, reverses the order of every integer.
    falling = ~x if x.dtype.kind in "iu" else np.where(is_number, -x.astype("float64"), 0)
    positions = np.lexsort((falling, is_number))[..., :k].astype("int32")
    positions = positions if by_rank else np.sort(positions)
    built = Built(lambda x: primitives.select_largest(x, k, by_rank=by_rank), x)
    values, found = built(x)
    assert_same([found], [positions])
    assert values.tobytes() == np.take_along_axis(x, positions, -1).tobytes()
    return built


@pytest.mark.parametrize(
    ("dtype", "n", "k", "by_rank"),
    [
        ("float32", 1_000, 50, True),
        ("float32", 1, 1, True),
        ("float16", 71, 1, False),
        ("bfloat16", 700, 700, True),
        ("float64", 333, 7, True),
        ("int32", 2_501, 2_500, True),
        ("int32", 2_501, 2_100, False),
    ],
)
def test_selection_among_many_ties(dtype, n, k, by_rank):
    select(integers((2, n), dtype, -99, 99), k, by_rank=by_rank)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_nan_ranks_highest_and_the_zeros_tie(dtype):
    tiny = ml_dtypes.finfo(dtype).smallest_subnormal
    row = [-0.0, 0.0, -np.inf, np.nan, tiny, np.inf, -np.nan, -0.0, -tiny, 1.0, -1.0]
    x = np.array([row, row[::-1], [0.0] * 11, [np.nan] * 11], dtype)
    select(x, 7, by_rank=True)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_keys_that_differ_only_in_their_last_byte(dtype):
    bits = np.random.default_rng(0).integers(0, 300, (2, 600), "int32") + 0x3F80_0000
    bits[1] |= np.int32(-(2**31))
    select(bits.view(dtype), 33, by_rank=True)


@pytest.mark.parametrize("by_rank", [True, False])
def test_a_few_long_rows_are_cut_into_pieces(by_rank):
    x = integers((2, 25_001), low=0, high=2_000)
    x[1, -1] = 3_000
    built = select(x, 40, by_rank=by_rank)
    assert [launch.grid[0] for launch in built.launches] == [6, 2]


def test_a_row_that_takes_a_block_several_turns():
    select(integers((1, 16_390), "float64", 0, 500), 2_049, by_rank=False)


@pytest.mark.parametrize(
    ("dtype", "rows", "n", "k"),
    [
        ("float32", 3, 5_001, 300),
        ("float16", 1_001, 7, 3),
        ("float64", 2, 10, 700),
        ("int32", 3, 5, 0),
    ],
)
def test_a_scatter_adds_repeated_positions_in_order(dtype, rows, n, k):
    values = np.random.default_rng(0).normal(0, 100, (rows, k)).astype(dtype)
    positions = integers((rows, k), "int32", 0, n - 1)
    expected = np.zeros((rows, n), dtype)
    for j in range(k):
        expected[np.arange(rows), positions[:, j]] += values[:, j]
    check(lambda v, p: (primitives.scatter_rows(v, p, n),), (expected,), values, positions)


@pytest.mark.parametrize("n", [0, 4])
def test_a_scatter_traps_on_a_position_outside_the_row(needs_emulator, n):
    values, positions = np.float32([[1, 2], [3, 4]]), np.int32([[3, 0], [1, 4]])
    built = Built(lambda v, p: primitives.scatter_rows(v, p, n), values, positions)
    with pytest.raises(emulator.Fault, match="trap"):
        built(values, positions)
