"""Both targets' rules for a scatter, on whole numbers, whose sums are exact in any order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops import Spec
from te_ops.lang import topi
from tests.cuda.conftest import needs_device  # noqa: F401
from tests.schedules.cuda.harness import SMALL, assert_same, built_for, check, integers


def add_rows(table, ids, rows):
    return topi.index_put(table, [ids], rows, True)


def case(rows, terms, columns, dtype="float32"):
    """Some ids are far more common than others."""
    ids = np.random.default_rng(0).zipf(1.3, terms) * 7919 % rows
    table, values = integers((rows, columns), dtype), integers((terms, columns), dtype, seed=1)
    expected = table.astype("float64")
    np.add.at(expected, ids, values.astype("float64"))
    return (table, ids, values), expected.astype(dtype)


@pytest.mark.parametrize(
    ("rows", "terms", "columns", "dtype", "how"),
    [
        (301, 500, 83, "bfloat16", "sorted"),
        (5, 40, 2100, "float32", "sorted"),
        (9001, 50_003, 1, "int32", "sorted"),
        (10, 50_003, 1, "float32", "in order"),
    ],
)
def test_on_the_cpu(rows, terms, columns, dtype, how):
    arrays, expected = case(rows, terms, columns, dtype)
    kernel = te_ops.op(add_rows).compile(*arrays)
    assert_same([kernel(*arrays)], [expected])
    assert how in kernel.explain() and "fallback" not in kernel.explain()


@pytest.mark.usefixtures("needs_device")
@pytest.mark.parametrize("sizes", [(50, 700, 8, "bfloat16"), (3, 601, 20), (300, 40, 1)])
def test_on_cuda(sizes):
    arrays, expected = case(*sizes)
    assert "atomic" not in check(add_rows, [expected], *arrays).source


@pytest.mark.usefixtures("needs_device")
@pytest.mark.parametrize(("columns", "has_packets"), [(24, True), (20, False)])
def test_cuda_gathers_aligned_rows_in_packets(columns, has_packets):
    (table, ids, _), _ = case(50, 90, columns, "float16")
    built = check(lambda table, ids: table[ids], [table[ids]], table, ids)
    assert (built.code.program.alignments[0] == 16) == has_packets


SPECS = Spec(("v", "c"), "float32"), Spec(("n",), "int64"), Spec(("n", "c"), "float32")
SIZES = [(40, 300, 20), (2, 2, 2), (131, 5, 67), (3, 1100, 3)]


def test_run_time_extents_on_the_cpu():
    kernel = te_ops.op(add_rows).compile(*SPECS)
    for sizes in SIZES:
        arrays, expected = case(*sizes)
        assert_array_equal(kernel(*arrays), expected)


@pytest.mark.usefixtures("needs_device")
def test_run_time_extents_on_cuda():
    built = built_for(add_rows, *SPECS, hints={"v": 40, "n": 20, "c": 20}, config=SMALL)
    assert len(built.conditions) == 1, built.conditions  # That on the width of indices.
    for v, n, c in SIZES:
        arrays, expected = case(v, n, c)
        assert_same(built(*arrays, v=v, n=n, c=c), [expected])


def test_a_row_that_is_hit_very_often_stays_accurate():
    table, ids = np.zeros((100_000, 2), "float32"), np.zeros(1_000_000, "int32")
    total = te_ops.op(add_rows)(table, ids, np.full((len(ids), 2), 0.1, "float32"))
    assert_allclose(total[0], 100_000, rtol=1e-6)


def test_the_gradient_of_an_embedding_stores_no_wider_copy_of_the_table():
    specs = Spec((4000, 64), "bfloat16"), Spec((2, 50), "int32"), Spec((2, 50, 64), "bfloat16")
    text = te_ops.vjp(te_ops.op(lambda table, ids: table[ids])).compile(*specs).explain()
    assert int(text.partition("workspace: ")[2].split()[0]) < 4000 * 8
