"""Native code, which takes no patch, cannot tell a run-time extent from a fixed one either."""

import numpy as np
import pytest
import tvm_ffi
from tvm import ir, tirx

import te_ops

pytestmark = pytest.mark.usefixtures("cache_dir")

NATIVE_SQUEEZE = tvm_ffi.get_global_func("topi.squeeze")


def bare(x):
    """The extent, and not as `x.shape` gives it."""
    return (x + x).op.axis[0].dom.extent


def is_matched_as_a_variable(extent):
    match extent:
        case ir.Var():
            return True
    return False


#: Each is true for a fixed shape of (3, 1).
FIXING = {
    "type": lambda x: type(x.shape[0]) is tirx.IntImm,
    "type of a count": lambda x: type(x.size) is int,
    "__class__": lambda x: x.shape[0].__class__ is tirx.IntImm,
    "map": lambda x: {*map(type, x.shape)} == {tirx.IntImm},
    "isinstance of a variable": lambda x: not isinstance(bare(x), ir.Var),
    "isinstance of a sum": lambda x: not isinstance(x.shape[0] + 1, tirx.Add),
    "match": lambda x: not is_matched_as_a_variable(bare(x)),
    "a global function": lambda x: NATIVE_SQUEEZE(x, None).ndim == 1,
}


def compiled(question, builds):
    """Calls at two lengths, and returns how many kernels that took."""
    op = te_ops.op(lambda x: x + 1 if question(x) else x, dynamic=True)
    np.testing.assert_array_equal(op(np.ones((3, 1), "float32")), [[2]] * 3)
    op(np.ones((4, 1), "float32"))
    return len(builds)


@pytest.mark.parametrize("name", FIXING)
def test_a_question_that_native_code_answers_fixes_the_extent(name, builds):
    assert compiled(FIXING[name], builds) == 2


def test_a_question_with_one_answer_fixes_nothing(builds):
    def question(x):
        is_plain = type(x) is type(x + x) and type(x.shape) is not list
        return is_plain and isinstance(bare(x), ir.Expr) and isinstance(bare(x), tirx.IntImm)

    assert compiled(question, builds) == 1
