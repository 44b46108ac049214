"""Joins, pads and strided windows: branches, shuffled loads, and loops that are written out."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, topi

import te_ops
from tests.guard_pages import fenced
from tests.targets import TARGETS, target_name


def integers(*shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(0, 9, shape).astype(dtype)


def assert_computes(function, arrays, expected, target):
    kernel = te_ops.op(function).compile(*arrays, target=target)
    for at_end in (False, True):
        results = kernel(*(fenced(x, at_end=at_end) for x in arrays))
        for result, due in zip(results, expected, strict=True):
            assert_array_equal(result, due)
    return kernel


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_a_join_whose_parts_end_between_vectors_and_within_them(target):
    parts = [integers(5, width) for width in (48, 16, 7, 1, 41, 64)]
    whole = np.concatenate(parts, 1)

    def join(*xs):
        joined = topi.concatenate([x * 2 for x in xs], 1)
        return joined, topi.sum(joined, 0)

    assert_computes(join, parts, (whole * 2, whole.sum(0) * 2), target)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_a_padded_load_at_a_stride_or_at_half_steps_stays_in_its_array(target, dtype):
    x = integers(20, 301, dtype=dtype)
    padded = np.pad(x, ((0, 0), (3, 3)))

    def resample(x):
        padded = topi.nn.pad(x, (0, 3))
        return (
            te.compute((20, 154), lambda i, j: padded[i, 2 * j]),
            te.compute((20, 613), lambda i, j: padded[i, (j + 1) // 2]),
            te.compute((20, 307), lambda i, j: padded[i, 306 - j]),
        )

    expected = padded[:, ::2], padded.repeat(2, 1)[:, 1:], padded[:, ::-1]
    assert_computes(resample, [x], expected, target)


def test_the_parities_of_a_strided_windows_gradient_are_written_out():
    def spread(dy):
        dx = te.compute((32, 32, 32), lambda h, w, c: dy[(h + 1) // 2, (w + 1) // 2, c])
        return (topi.sum(dx * dx, (0, 1)),)

    dy = integers(17, 17, 32)
    dx = dy.repeat(2, 0).repeat(2, 1)[1:-1, 1:-1]
    kernel = assert_computes(spread, [dy], [(dx * dx).sum((0, 1))], "cpu")
    assert "runs of 2," not in kernel.explain()


def test_an_axis_that_is_halved_is_still_the_fastest():
    def spread(a, b, c):
        return (te.compute((64, 55), lambda i, j: a[i, j // 2] + b[i, j // 2] + c[i, j // 2]),)

    dy = integers(64, 28)
    kernel = assert_computes(spread, [dy] * 3, [3 * dy.repeat(2, 1)[:, :55]], "cpu")
    assert "one element at a time" not in kernel.explain()


def test_work_for_each_channel_is_hoisted_from_under_a_pad():
    def scale_and_pad(x, variance):
        return (topi.nn.pad(x * topi.sqrt(variance), (1, 1, 0)),)

    x, deviation = integers(8, 8, 32), integers(32)
    expected = np.pad(x * deviation, ((1, 1), (1, 1), (0, 0)))
    kernel = assert_computes(scale_and_pad, [x, deviation**2], [expected], "cpu")
    assert "writes 128 bytes" in kernel.explain()


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize("shape", [(40, 32, 27), (90, 9, 41)])
def test_an_array_is_read_across_its_rows_by_squares(shape, target):
    def mixed(x, y):
        product = topi.transpose(x, (0, 2, 1)) * y
        return y + product, topi.sum(y + product, (1, 2))

    x, y = integers(*shape), integers(shape[0], shape[2], shape[1])
    whole = y + x.transpose(0, 2, 1) * y
    kernel = assert_computes(mixed, [x, y], [whole, whole.sum((1, 2))], target)
    assert "transposing" in kernel.explain()
