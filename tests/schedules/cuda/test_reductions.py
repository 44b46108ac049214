"""Each pattern of reduction, on sizes that no block or packet divides."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import te, tirx, topi

import te_ops
from te_ops import Spec
from te_ops.schedules.cuda.config import CONFIGS, MULTIPROCESSORS
from tests.schedules.cuda.harness import SMALL, Built, assert_same, check, integers

pytestmark = pytest.mark.usefixtures("needs_device")

# The shape, the reduced axes, and whether float16 data can be read in packets of 16 bytes.
PATTERNS = {
    "outer": ((1_003, 40), (0,), True),
    "outer, rows as one": ((8_008, 3), (0,), True),
    "outer, odd": ((4_003, 3), (0,), False),
    "outer, short": ((3, 1_048), (0,), True),
    "outer, between kept axes": ((5, 49, 72), (1,), True),
    "inner": ((203, 49), (1,), True),
    "inner, narrow": ((4_003, 3), (1,), False),
    "inner and outer": ((13, 11, 49), (0, 2), True),
    "inner and outer, long": ((3, 2, 3_249), (0, 2), True),
    "full": ((20_003,), (0,), True),
}


def scaled_sum_and_minimum(shape, axes, config):
    x = integers(shape, "float16")
    scale = integers(x.sum(axes, keepdims=True).shape, low=1, high=3)

    def function(x, scale):
        scaled = topi.cast(x, "float32") * scale
        return topi.sum(scaled, axes), topi.min(x, axes), topi.cast(scaled, "float16")

    expected = (x * scale).sum(axes), x.min(axes), (x * scale).astype("float16")
    built = check(function, expected, x, scale, config=config)
    assert (2, 0) in built.code.in_place
    assert_same(built(x, scale, overwriting={2: 0}), expected)
    return built


@pytest.mark.parametrize("pattern", PATTERNS)
def test_reductions_and_an_elementwise_result_share_one_pass(pattern):
    shape, axes, in_packets = PATTERNS[pattern]
    built = scaled_sum_and_minimum(shape, axes, SMALL)
    assert f"pass 1: {pattern.partition(',')[0]} reduction" in built.explanation
    assert "slow" not in built.explanation and "pass 2" not in built.explanation
    assert (built.code.program.alignments[0] == 16) == in_packets


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize(("shape", "axes"), [((5_003, 24), (0,)), ((15, 2, 5_001), (0, 2))])
def test_every_configuration(shape, axes, config):
    assert len(scaled_sum_and_minimum(shape, axes, config).launches) == 2


@pytest.mark.parametrize(
    ("shape", "axes"), [((300_017,), 0), ((5_003, 63), 0), ((30, 2, 4_999), (0, 2))]
)
def test_a_long_float32_sum_is_accurate(shape, axes):
    # One block, so that each thread has thousands of terms, as it would on the largest arrays.
    x = np.full(shape, 0.1, "float32")
    (total,) = Built(lambda x: topi.sum(x, axes), x, config=replace(SMALL, blocks=1, columns=64))(x)
    np.testing.assert_allclose(total, x.sum(axes, "float64"), rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_takes_the_first_of_equals_across_parts(axis):
    x = np.moveaxis(integers((9_001, 2), low=0, high=3), 0, axis).copy()
    x[(7_000, 1) if axis == 0 else (1, 7_000)] = np.nan
    built = check(lambda x: (topi.argmax(x, axis),), (x.argmax(axis),), x, config=SMALL)
    assert len(built.launches) == 2


def tuple_reducer(count):
    """The sum, and the maximum of each multiple, as one reducer that is not recognised."""

    def combine(a, b):
        return (a[0] + b[0], *(tirx.Select(p < q, q, p) for p, q in zip(a[1:], b[1:], strict=True)))

    reducer = te.comm_reducer(combine, lambda *dtypes: tuple(tirx.const(0, d) for d in dtypes))

    def function(x):
        r = te.reduce_axis((0, x.shape[0]))
        terms = lambda c: tuple(x[r, c] * tirx.const(i + 1, x.dtype) for i in range(count))  # noqa: E731
        return te.compute(x.shape[1:], lambda c: reducer(terms(c), axis=r))

    return function


def test_a_reducer_of_the_users_own():
    x = integers((1_003, 12), "float64")
    expected = [x.sum(0), *(x.max(0) * i for i in (2, 3))]
    check(tuple_reducer(3), expected, x, config=SMALL)


def test_a_tuple_too_large_for_shared_memory_is_refused():
    with pytest.raises(te_ops.Error, match="bytes of shared memory"):
        Built(tuple_reducer(30), Spec((1_003, 12), "float64"))


@pytest.mark.parametrize("channels", [3, 24, 64, 2048])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_grid_fills_the_gpu_whatever_the_channels(channels, layout):
    pixels = 2**23 // channels // 32
    shape, axes = (
        ((32, pixels, channels), (0, 1)) if layout == "NHWC" else ((32, channels, pixels), (0, 2))
    )
    built = Built(lambda x: topi.sum(x, axes), Spec(shape, "float32"))
    assert built.launches[0].grid[0] >= 2 * MULTIPROCESSORS
    assert built.code.program.alignments[0] == 16


def test_rows_that_count_as_one_are_summed_up_even_in_a_single_part():
    x = (np.arange(24_000).reshape(12_000, 2) % 97 == 0).astype("float16")
    check(lambda x: (topi.sum(x, 0),), [x.sum(0, "float32").astype("float16")], x)
