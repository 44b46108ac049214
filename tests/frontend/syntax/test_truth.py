"""Python branches only on what is known while tracing, and containers still find tensors."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tvm import ir, te, topi

import te_ops
from te_ops.lang import const
from tests.frontend.syntax.support import assert_as_in_numpy, traced

X = np.array([1, 2, 1, -3], "float32")


@pytest.mark.parametrize(
    "test",
    [
        *("i == 0", "i != 0", "i == 0 or i == 3", "not i == 0", "0 < i < 3", "i in (0, 3)", "i"),
        *("i == j", "i in [j]", "i % 2 == 0", "i == x.shape[0] - 1", "np.int64(0) == i"),
        *("x[i] == 1", "x(i) == x(j)", "x[i] != x[i]", "x[i]", "max(x[i], 0) is None"),
    ],
)
def test_a_branch_on_an_index_or_an_element_is_refused(test):
    with pytest.raises(te_ops.Error, match=r"te\.if_then_else"):
        traced([f"te.compute((4, 4), lambda i, j: x[i] if {test} else x[j])"], x=X)


@pytest.mark.parametrize(
    "test",
    [
        *("x", "x == 1", "x != y", "x > y", "x == y[0]", "operator.eq(x, y)", "bool(x == y)"),
        *("x.sum() == y.sum()", "x.sum() in (1, 2)", "x[:1] == y[:1]", "1 in x[None]"),
        "x == y",
    ],
)
def test_a_branch_on_a_tensor_is_refused(test):
    with pytest.raises(te_ops.Error, match=r"topi\.(where|any)"):
        traced([f"x if {test} else y"], x=X, y=X)


@pytest.mark.parametrize("test", ["mode == 1", "mode", "mode == 'max'", "mode in ('a', 'b')"])
def test_a_branch_on_a_scalar_input_suggests_an_attribute(test):
    with pytest.raises(te_ops.Error, match=r"put a `\*` before it"):
        traced([f"x if {test} else -x"], x=X, mode=1)


def test_conditions_inside_a_compute():
    tests = (
        "(i == 0) | (i == 3)",
        "~(x[i] == 1)",
        "i < 1.5",
        "i / 2 == 0.5",
        "te.any(i == 1, i > 2)",
    )
    chosen = [f"te.compute((4,), lambda i: te.if_then_else({t}, x[i], 0.0))" for t in tests]
    expected = [[1, 0, 0, -3], [0, 2, 0, -3], [1, 2, 0, 0], [0, 2, 0, 0], [0, 2, 0, -3]]
    np.testing.assert_array_equal(traced(chosen, x=X), expected)


def test_shapes_and_dtypes_compare_as_numpys_do():
    tests = [
        *("m.shape == (2, 2)", "(2, 2) != m.shape", "m.shape == (2, 3)", "m.shape[1:] == (2,)"),
        *("m.shape == x.shape", "m.sum(0, keepdims=True).shape == (1, 2)", "x.shape in {(4,)}"),
        *("m.shape[:1] + (3,) == (2, 3)", "(1,) + x.shape == (1, 4)", "x.sum().shape == ()"),
        *("x.shape[0] == 4", "x.shape[0] in (None, 4)", "x.shape[0] / 8 == 0.5", "len(m) == 2"),
        *("x.dtype == np.float32", "x.dtype != np.float32", "np.dtype('f4') == x.dtype"),
        *("x.dtype == float", "x.dtype in (np.float16, np.float32)", "x.dtype == 'f4'"),
        *("x.dtype.kind == 'f'", "(x > 0).dtype == bool", "x[0].dtype == np.float32"),
        *("np.issubdtype(x.dtype, np.floating)", "m.size == 4", "np.shape(m) == (2, 2)"),
    ]
    assert_as_in_numpy([f"x if {test} else -x" for test in tests], x=X, m=X.reshape(2, 2))


def test_a_shape_is_still_what_tvm_code_expects():
    @te_ops.op
    def inner(x, *, shape):
        return topi.reshape(x, shape)

    @te_ops.op
    def column(x):
        shape = x.shape[:1]
        shape.append(1)
        assert x.shape == [4] and x.shape[0].value == 4 and shape == [*x.shape, 1]
        return inner(inner(x, shape=x.shape), shape=shape)

    np.testing.assert_array_equal(column(X), X[:, None])


def test_containers_find_tensors_by_identity():
    @te_ops.op
    def second(x, y, other, scalar):
        again = y.op.output(0)
        assert y not in [x, other, None, "y"] and again in [x, y] and [x, y] == [x, again]
        assert {x: 1, y: 2, scalar: 3}[again] == 2 and scalar.op.output(0) in {scalar}
        assert not operator.eq(y, None) and operator.ne(y, None) and const(0.0) == 0
        return [x, other, y][[x, other, y].index(y)] + 1.0

    np.testing.assert_array_equal(second(X, -X, X[:3], 1.0), 1 - X)


def test_tvm_takes_a_dtype_for_its_own_type():
    @te_ops.op
    def pointed(x):
        assert ir.PointerType(x.dtype).element_type == ir.PrimType("float32")
        return x + 1

    np.testing.assert_array_equal(pointed(X), X + 1)


def assert_stock(x):
    assert (x == 1) is False and x.shape != (4,) and not x[0] == 1  # noqa: SIM201
    assert type(x[1:]) is te.TensorSlice and (x / 2).dtype == "int32"
    assert not any(hasattr(x, name) for name in ("T", "sum", "reshape", "size", "__array__"))
    for function in (abs, len, lambda x: x > 0, lambda x: x**2, lambda x: range(x.shape[0])):
        with pytest.raises(TypeError):
            function(x)


def test_tvm_is_stock_outside_a_trace_and_in_other_threads():
    x = te.placeholder([const(4, "int64")], "uint8")

    @te_ops.op
    def positive(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_stock, x).result()
        return x > 0

    assert positive(x).dtype == "bool"
    assert_stock(x)
