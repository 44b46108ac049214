"""Each rule, compiled once for run-time extents, at sizes on both sides of all its boundaries."""

import itertools
from unittest import mock

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, topi

import te_ops
from te_ops import Spec
from te_ops._frontend import primitives
from te_ops._runtime.arguments import read
from te_ops._runtime.cpu import threads
from te_ops._spec import ITEMSIZE, numpy_dtype
from te_ops.schedules.cpu import cache_policy
from tests.guard_pages import MiddleRow, fenced
from tests.interop.support import run_into
from tests.symbolic.kernels import Variant
from tests.targets import TARGETS, target_name

WITH_AND_WITHOUT_MASKS = [*TARGETS[:1], *TARGETS[1:][-1:]]
LENGTHS = (1, 2, 3, 5, 15, 16, 17, 63, 64, 65, 150)
#: A shape, the hints, the axes to reduce, and further extents with several runs and splits.
PATTERNS = {
    "outer": (("a", 3), (100_000,), (0,), (70_001,)),
    "outer, wide": (("a", "b"), (2000, 300), (0,), (1203, 150)),
    "inner": (("a", "b"), (2000, 300), (1,), (3, 70_001)),
    "inner, narrow": (("a", 3), (100_000,), (1,), (70_001,)),
    "inner and outer": (("a", 3, "b"), (32, 5000), (0, 2), (7, 9001)),
    "inner and outer, short": (("a", 5, "b"), (2000, 49), (0, 2), (1203, 49)),
    "full": (("a",), (500_000,), (0,), (300_007,)),
}


def variant(function, shape, hints, dtype="float32", **options):
    """For one input. It must need no assumption."""
    names = [n for n in shape if isinstance(n, str)]
    made = Variant(
        te_ops.op(function), [Spec(shape, dtype)], dict(zip(names, hints, strict=True)), **options
    )
    assert not made.refined and not made.assumed.conditions
    return made


def calls(made, *more, lengths=LENGTHS):
    """The kernel and an input of whole numbers, for each of many values of the extents."""
    names, rng = list(made.assumed.values), np.random.default_rng(0)
    for extents in (*itertools.product(lengths, repeat=len(names)), *more):
        kernel = made.at(**dict(zip(names, extents, strict=True)))
        (spec,) = kernel._signature.inputs
        yield kernel, rng.integers(-5, 6, spec.shape).astype(numpy_dtype(spec.dtype))


def check(kernel, x, *expected, rtol=0):
    """Reads between guard pages, and writes between guard bytes."""
    for at_end in (False, True):
        rows = [MiddleRow(read("out", np.asarray(value)).spec) for value in expected]
        kernel(fenced(x, at_end=at_end), out=tuple(row.array for row in rows))
        for row, wanted in zip(rows, expected, strict=True):
            assert np.allclose(row.array.astype("float64"), wanted.astype("float64"), rtol, 0)
            assert row.has_whole_neighbours()


@pytest.mark.parametrize("target", WITH_AND_WITHOUT_MASKS, ids=target_name)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_reduction(pattern, target):
    shape, hints, axes, large = PATTERNS[pattern]

    def function(x):
        return topi.sum(topi.cast(x, "float32"), axes), topi.min(x, axes)

    made = variant(function, shape, hints, "float16", target=target)
    assert f"pass 1: {pattern.partition(',')[0]} reduction" in made.artifact.explanation
    for kernel, x in calls(made, large):
        check(kernel, x, x.sum(axes, "float32"), x.min(axes))


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize("source", ["float32", "int32", "int64"])
@pytest.mark.parametrize("hint", [40, 100_000], ids=["masked", "with a tail"])
def test_a_narrowing_store_writes_only_its_live_lanes(source, hint, target):
    """No two results share a value, since LLVM narrows one in its store only if it has one use."""
    narrow = "int8", "int16", "int32", "float16", "bfloat16"
    dtypes = [dtype for dtype in narrow if ITEMSIZE[dtype] < ITEMSIZE[source]]

    def function(x):
        return tuple(topi.cast(x + i, dtype) for i, dtype in enumerate(dtypes))

    made = variant(function, ("a",), (hint,), source, target=target)
    for kernel, x in calls(made, lengths=(*range(1, 19), 33, 49, 64, 65)):
        check(kernel, x, *((x + i).astype(numpy_dtype(dtype)) for i, dtype in enumerate(dtypes)))


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_a_pad_and_a_transpose(target):
    def function(x):
        return topi.nn.pad(x, (1, 2), (0, 1)), topi.transpose(x)

    for kernel, x in calls(variant(function, ("a", "b"), (500, 500), target=target), (300, 301)):
        check(kernel, x, np.pad(x, [(1, 0), (2, 1)]), x.T.copy())


@pytest.mark.parametrize("width", [77, "b"])
def test_passes_that_share_a_block(width):
    """The longest rows' exponentials do not fit the stack."""

    def function(x):
        weights = topi.nn.softmax(x, 1)
        return weights, topi.sum(weights, 0)

    hints, more = ((9000,), [(9001,)]) if width == 77 else ((3000, 200), [(901, 70), (67, 70_001)])
    made = variant(function, ("a", width), hints)
    assert "in cache" in made.artifact.explanation and "keeping 1" in made.artifact.explanation
    for kernel, x in calls(made, *more):
        powers = np.exp(x.astype("float64"))
        weights = powers / powers.sum(1, keepdims=True)
        check(kernel, x, weights.astype("float32"), weights.sum(0).astype("float32"), rtol=1e-5)


def test_selection_from_any_number_of_rows():
    made = variant(lambda x: primitives.select_largest(x, 3, by_rank=True), ("a", 70), (500,))
    for kernel, x in calls(made, lengths=(1, 2, 501)):
        positions = np.argsort(-x, kind="stable")[:, :3].astype("int32")
        check(kernel, x, np.take_along_axis(x, positions, 1), positions)


@pytest.mark.parametrize("target", TARGETS[1:], ids=target_name)
def test_stores_are_right_on_both_sides_of_the_choice_to_bypass_the_cache(target):
    with mock.patch.object(cache_policy, "CACHE_BYTES", 16_000):
        made = variant(lambda x: (x * 2.0,), ("a",), (5000,), target=target)
    assert "non-temporal stores in large calls" in made.artifact.explanation
    for kernel, x in calls(made, lengths=(1, 17, 1999, 2000, 2001, 100_003)):
        check(kernel, x, x * 2)


@pytest.mark.parametrize(
    ("shape", "hints", "axes", "extents"),
    [
        (("a",), (100,), 0, (3_000_017,)),
        (("a", "b"), (4000, 64), 0, (1_000_003, 3)),
        (("a", 2, "b"), (2000, 100), (0, 2), (30_000, 49)),
    ],
)
def test_a_long_float32_sum_is_accurate_whatever_the_hints(shape, hints, axes, extents):
    made = variant(lambda x: topi.sum(x, axes), shape, hints)
    ((kernel, x),) = calls(made, extents, lengths=())
    x[...] = 0.1
    assert_allclose(kernel(x), x.sum(axes, "float64"), rtol=1e-6)


def test_an_index_past_32_bits():
    x = np.zeros(2**31 + 77, "int8")
    x[-1] = 3
    assert variant(lambda x: topi.max(x), ("a",), (1 << 20,), "int8").at(a=x.size)(x) == 3


def test_only_a_large_call_wakes_threads_and_their_number_changes_no_bit(monkeypatch):
    made = variant(lambda x: topi.sum(x, 0), ("a", 24), (50_000,))
    x, results = np.random.default_rng(0).normal(size=(50_001, 24)).astype("float32"), []
    small, large = made.at(a=500), made.at(a=len(x))
    with monkeypatch.context() as patch:
        for count in (1, 3):
            patch.setenv("TE_OPS_NUM_THREADS", str(count))
            pool = threads.refresh()
            pool.smallest_team, before = 10**6, pool.posts  # PyTorch's threads count no posts.
            small(x[:500])
            assert pool.posts == before
            results.append(large(x))
            assert (pool.posts > before) == (count > 1)
    threads.refresh()
    assert_array_equal(*results)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_fast_path_passes_the_extents(library):
    convert = pytest.importorskip(library).asarray
    specs = [Spec(("a", "b"), "float32"), Spec((), "float32")]
    kernel = Variant(te_ops.op(lambda x, gain: x * gain), specs, {"a": 9, "b": 9}).at(a=3, b=5)
    x = np.arange(15, dtype="float32").reshape(3, 5)
    for out in (None, convert(np.empty_like(x))):
        kernel(convert(x), 1.0, out=out)
        fast_path = kernel._fast_paths[0]
        assert_array_equal(fast_path((convert(x), 2.0), out), 2 * x)
        assert fast_path((convert(x[:2]), 2.0), out) is None


def test_the_main_of_its_tir_reads_the_extents_and_checks_them():
    def function(x):
        return te.compute((x.shape[0] - 2, x.shape[1]), lambda i, j: x[i + 2, j] * 2.0)

    kernel = te_ops.op(function).compile(Spec(("a", "b"), "float32"))
    main = tvm.compile(kernel.tir(), tir_pipeline="te_ops")["main"]
    for shape in ((3, 1), (40, 33)):
        x = np.arange(np.prod(shape), dtype="float32").reshape(shape)
        assert_array_equal(run_into(main, [x], [x[2:]])[0], 2 * x[2:])
    with pytest.raises(ValueError, match="compiled for extents with"):
        run_into(main, [x[:2]], [x[:0]])
