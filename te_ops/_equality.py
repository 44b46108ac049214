"""Makes `==` and `!=` on tensors compare elements, while an op's function runs.

TE answers `x == 1` with Python's False, so `dy * (x == 1)` would silently be all zeros, and an
attribute that lacks its `*` would silently take the wrong branch.
"""

import dis
import numbers
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from tvm import ir, te, topi

from te_ops import _scope
from te_ops._definition import star_hint
from te_ops._errors import BadType


def _is_operator_in_op(frame: FrameType) -> bool:
    """Lookups in lists and dictionaries, and TVM's own code, still ask about identity."""
    is_operator = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "COMPARE_OP"
    return is_operator and _scope.package_of(frame) != "tvm"


def _overload(original: Callable[..., Any], compare: Callable[..., Any]) -> Callable[..., Any]:
    def method(tensor: te.Tensor, other: Any) -> Any:
        scalars = _scope.scalars.get()
        if scalars is None or not _is_operator_in_op(sys._getframe(1)):
            return original(tensor, other)
        if tensor.op in scalars and isinstance(other, int | float | str):
            name = scalars[tensor.op]
            raise BadType(
                f"`{name}` is a tensor, whose value is not known while tracing; compare it with "
                f"topi.equal, or {star_hint(name)}"
            )
        if isinstance(other, te.Tensor | numbers.Real) or ir.is_prim_expr(other):
            return compare(tensor, other)
        return original(tensor, other)

    return method


te.Tensor.__eq__ = _overload(te.Tensor.__eq__, topi.equal)
te.Tensor.__ne__ = _overload(te.Tensor.__ne__, topi.not_equal)
