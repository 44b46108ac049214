"""Each rule, on sizes that no vector divides."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import topi

import te_ops
from te_ops._frontend import primitives
from tests.guard_pages import fenced
from tests.targets import TARGETS, target_name

PATTERNS = {
    "outer": ((40_003, 3), (0,)),
    "outer, wide": ((211, 1031), (0,)),
    "inner": ((2_003, 49), (1,)),
    "inner, narrow": ((40_003, 3), (1,)),
    "inner and outer": ((31, 67, 49), (0, 2)),
    "inner and outer, long": ((3, 5, 10_007), (0, 2)),
    "full": ((200_003,), (0,)),
}


def run_fenced(kernel, expected, *arrays):
    for at_end in (False, True):
        out = tuple(fenced(np.zeros_like(value), at_end=at_end) for value in expected)
        kernel(*(fenced(array, at_end=at_end) for array in arrays), out=out)
        for actual, wanted in zip(out, expected, strict=True):
            assert_array_equal(actual, wanted)


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_reduction_stays_inside_its_arrays(pattern, target):
    shape, axes = PATTERNS[pattern]
    rng = np.random.default_rng(0)
    x = rng.integers(-5, 6, shape).astype("float16")
    scale = rng.integers(1, 4, x.sum(axes, keepdims=True).shape).astype("float32")

    def function(x, scale):
        scaled = topi.cast(x, "float32") * scale
        return topi.sum(scaled, axes), topi.min(x, axes), topi.cast(scaled, "float16")

    kernel = te_ops.op(function).compile(x, scale, target=target)
    assert f"pass 1: {pattern.partition(',')[0]} reduction" in kernel.explain()
    assert "slow" not in kernel.explain() and "pass 2" not in kernel.explain()
    run_fenced(
        kernel, ((x * scale).sum(axes), x.min(axes), (x * scale).astype("float16")), x, scale
    )


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize("before", [(0, 0, 0), (1, 2, 0), (0, 1, 1)])
def test_a_pad_stays_inside_its_arrays(before, target):
    x = np.arange(9 * 31 * 3, dtype="float32").reshape(9, 31, 3)
    kernel = te_ops.op(lambda x: (topi.nn.pad(x, before, (1, 0, 1)),)).compile(x, target=target)
    run_fenced(kernel, (np.pad(x, list(zip(before, (1, 0, 1), strict=True))),), x)


@pytest.mark.parametrize(
    ("shape", "axes"), [((3_000_017,), 0), ((1_000_003, 3), 0), ((300, 2, 9973), (0, 2))]
)
def test_a_long_float32_sum_is_accurate(shape, axes):
    x = np.full(shape, 0.1, "float32")
    assert_allclose(te_ops.op(lambda x: topi.sum(x, axes))(x), x.sum(axes, "float64"), rtol=1e-6)


@pytest.mark.parametrize("shape", [(1031, 301), (128, 67, 49)])
def test_passes_that_share_a_block(shape):
    axes = (1,) if len(shape) == 2 else (0, 2)

    def function(x):
        centred = x - topi.max(x, axes, True)
        return centred * topi.sum(centred, axes, True), topi.sum(centred, 0)

    x = np.random.default_rng(0).integers(-5, 6, shape).astype("float32")
    centred = x - x.max(axes, keepdims=True)
    kernel = te_ops.op(function).compile(x)
    assert len(shape) == 3 or "pass 1: in cache" in kernel.explain()
    run_fenced(kernel, (centred * centred.sum(axes, keepdims=True), centred.sum(0)), x)


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_a_masked_load_with_an_idle_register(target):
    """The rows are many, so that LLVM cannot unroll them and the mask stays unknown."""
    x = np.arange(20.0 * 999).reshape(999, 4, 5).transpose(0, 2, 1)
    kernel = te_ops.op(lambda x: topi.nn.pad(x, (1, 0, 0), (0, 0, 1), 2)).compile(x, target=target)
    assert_array_equal(kernel(x), np.pad(x, [(1, 0), (0, 0), (0, 1)], constant_values=2))


def test_a_last_block_of_one_row_counts_in_a_sum_across_blocks():
    x = np.ones((2113, 512), "float32")
    kernel = te_ops.op(lambda x: (topi.sum(x, 1), topi.sum(x, 0))).compile(x)
    assert f"in cache, 67 block(s) of {x[:32].nbytes} bytes" in kernel.explain()
    assert_array_equal(kernel(x)[1], np.full(512, 2113))


@pytest.mark.parametrize("by_rank", [True, False])
@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [("float32", 1000, 50), ("float16", 70, 1), ("float64", 333, 7), ("int32", 9001, 9000)],
)
def test_selection(dtype, n, k, by_rank):
    x = np.random.default_rng(0).integers(-99, 99, (5, n)).astype(dtype)
    positions = np.argsort(-x, kind="stable")[:, :k].astype("int32")
    positions = positions if by_rank else np.sort(positions)
    kernel = te_ops.op(lambda x: primitives.select_largest(x, k, by_rank=by_rank)).compile(x)
    run_fenced(kernel, (np.take_along_axis(x, positions, 1), positions), x)


def test_a_scatter_refuses_a_position_outside_the_row():
    scatter = te_ops.op(lambda values, positions: primitives.scatter_rows(values, positions, 4))
    values = np.array([[1, 2], [3, 4]], "float32")
    assert_array_equal(scatter(values, np.int32([[3, 0], [1, 1]])), [[2, 0, 0, 1], [0, 7, 0, 0]])
    with pytest.raises(te_ops.Error, match="out of bounds"):
        scatter(values, np.int32([[3, 0], [1, 4]]))


def test_two_arrays_swap_in_place():
    a, b = np.arange(100.0), -np.arange(100.0)
    te_ops.op(lambda a, b: (b, a))(a, b, out=(a, b))
    assert_array_equal([a, b], [-np.arange(100.0), np.arange(100.0)])


@pytest.mark.parametrize(
    ("cpu", "triple", "lanes"),
    [("skylake-avx512", "x86_64", 16), ("haswell", "x86_64", 8), ("neoverse-n1", "aarch64", 4)],
)
def test_the_vector_width_comes_from_the_target(cpu, triple, lanes):
    target = {"kind": "llvm", "mcpu": cpu, "mtriple": f"{triple}-linux-gnu"}
    sums = te_ops.op(lambda x: topi.sum(topi.cast(x, "float32"), 0))
    kernel = sums.compile(te_ops.Spec((100_003, 3), "float16"), target=target)
    assert f"x {lanes} lanes" in kernel.explain()
    assert f"fadd <{lanes} x float>" in kernel.source()
