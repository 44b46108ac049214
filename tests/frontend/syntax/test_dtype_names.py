"""Ops written for an older TVM, where a dtype was a string, work as they stand."""

import numpy as np
import pytest
from tvm import ir, te, tirx, topi

import te_ops
from te_ops.lang import const
from te_ops.testing import assert_close, check_gradients

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 4, 6)).astype("float32")
HALF, CODES = X.astype("float16"), (X * 40).astype("int8")
PORTS = []


def port(reference, *inputs, **attributes):
    def register(function):
        case = te_ops.op(function), reference, inputs, attributes
        PORTS.append(pytest.param(*case, id=function.__name__))
        return function

    return register


def ops_dtype_check(dtype, supported):
    if not isinstance(dtype, str) or dtype.lower() not in supported:
        raise RuntimeError("%s is not among %s" % (dtype, ",".join(supported)))  # noqa: UP031


@port(lambda x: np.sqrt(np.abs(x).astype("float32")).astype("float16"), HALF)
def root_of_abs(data):
    dtype = data.dtype.lower()
    ops_dtype_check(data.dtype, ["float16", "float32"])
    if dtype == "float16":
        data = topi.cast(data, "float32")
    return topi.cast(topi.sqrt(topi.abs(data)), dtype)


@port(lambda x: x // 2, CODES)
def halve(data):
    if data.dtype.startswith(("int", "uint")):
        return topi.floor_divide(data, const(2, data.dtype))
    return topi.multiply(data, const(0.5, data.dtype))


@port(np.floor, X)
def floor(data):
    return topi.floor(data) if "float" in data.dtype else data


@port(lambda x: x.astype("int32").sum(1, dtype="int32"), CODES)
def row_sum(data):
    accumulator = {"int8": "int32", "float16": "float32"}[data.dtype]
    return topi.sum(topi.cast(data, accumulator), axis=1)


@port(lambda x: np.maximum(x, np.float16(2**-10)), HALF)
def at_least_epsilon(data):
    return topi.maximum(data, const(np.finfo(data.dtype).eps, data.dtype))


@port(lambda x: (x > 0).astype("int16"), HALF)
def positive_mask(data):
    bits = int(data.dtype[len("float") :])
    return topi.cast(topi.greater(data, const(0, data.dtype)), f"int{bits}")


@port(lambda x: x.view("uint32") >> 31, X)
def sign_bit(data):
    unsigned = data.dtype.replace("float", "uint")
    return topi.right_shift(topi.reinterpret(data, unsigned), const(31, unsigned))


@port(lambda x, y: np.where(x > 0, y, 0), X, Y)
def relu_grad(inputs, head):
    assert inputs.dtype == head.dtype and len({inputs.dtype, head.dtype, "float32"}) == 1
    return te.compute(
        inputs.shape,
        lambda *i: te.if_then_else(inputs(*i) > 0, head(*i), const(0, head(*i).dtype)),
        name="relu_grad_" + inputs.dtype,
    )


@port(lambda x: x * x + np.arange(6, dtype="float32"), X)
def square_plus_column(data):
    def element(row, column):
        square = data[row, column] * data[row, column]
        assert data[row, column].dtype.endswith("32") and column.dtype.startswith("int")
        return square + column.astype(square.dtype.lower())

    return te.compute(data.shape, element)


@port(lambda x: x[:, 1:].max(1), X)
def max_after_first(data):
    k = te.reduce_axis((1, data.shape[1]), "k")
    assert k.dtype in {"int32", "int64"} and data.shape[1].dtype.startswith("int")
    return te.compute(data.shape[:1], lambda i: te.max(data[i, k], axis=k))


@port(lambda x, dst_type: x.astype(dst_type.lower()), HALF, dst_type="FLOAT32")
def cast(data, *, dst_type):
    routes = {"float16_to_float32": topi.cast}
    return routes[f"{data.dtype:s}_to_{dst_type.lower()}"](data, dst_type.lower())


@port(lambda x, y: x.astype("float32") + y, HALF, Y)
def add_promoted(lhs, rhs):
    dtype = max(lhs.dtype, rhs.dtype, key=lambda name: np.dtype(name).itemsize)
    assert sorted([rhs.dtype, lhs.dtype]) == ["float16", "float32"]
    return topi.add(lhs.astype(dtype), rhs.astype(dtype))


@pytest.mark.parametrize(("op", "reference", "inputs", "attributes"), PORTS)
def test_a_ported_op(op, reference, inputs, attributes):
    assert_close(op(*inputs, **attributes), reference(*inputs, **attributes), exact=True)


def test_a_ported_gradient_rule():
    cube = te_ops.op(lambda x: x * x * x)

    @cube.bprop
    def _(x, *, out, dout):
        return (dout * x * x * const(3, dout.dtype.lower()),)

    check_gradients(cube, X, order=1)


def test_code_for_todays_tvm_still_works():
    @te_ops.op
    def sums(x):
        assert x.dtype.dtype.bits == 16 and x.dtype.is_scalar()
        assert x.dtype == x(0, 0).ty and x(0, 0).ty == x.dtype and x.dtype != x.shape[0].ty
        return te_ops.ops.fused_bn_reduce(topi.reshape(x, (1, 1, 4, 6)), out_dtype=x.dtype).sum_x

    assert_close(sums(HALF), HALF.sum(0, dtype="float64").astype("float16"))


def test_tvm_is_as_it_was_outside_an_op():
    x = te.placeholder((4,), "float32")
    y = te_ops.op(floor)(x)
    assert all(type(value.dtype) is ir.PrimType for value in (x, y, x[0]))
    assert not any(hasattr(e, "dtype") for e in (x(0), te.var("n"), te.reduce_axis((0, 2))))
    assert tirx.decl_buffer((4,), "int8").dtype.bits == 8
