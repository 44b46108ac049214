"""Scans on both targets: every way of laying them over vectors, threads and chunks."""

import numpy as np
import pytest
from tvm import topi

import te_ops
from te_ops import Spec
from te_ops._runtime.arguments import read
from te_ops._runtime.cpu import threads
from te_ops._spec import numpy_dtype
from tests.cuda.conftest import needs_emulator  # noqa: F401
from tests.guard_pages import MiddleRow, fenced
from tests.schedules.cuda.harness import SMALL, Built, assert_same, built_for, integers
from tests.symbolic.kernels import Variant
from tests.targets import TARGETS

#: A shape, the scanned axis, and what the CPU's rule should make of them.
LAYOUTS = {
    "rows": ((5, 37), 1, "along"),
    "short rows": ((70, 3), 1, "along"),
    "columns": ((3, 11, 301), 1, "across"),
    "few columns": ((2, 41, 3), 1, "along"),
    "one long row": ((140_003,), 0, "chunks"),
    "long columns": ((7001, 20), 0, "chunks"),
    "few long columns": ((50_001, 3), 0, "chunks"),
}


def both_ways(axis):
    """An op with a scan in each direction, and a gradient's recurrence."""
    summing = te_ops.vjp(te_ops.op(lambda x: topi.cumsum(x, axis)))
    multiplying = te_ops.vjp(te_ops.op(lambda x: topi.cumprod(x, axis)))

    def function(x):
        signs = topi.where(x < 0, -1.0, topi.full_like(x, 1))
        return topi.cumsum(x * 2, axis) + x, *summing(x, x), *multiplying(signs, x)

    return function


def both_ways_in_numpy(x, axis):
    def from_end(terms):
        return np.flip(np.flip(terms, axis).cumsum(axis), axis)

    signs = np.where(x < 0, -1, 1).astype(x.dtype)
    return (x * 2).cumsum(axis) + x, from_end(x), from_end(x * signs.cumprod(axis)) / signs


def check_on_cpu(kernel, x, expected):
    for at_end in (False, True):
        rows = [MiddleRow(read("out", value).spec) for value in expected]
        kernel(fenced(x, at_end=at_end), out=tuple(row.array for row in rows))
        assert_same([row.array for row in rows], expected, kernel.explain())
        assert all(row.has_whole_neighbours() for row in rows)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_on_the_cpu(layout):
    shape, axis, rule = LAYOUTS[layout]
    x = integers(shape)
    kernel = te_ops.op(both_ways(axis)).compile(x)
    check_on_cpu(kernel, x, both_ways_in_numpy(x, axis))
    assert rule in kernel.explain()
    assert "fallback" not in kernel.explain()


@pytest.mark.parametrize(
    ("shape", "hints", "target"),
    [(("n",), (200_000,), TARGETS[0]), (("n", "m"), (8000, 20), TARGETS[-1])],
)
def test_run_time_extents_on_the_cpu(shape, hints, target):
    values = dict(zip(shape, hints, strict=True))
    made = Variant(te_ops.op(both_ways(0)), [Spec(shape, "float32")], values, target)
    assert not made.refined and not made.assumed.conditions
    for extents in [(1, 1), (2, 16), (16, 3), (17, 300), (1000, 17)]:
        x = integers(extents[: len(shape)])
        kernel = made.at(**dict(zip(shape, extents, strict=False)))
        check_on_cpu(kernel, x, both_ways_in_numpy(x, 0))


@pytest.mark.usefixtures("needs_emulator")
@pytest.mark.parametrize(("shape", "axis"), [((70, 7), 1), ((2, 130, 12), 1), ((9000,), 0)])
def test_a_layout_on_cuda(shape, axis):
    x = integers(shape)
    built = Built(both_ways(axis), x, config=SMALL)
    assert_same(built(x), both_ways_in_numpy(x, axis), built.explanation)
    assert ("chunks" in built.explanation) == (shape != (70, 7))


@pytest.mark.usefixtures("needs_emulator")
def test_run_time_extents_on_cuda():
    specs, hints = [Spec(("m", "n"), "float32")], {"m": 2, "n": 9000}
    built = built_for(both_ways(1), *specs, hints=hints, config=SMALL)
    assert all(origin.startswith("index_width") for origin in built.conditions.values())
    for m, n in [(1, 1), (3, 1024), (2, 1301)]:
        x = integers((m, n))
        assert_same(built(x, m=m, n=n), both_ways_in_numpy(x, 1), built.explanation)


def test_the_work_before_and_after_a_scan_shares_its_pass():
    def function(x, scale):
        total = (x * x).cumsum(1)
        return total, (total * scale).astype("float16")

    x, scale = np.asfortranarray(integers((9, 50))), integers(50)
    kernel = te_ops.op(function).compile(x, scale)
    total = (x * x).cumsum(1)
    assert_same(kernel(x, scale), (total, (total * scale).astype("float16")))
    assert "pass 2" not in kernel.explain()
    assert "workspace: 0 bytes" in kernel.explain()


def test_a_reader_at_other_indices_waits_for_the_scan():
    def function(x):
        total = x.cumsum(1)
        return total + total[:, ::-1] - total[:, -1:]

    x = integers((4, 21))
    assert_same([te_ops.op(function)(x)], [function(x)])


def test_long_sums_are_accurate_and_the_same_on_any_number_of_threads(monkeypatch):
    x = np.random.default_rng(0).uniform(0, 1, 1 << 21).astype("float32")
    kernel, results = te_ops.op(lambda x: x.cumsum()).compile(x), []
    with monkeypatch.context() as patch:
        for count in (1, 3):
            patch.setenv("TE_OPS_NUM_THREADS", str(count))
            threads.refresh()
            results.append(kernel(x))
    threads.refresh()
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], x.cumsum(dtype="float64"), rtol=1e-7)


def test_dtypes():
    def function(small, halves):
        return (
            small.cumsum(),
            topi.cumsum(small, -1),
            small.cumprod(0, "int32"),
            topi.cumsum(small > 0, 1, exclusive=True),
            halves.cumsum(0),
        )

    small, halves = integers((20, 30), "int8", -99, 99), np.ones(1000, numpy_dtype("bfloat16"))
    before = np.hstack([np.zeros((20, 1), bool), np.logical_or.accumulate(small > 0, 1)[:, :-1]])
    expected = small.cumsum(), small.cumsum(-1, "int8"), small.cumprod(0, "int32"), before
    counts = np.arange(1, 1001, dtype="float32").astype(halves.dtype)
    assert_same(te_ops.op(function)(small, halves), (*expected, counts))


@pytest.mark.parametrize(("axis", "message"), [(2, "no axis 2"), ((0, 1), "one axis or None")])
def test_a_bad_axis_is_refused(axis, message):
    with pytest.raises(te_ops.Error, match=message):
        te_ops.op(lambda x: x.cumsum(axis))(integers((2, 3)))
