"""An op's TE definition builds under TVM's own passes.

TE_OPS_TEST_STOCK=full takes the whole catalogue, and not a sample of it.
"""

import os

import numpy as np
import pytest
import tvm
from tvm import te

import te_ops
from te_ops import lang, ops
from te_ops._frontend.results import flatten
from te_ops._spec import is_float
from te_ops.lang import exact, stop_gradient
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case, Draw, Workload
from te_ops.testing import assert_close
from tests.interop.support import HOST, built, normal, program, run, run_into

USUAL = Workload((3, 5, 7, 37))
# Markers, an output that is the input, a tuple reduction, and the two row primitives.
SAMPLE = (
    "fake_quantize_affine",
    "fake_quantize_dequantize_abs_max_grad",
    "fused_batch_norm",
    "top_k",
    "top_k_grad",
)
NAMES = list(RECORDS) if os.environ.get("TE_OPS_TEST_STOCK") == "full" else SAMPLE


def under_tvm(function, *values, **attributes):
    narrow = {float: "float32", int: "int32"}
    arrays = [None if v is None else np.asarray(v, narrow.get(type(v))) for v in values]
    inputs = [None if a is None else te.placeholder(a.shape, a.dtype.name) for a in arrays]
    outputs = flatten(function(*inputs, **attributes))
    main = tvm.compile(te.create_prim_func(present([*inputs, *outputs])), HOST)
    results = iter(run_into(main, present(arrays), present(outputs)))
    return tuple(None if output is None else next(results) for output in outputs)


def present(values):
    return [value for value in values if value is not None]


def assert_matches_reference(record, case):
    outputs = under_tvm(record.op, *case.inputs, **case.attributes)
    assert record.mismatch(outputs, record.expected(case)) is None, case.attributes


@pytest.mark.parametrize("name", NAMES)
def test_a_catalogue_op_matches_its_reference(name):
    record = RECORDS[name]
    samples = [] if NAMES is SAMPLE else record.samples(Draw(USUAL))
    for case in (record.case(USUAL), *samples):
        assert_matches_reference(record, case)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "apply_momentum"])
def test_a_derived_gradient_matches_ours(name):
    record = RECORDS[name]
    case = record.case(USUAL)
    floats = [o for o in present(record.expected(case)) if is_float(o.dtype.name)]
    cotangents = [normal(*o.shape, dtype=o.dtype) for o in floats]
    values = (*record.op._definition.complete_tensors(case.inputs), *cotangents)
    gradient = te_ops.vjp(record.op).bind(**case.attributes)
    assert_close(under_tvm(gradient, *values), gradient(*values))


@pytest.mark.parametrize("in_rank_order", [True, False])
def test_top_k_keeps_its_rules_for_ties_and_nan(in_rank_order):
    x = np.array([[1, np.nan, -0.0, 0, np.inf, 1, np.nan, 0], [3] * 8, range(8)], "float32")
    assert_matches_reference(RECORDS["top_k"], Case(x, k=6, sorted=in_rank_order))


def test_the_scatter_adds_at_a_repeated_index_and_checks_its_bounds():
    values, indices = np.array([1, 2, 4], "float32"), np.array([2, 0, 2], "int32")
    assert under_tvm(ops.top_k_grad, values, indices, n=3)[0].tolist() == [2, 0, 5]
    with pytest.raises(IndexError, match="out of bounds"):
        under_tvm(ops.top_k_grad, values, indices, n=2)


def test_the_gradient_of_a_gather():
    gradient, ids = te_ops.vjp(te_ops.op(lambda x, i: x[i])), np.array([2, 0, 2, 2, 0])
    (dx,) = under_tvm(gradient, normal(3), ids, np.float32([1, 2, 4, 8, 16]))
    assert dx.tolist() == [18, 0, 13]


def test_the_row_primitives_on_nothing():
    assert under_tvm(ops.top_k, normal(2, 0, 5), k=2)[0].shape == (2, 0, 2)
    nothing = normal(2, 0), np.zeros((2, 0), "int32")
    assert under_tvm(ops.top_k_grad, *nothing, n=3)[0].tolist() == [[0] * 3] * 2


def test_exact_stops_tvms_fused_multiply_add_and_its_simplifier():
    def formulas(a, b, c):
        return (
            te.compute(a.shape, lambda i: exact(a[i] * b[i]) + stop_gradient(c[i])),
            te.compute(a.shape, lambda i: exact(a[i] + b[i]) - a[i]),
        )

    a, b, c = normal(3, 1000)
    assert_close(under_tvm(formulas, a, b, c), (a * b + c, (a + b) - a), exact=True)


def test_the_stable_functions_survive_tvms_simplifier():
    op = te_ops.op(
        lambda x: [f(x[::-1]) for f in (lang.log1p, lang.expm1, lang.softplus, lang.gelu)]
    )
    x = np.array([1e-9, -0.3, 0, 2, 30], "float32")
    np.testing.assert_allclose(under_tvm(op, x), op(x), rtol=1e-5)


def test_the_markers_vanish_for_a_target_other_than_llvm():
    x = te.placeholder((4,), "float32")
    function = te.create_prim_func([x, stop_gradient(exact(x))])
    assert "te_ops.exact" in function.script()
    assert "te_ops" not in tvm.compile(function, "c").mod.inspect_source()


def test_an_output_may_be_an_input_or_come_twice():
    x = normal(5)
    op = te_ops.op(lambda x: (x, *[x * 2.0] * 2))
    assert_close(under_tvm(op, x), (x, 2 * x, 2 * x), exact=True)


def test_relax_takes_an_op_as_a_te_function():
    x = normal(4, 9)
    module = program(lambda builder, x: builder.emit_te(ops.top_k, x, k=2), x)
    assert_close(run(built(module), x), (-np.sort(-x)[:, :2], np.argsort(-x)[:, :2].astype("i4")))
