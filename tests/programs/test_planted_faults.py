"""The checks on random programs are tight enough to catch small faults in the compiler."""

import ctypes
from unittest import mock

import numpy as np
import pytest

import te_ops
from te_ops._autodiff.derivatives import DERIVATIVES
from te_ops._frontend.syntax import operands
from te_ops._ir import expr
from te_ops._lower import inliner, reader
from te_ops._symbolic.size import example
from tests.programs.cpu import Cpu
from tests.programs.program import Input, Program
from tests.programs.ranges import Range
from tests.programs.resizing import Resizable
from tests.programs.trials import check_gradients, check_resized_values, check_values


def misread(op, wrong):
    """Make the compiler read each `op` in a stage as `wrong(node)`."""
    memoised = reader.Reader._memoised

    def reading(*arguments):
        node = yield from memoised(*arguments)
        return wrong(node) if node.op == op and node.args[0].op != "param" else node

    return mock.patch.object(reader.Reader, "_memoised", reading)


def unrounded(cast):
    inner = cast.args[0]
    is_round_trip = inner.op == "cast" and inner.args[0].dtype == cast.dtype
    return inner.args[0] if is_round_trip else cast


def enlarged(terms, widen=inliner.widen):
    return [term * (1 + 1e-5) if term.dtype == "float32" else term for term in widen(terms)]


NORMAL = Input((999,), "float32", fill="normal")

#: How to plant each fault, and steps that show it.
FAULTS = {
    "a maximum drops NaN": (
        misread("max", lambda node: expr.select(node.args[0] > node.args[1], *node.args)),
        [Input((40,), "float32", fill="wild"), ("flip", [0], 0), ("maximum", [0, 1])],
    ),
    "a cast to 16 bits does not round": (
        misread("cast", unrounded),
        [NORMAL, ("cast", [0], "bfloat16"), ("cast", [1], "float32")],
    ),
    "exp is up to 8 units off in the last place": (
        misread("exp", lambda node: node * (1 + 2.0**-21)),
        [NORMAL, ("exp", [0])],
    ),
    "a sum is 1e-5 too large": (
        mock.patch.object(inliner, "widen", enlarged),
        [NORMAL, ("abs", [0]), ("sum", [1], (0,), False)],
    ),
    "a derivative is 5e-4 too large": (
        mock.patch.dict(DERIVATIVES, tanh=(lambda g, out, x: g * (1.0005 - out * out),)),
        [NORMAL, ("tanh", [0])],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    plant, steps = FAULTS[fault]
    check = check_gradients if "derivative" in fault else check_values
    program = Program(steps, [len(steps) - 1])
    check(program, Cpu())
    with plant, pytest.raises(AssertionError, match="output 0 is wrong"):
        check(program, Cpu())


def test_an_extent_that_is_taken_for_a_constant_is_caught_at_another_size():
    program = Program([Input((5, 3), "float32"), (".reduce", [0], "mean", (0,), False)], [1])
    resizable, const = Resizable(program, [(5, 3), (33, 3)]), operands.const
    assert check_resized_values(resizable, Cpu()).tally["other sizes run"] == 1
    plant = mock.patch.object(operands, "const", lambda n, dtype: const(example(n), dtype))
    with plant, pytest.raises(AssertionError, match=r"33}: output 0 is wrong"):
        check_resized_values(resizable, Cpu())


@pytest.mark.parametrize("offset", [-1, 17 * 2])
def test_a_byte_written_into_a_neighbouring_row_is_caught(offset):
    program, call = Program([Input((17,), "int16"), ("abs", [0])], [1]), te_ops.Kernel.__call__

    def overrunning(kernel, x, out):
        call(kernel, x, out=out)
        if out[0].base.flags.owndata:  # It is not beside a guard page.
            ctypes.c_uint8.from_address(out[0].ctypes.data + offset).value ^= 1

    plant = mock.patch.object(te_ops.Kernel, "__call__", overrunning)
    with plant, pytest.raises(AssertionError, match="ran over its row"):
        check_values(program, Cpu())


def test_a_range_tells_the_zeros_apart_and_nan_from_numbers():
    values = np.array([0.0, -0.0, np.nan, np.inf], "float32")
    assert np.array_equal(Range.of(values).holds(values[:, None]), np.eye(4))
