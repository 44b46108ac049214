"""Non-temporal stores, values reused between the nests of a block, and unroll-and-jam."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tvm import topi

import te_ops
from te_ops import Spec
from te_ops._runtime.cpu import host
from te_ops.schedules.cpu import cache_policy
from tests.guard_pages import fenced
from tests.targets import TARGETS, target_name

NONTEMPORAL = "non-temporal stores"
X86_TARGETS = [target for target in TARGETS if target != "cpu"]
on_x86 = pytest.mark.skipif(host.architecture() != "x86_64", reason="non-temporal stores need x86")


@pytest.fixture
def tiny_cache(monkeypatch, cache_dir):
    monkeypatch.setattr(cache_policy, "CACHE_BYTES", 1)


def check_at_every_alignment(kernel, expected, *inputs):
    """The first output lies at each place in a cache line, between bytes that must not change."""
    assert NONTEMPORAL in kernel.explain()
    for shift in range(0, 64, max(expected.itemsize, 3 * (expected.itemsize == 1))):
        memory = np.full(expected.nbytes + 256, 0xAB, "uint8")
        start = 64 + -memory.ctypes.data % 64 + shift
        end = start + expected.nbytes
        out = memory[start:end].view(expected.dtype).reshape(expected.shape)
        kernel(*inputs, out=(out, None))
        assert_array_equal(out, expected)
        assert (memory[:start] == 0xAB).all() and (memory[end:] == 0xAB).all()


@on_x86
@pytest.mark.parametrize("target", X86_TARGETS, ids=target_name)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((7, 131, 49), "float16"), ((3, 5, 10_007), "int8"), ((9, 3, 1031), "f8")]
)
def test_nontemporal_stores_fill_exactly_their_array(shape, dtype, target, tiny_cache):
    x = np.random.default_rng(0).integers(-5, 6, shape).astype(dtype)
    bias = x[:1, :, :1].copy()
    kernel = te_ops.op(lambda x, bias: (x + bias, x - bias)).compile(x, bias, target=target)
    check_at_every_alignment(kernel, x + bias, x, bias)


@on_x86
@pytest.mark.parametrize("dtype", ["float16", "int8", "f8"])
def test_whole_lines_leave_from_registers_or_if_misaligned_through_a_buffer(dtype, tiny_cache):
    x = np.random.default_rng(0).integers(-5, 6, 300_007).astype(dtype)
    kernel = te_ops.op(lambda x: (x + x, x * x)).compile(x, target=TARGETS[-(dtype == "int8")])
    # LLVM has no non-temporal store of float16, and would make an ordinary one.
    direct = re.findall(r"store volatile (<.*?>) .*!nontemporal", kernel.source())
    assert set(direct) == {"<16 x float>"}
    check_at_every_alignment(kernel, x + x, x)


@on_x86
def test_a_sum_for_each_image_does_not_stop_nontemporal_stores(tiny_cache):
    x = np.random.default_rng(0).integers(-5, 6, (6, 999, 80)).astype("float32")
    kernel = te_ops.op(lambda x: (x * 2, topi.sum(x, 1))).compile(x, target=X86_TARGETS[-1])
    check_at_every_alignment(kernel, x * 2, x)
    assert_array_equal(kernel(x)[1], x.sum(1))


@pytest.mark.parametrize(
    ("size", "arrays", "levels"), [(10**6, 2, ""), (10**7, 2, "3"), (10**7, 3, "2")]
)
def test_prefetches_are_for_large_steps_and_stop_at_l2_for_many_streams(size, arrays, levels):
    target = {"kind": "llvm", "mcpu": "znver3", "mtriple": "x86_64-linux-gnu"}
    op = te_ops.op(lambda *xs: sum(xs[1:], xs[0]).astype("float16"))
    source = op.compile(*[Spec((size,), "float32")] * arrays, target=target).source()
    assert set(re.findall(r"call void @llvm.prefetch.*i32 0, i32 (\d)", source)) == set(levels)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_copy_in_cache_is_the_c_librarys(dtype):
    x = np.random.default_rng(0).integers(-128, 128, 700_002, "int8").view(dtype)
    whole, part = (te_ops.op(f).compile(x) for f in (topi.identity, lambda x: x[3:-2]))
    assert "pass 1: copy" in whole.explain() and "pass 1: copy" in part.explain()
    assert part(fenced(x, at_end=True)).tobytes() == x[3:-2].tobytes()
    assert whole(y := x.copy(), out=y).tobytes() == x.tobytes()


@on_x86
def test_nontemporal_stores_jump_between_the_rows_of_a_block(tiny_cache):
    def function(x):
        peak = topi.max(x, (0, 2), True)
        return x - peak, peak

    x = np.random.default_rng(0).standard_normal((6, 131, 1031), "float32")
    kernel = te_ops.op(function).compile(x, target=X86_TARGETS[-1])
    assert "in cache" in kernel.explain()
    check_at_every_alignment(kernel, x - x.max((0, 2), keepdims=True), x)


@on_x86
def test_nontemporal_stores_beside_a_reduction_and_in_place(tiny_cache):
    x = np.random.default_rng(0).integers(-5, 6, (8480, 131)).astype("float32")
    kernel = te_ops.op(lambda x: (x * 2, topi.sum(x, 0))).compile(x, target=X86_TARGETS[-1])
    doubled, sums = x * 2, x.sum(0)
    check_at_every_alignment(kernel, doubled, x)
    assert_array_equal(kernel(x, out=(x, None))[1], sums)
    assert_array_equal(x, doubled)


@on_x86
@pytest.mark.parametrize("rows", [301, "rows"])
def test_each_output_of_an_update_may_be_in_place_or_apart(rows, tiny_cache):
    specs = [Spec((rows, 1031), "float32")] * 2
    kernel = te_ops.op(lambda x, y: (x + y, x - y)).compile(*specs, target=X86_TARGETS[-1])
    assert NONTEMPORAL in kernel.explain()
    start = np.random.default_rng(0).standard_normal((2, 301, 1031), "float32")
    for places in (0, 1), (1, 0), (0, 2), (2, 1):
        arrays = [*start.copy(), None]
        found = kernel(*arrays[:2], out=tuple(arrays[place] for place in places))
        assert_array_equal(found, (start[0] + start[1], start[0] - start[1]))


@on_x86
@pytest.mark.parametrize(
    ("shape", "named"), [((9001, 83), ()), ((40, 2100), ()), ((90_001,), ()), ((9001, 83), "vc")]
)
def test_a_scatter_into_mostly_untouched_rows_fills_exactly_its_array(shape, named, tiny_cache):
    random = np.random.default_rng(0)
    ids = random.zipf(1.3, 30) * 7919 % shape[0]
    table = random.integers(-5, 6, shape).astype("float16")
    rows, expected = table[:30].copy(), table.copy()
    np.add.at(expected, ids, rows)
    op = te_ops.op(lambda table, ids, rows: (topi.index_put(table, [ids], rows, True), ids + 1))
    spec = Spec(tuple(named) or shape, "float16")
    specs = spec, ids, Spec((30, *spec.shape[1:]), "float16")
    kernel = op.compile(*specs, target=X86_TARGETS[-1])
    check_at_every_alignment(kernel, expected, table, ids, rows)


@pytest.mark.parametrize(
    ("cpu", "size", "nontemporal"),
    [("znver3", 10**7, True), ("znver3", 10**6, False), ("cascadelake", 10**7, False)],
)
def test_only_large_steps_store_nontemporally_and_only_where_it_pays(cpu, size, nontemporal):
    target = {"kind": "llvm", "mcpu": cpu, "mtriple": "x86_64-linux-gnu"}
    kernel = te_ops.op(lambda x: x + 1).compile(Spec((size,), "float32"), target=target)
    assert (NONTEMPORAL in kernel.explain()) == ("!nontemporal" in kernel.source()) == nontemporal


@pytest.mark.parametrize(("rows", "width"), [(1031, 301), (130, 70_001)])
def test_softmax_keeps_its_exponentials_if_they_fit_the_stack(rows, width):
    def softmax(x):
        weights = topi.exp(x - topi.max(x, 1, True))
        return weights / topi.sum(weights, 1, True)

    x = np.random.default_rng(0).standard_normal((rows, width), "float32")
    kernel = te_ops.op(softmax).compile(x)
    assert ("keeping 1 value(s)" in kernel.explain()) == (width == 301)
    weights = np.exp(x.astype("float64"))
    assert_allclose(kernel(x), weights / weights.sum(1, keepdims=True), rtol=3e-6)


def test_a_value_is_kept_though_each_nest_has_its_own_table_for_it():
    def softmax(x, temperature):
        weights = topi.exp(x * topi.sqrt(temperature))
        return weights / topi.sum(weights, 1, True)

    def of_range(x):
        return softmax(x, 1 / (topi.max(x, 1, True) - topi.min(x, 1, True)))

    x = np.random.default_rng(0).standard_normal((1031, 301), "float32")
    kernel = te_ops.op(of_range).compile(x)
    assert "keeping 1 value(s)" in kernel.explain()
    weights = np.exp(x / np.sqrt(np.ptp(x.astype("float64"), 1, keepdims=True)))
    assert_allclose(kernel(x), weights / weights.sum(1, keepdims=True), rtol=3e-6)


def test_the_first_of_equal_maxima_wins_across_the_splits_of_a_reduction():
    x = np.zeros((12 * 1031, 5), "float32")
    x[[7, 5000, 9000], 0] = x[[4000, 12000], 1] = x[-1, 2] = 1
    assert_array_equal(te_ops.op(lambda x: topi.argmax(x, 0))(x), [7, 4000, len(x) - 1, 0, 0])
