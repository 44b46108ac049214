"""Direct calls get one kernel for any size on the axes where they have met a third."""

import logging
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import te_ops
from te_ops.lang import const, te, topi
from te_ops.ops._core.common import layer_op

SETTINGS = SimpleNamespace(gain=2.0)

pytestmark = pytest.mark.usefixtures("cache_dir")


def values(*shape):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(-8, 8, shape).astype("float32")


def column_sums(x):
    return topi.sum(x, 0) + const(x.shape[0], x.dtype)


def check(op, *lengths, width=5):
    for length in lengths:
        x = values(length, width)
        for _ in range(2):  # The second call takes the fast path.
            np.testing.assert_array_equal(op(x), x.sum(0) + length, strict=True)


def test_a_third_size_compiles_once_for_all_sizes(builds):
    op = te_ops.op(column_sums)
    check(op, 8, 3)
    assert len(builds) == 2
    check(op, 4, 1, 2, 8, 17, 1000)
    assert len(builds) == 3
    check(op, 0)
    assert len(builds) == 4


def test_an_axis_with_two_sizes_stays_fixed(caplog):
    op = te_ops.op(column_sums)
    check(op, 2, 3, 4)
    caplog.set_level(logging.INFO, "te_ops")
    check(op, 5, 6, width=7)
    check(op, 5, 6, width=9)
    check(op, 7, width=11)
    inputs = [message.split(")")[0].rpartition(" ")[2] for message in caplog.messages]
    assert inputs == ["float32[n0,7]", "float32[n0,n1]"]


def test_dynamic_false_keeps_a_kernel_for_each_shape_also_in_the_gradient(builds):
    op = te_ops.op(dynamic=False)(column_sums)
    check(op, 2, 3, 4, 5)
    for length in (2, 3, 4, 5):
        assert te_ops.vjp(op)(values(length, 5), np.ones(5, "float32"))[0].sum() == 5 * length
    assert len(builds) == 8


def test_dynamic_true_needs_no_earlier_calls(builds):
    op = te_ops.op(column_sums, dynamic=True)
    check(op, 1, 2, 3)
    check(op, 6, width=19)
    assert len(builds) == 1


def test_the_choice_survives_a_pickle(builds):
    check(pickle.loads(pickle.dumps(te_ops.op(column_sums, dynamic=False))), 2, 3, 4, 5)
    relu = pickle.loads(pickle.dumps(te_ops.op(te_ops.ops.relu, dynamic=False)))
    for length in (2, 3, 4, 5):
        relu(values(length))
    assert len(builds) == 8


def test_dynamic_must_be_a_boolean():
    with pytest.raises(TypeError, match="`dynamic` must be True, False or None, got 'no'"):
        te_ops.op(dynamic="no")


def test_compile_on_integers_is_for_those_alone():
    op = te_ops.op(column_sums)
    check(op, 2, 3, 4)
    assert "float32[9,5]" in repr(op.compile(values(9, 5)))


def test_axes_that_varied_together_may_part():
    op = te_ops.op(lambda x, y: topi.concatenate([x, y]))
    for a, b in [(2, 2), (3, 3), (4, 4), (5, 5), (5, 2), (1, 9)]:
        np.testing.assert_array_equal(op(values(a), -values(b)), [*values(a), *-values(b)])


def test_broadcasting_is_decided_for_each_call():
    op = te_ops.op(lambda x, y: x + y, dynamic=True)
    for a, b in [(4, 4), (4, 1), (1, 6), (1, 1), (7, 7), (7, 1)]:
        x, y = values(a, 3), 2 * values(b, 3)
        np.testing.assert_array_equal(op(x, y), x + y, strict=True)
    with pytest.raises(te_ops.Error, match=r"float32\[4,3\]"):
        op(values(4, 3), values(5, 3))


def test_a_branch_on_an_extent_is_guarded(builds):
    op = te_ops.op(lambda x: x * 2.0 if x.shape[0] > 10 else -x)
    for length in (1, 2, 3, 11, 10, 12, 300, 4):
        x = values(length)
        np.testing.assert_array_equal(op(x), 2 * x if length > 10 else -x)
    assert len(builds) == 4


def test_an_op_that_cannot_be_traced_so_gets_fixed_kernels(caplog):
    def fussy(x):
        if not x.shape[0].same_as(x.shape[0]) or "IntImm" not in x.shape[0].__reduce__().__repr__():
            raise RuntimeError("only numbers")
        return -x

    caplog.set_level(logging.INFO, "te_ops")
    op = te_ops.op(fussy)
    for length in range(2, 7):
        np.testing.assert_array_equal(op(values(length)), -values(length))
    assert "fussy has a kernel for each shape, since" in caplog.text


def test_an_open_extent_that_the_op_keeps_is_never_a_later_calls():
    kept = {}
    op = te_ops.op(lambda x: x * kept.setdefault("n", x.shape[0]), dynamic=True)
    with pytest.raises(te_ops.Error, match="keeps an extent between calls"):
        op(values(4))
    kept = {}
    op = te_ops.op(lambda x: x * kept.setdefault("n", int(x.shape[0])), dynamic=True)
    assert [op(np.ones(n, "float32"))[0] for n in (4, 6)] == [4, 4]


def test_a_refused_call_is_no_third_size(caplog):
    op = te_ops.op(lambda x, y: x + y)
    op(values(2), values(2))
    for length in (3, 4):
        with pytest.raises(te_ops.Error):
            op(values(length), values(2))
    caplog.set_level(logging.INFO, "te_ops")
    op(values(5), values(5))
    assert "(x: float32[5], y: float32[5])" in caplog.text


def test_a_variant_follows_the_state_that_it_read(monkeypatch):
    op = te_ops.op(lambda x: x * SETTINGS.gain, dynamic=True)
    assert op(np.ones(3, "float32"))[0] == 2
    monkeypatch.setattr(SETTINGS, "gain", 3.0)
    assert op(np.ones(3, "float32"))[0] == op(np.ones(4, "float32"))[0] == 3


def test_an_output_has_the_order_that_a_fixed_kernel_gives_it():
    def flipped(x):
        return te.compute((x.shape[1], x.shape[0]), lambda i, j: x[j, i])

    any_size, fixed = te_ops.op(flipped, dynamic=True), te_ops.op(flipped, dynamic=False)
    for shape in [(3, 4), (4, 4), (1, 4)]:
        x = np.asfortranarray(values(*shape))
        assert any_size(x).strides == fixed(x).strides
        np.testing.assert_array_equal(any_size(x), x.T)


def test_a_call_far_from_the_hints_gets_its_own_variant(builds):
    op = te_ops.op(column_sums, dynamic=True)
    check(op, 40_000, width=2)
    check(op, 2, width=40_000)
    check(op, 30_000, width=3)
    assert len(builds) == 2


def test_a_call_that_leaves_the_cache_gets_a_variant_for_such_calls(builds):
    op = te_ops.op(lambda x: x + 1.0, dynamic=True)
    for length, count in [(500_000, 1), (4_000_000, 1), (4_300_000, 2), (9_000_000, 2)]:
        assert (op(np.zeros(length, "float32"))[-1], len(builds)) == (1, count)


def test_large_calls_fix_short_rows_but_only_a_few_lengths(caplog):
    caplog.set_level(logging.INFO, "te_ops")
    op = te_ops.op(column_sums, dynamic=True)
    check(op, 9, width=3)
    for width in range(3, 9):
        check(op, 100_000, 110_000, width=width)
    widths = [message.partition("]")[0].rpartition(",")[2] for message in caplog.messages]
    assert widths == ["n1", "3", "4", "5", "n1"]


def test_a_layer_compiles_nothing_for_a_new_batch(builds):
    op = layer_op(lambda x: x + topi.sum(x, 0))
    for batch in (16, 1, 64, 10_000, 300_000):
        for width in (3, 20):
            x = np.ones((batch, width), "float32")
            assert (op(x) == batch + 1).all()
    assert len(builds) == 1


def test_a_warm_process_runs_a_catalogue_op_at_any_size_without_the_compiler(python):
    code = """
        import sys, numpy as np, te_ops
        for n in (2, 3, *map(int, sys.argv[1:])):
            assert te_ops.ops.relu(np.arange(-1, n, dtype="float32")).sum() == n * (n - 1) / 2
        print("tvm" in sys.modules)
    """
    assert python(code, 4, 5) == "True"
    assert python(code, 9, 77) == "False"


def test_threads_that_meet_new_sizes_share_one_build(builds):
    op, wrong = te_ops.op(column_sums, dynamic=True), []

    def call(length):
        x = values(length, 5)
        wrong.extend(op(x)[op(x) != x.sum(0) + length])

    threads = [threading.Thread(target=call, args=[length]) for length in range(2, 8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, len(builds)) == ([], 1)
