"""An op means the same with a run-time extent as with a fixed one."""

import numpy as np
import pytest
from tvm import te, tirx, topi

import te_ops
from te_ops import Spec, lang
from te_ops._frontend.syntax.arithmetic import LARGEST_RADICAND
from tests.frontend.extents.idioms import CONDITIONED, DTYPES, FIXED, SPECS, SYMBOLIC, op_of
from tests.frontend.extents.support import outcome
from tests.symbolic.kernels import Variant

PROBES = (1, 2, 3, 4, 5, 7, 9, 10, 14, 39, 40, 127, 128, 65504, 65505, 2**31 - 1, 2**31)
#: Their kernels may add in another order.
SUMS = ("mean", "var", "sum", "dense")


def served(source):
    found = outcome(op_of(source), SPECS, {"n": 7})
    return [n for n in PROBES if found.serves({"n": n})]


def test_common_idioms_assume_nothing():
    assert [source for source in SYMBOLIC if served(source) != [*PROBES]] == []


def test_a_question_about_an_extent_becomes_a_condition():
    expected = {
        source: [n for n in PROBES if eval(condition, {"n": n})]
        for source, condition in CONDITIONED.items()
    }
    assert {source: served(source) for source in CONDITIONED} == expected


def test_a_use_of_the_value_fixes_it():
    assert [source for source in FIXED if served(source) != [7]] == []


@pytest.mark.parametrize("adds", [False, True])
def test_the_results_are_those_for_fixed_extents(adds):
    op = op_of(*(s for s in SYMBOLIC if any(word in s for word in SUMS) == adds))
    variant, rng = Variant(op, SPECS, {"n": 7}), np.random.default_rng(0)
    for n in (1, 259):  # A bfloat16 cannot hold 259.
        arrays = [(9 * rng.normal(size=(n, 4))).astype(dtype) for dtype in DTYPES]
        results = zip(variant.at(n=n)(*arrays), op.compile(*arrays)(*arrays), strict=True)
        for actual, expected in results:
            tolerance = {"rtol": 1e-5, "atol": 1e-4} if adds else {"rtol": 0}
            np.testing.assert_allclose(actual, expected, strict=True, **tolerance)


def test_a_root_of_an_extent_has_the_bits_of_pythons():
    variant = Variant(op_of("x * n**-0.5", "x * n**0.5"), SPECS, {"n": 7})
    for n in (1, 2, 3, 259):
        results = variant.at(n=n)(*(np.ones((n, 4), dtype) for dtype in DTYPES))
        assert [y[0, 0] for y in results] == [np.float32(n**-0.5), np.float32(n**0.5)]


def test_no_root_that_stays_symbolic_is_near_halfway_between_two_float32s():
    """So a `pow` that is within a unit in the last place gives the same float32."""
    for first in range(1, LARGEST_RADICAND, 2**18):
        roots = np.sqrt(np.arange(first, first + 2**18, dtype="float64"))
        for values in (roots, 1 / roots):
            dropped = values.view("int64") & (2**29 - 1)
            assert np.abs(dropped - 2**28).min() > 3


def test_const_keeps_its_range_error():
    op = te_ops.op(lambda x: x / lang.const(x.shape[0], x.dtype))
    with pytest.raises(te_ops.Error, match="within float16's range, got 70000"):
        outcome(op, [Spec(("n",), "float16")], {"n": 70000})


@pytest.mark.parametrize("function", [topi.add, topi.maximum, lambda a, b: a < b])
def test_a_kernel_broadcasts_in_one_way_only(function):
    op, specs = te_ops.op(lambda a, b: function(a, b)), [Spec((n,), "float32") for n in "nm"]
    pairs = [(5, 5), (3, 3), (5, 1), (3, 1), (1, 5), (1, 3), (5, 3)]
    for n, m in pairs[:6:2]:
        found = outcome(op, specs, {"n": n, "m": m})
        served = [pair for pair in pairs if found.serves(dict(zip("nm", pair, strict=True)))]
        assert served == [(n, m), (min(n, 3), min(m, 3))]
    with pytest.raises(te_ops.Error, match="do not broadcast"):
        outcome(op, specs, {"n": 5, "m": 3})


def test_tvm_is_unchanged_outside_a_trace():
    n = outcome(op_of("x / n"), SPECS, {"n": 7}) and te.var("n")
    x = te.placeholder((n, 4))
    assert not isinstance(x.shape[0], tirx.IntImm)
    assert topi.cpp.flip(x, 0).shape[0].same_as(n)
    assert topi.utils.get_const_tuple(x.shape)[0].same_as(n)
