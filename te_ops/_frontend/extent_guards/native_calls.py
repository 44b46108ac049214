"""Fixes the extents that an op gives to native code which no patch can reach, such as `type`.

The guards report each call that an op's code is about to make.
"""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import te, tirx

from te_ops._frontend.counts import Count, uncounted
from te_ops._frontend.extents import fix_within, is_run_time_constant
from te_ops._frontend.values import shape_of
from te_ops._symbolic.size import fix

_ASKS_FOR_TYPE = "the op asks for its type"


def before_call(callee: Any, arguments: Sequence[Any]) -> None:
    if callee is isinstance:
        if len(arguments) == 2 and _is_told_from_a_constant(*arguments):
            _fix(arguments[0], _ASKS_FOR_TYPE)
    elif callee is type:
        if len(arguments) == 1 and _is_number(arguments[0]):
            _fix(arguments[0], _ASKS_FOR_TYPE)
    elif callee is map and arguments and arguments[0] is type:
        _fix(arguments[1:], _ASKS_FOR_TYPE)
    elif issubclass(type(callee), tvm_ffi.Function):
        _fix(arguments, "the op gives it to a native function of TVM's")


def _is_number(value: Any) -> bool:
    return type(value) is Count or is_run_time_constant(value)


def _is_told_from_a_constant(value: Any, kinds: Any) -> bool:
    """Python asks no metaclass whether an object is an instance of its very class."""
    if not (is_run_time_constant(value) and isinstance(value, kinds)):
        return False
    return not isinstance(tirx.const(1, str(value.ty)), kinds)


def _fix(value: Any, reason: str) -> None:
    kind = type(value)
    if kind is Count:
        fix(uncounted(value), reason)
    elif issubclass(kind, te.Tensor):
        for extent in shape_of(value):
            fix(extent, reason)
    elif issubclass(kind, (tuple, list, tvm_ffi.Array)):
        for item in value:
            _fix(item, reason)
    elif issubclass(kind, tvm_ffi.Object):
        fix_within(value, reason)
