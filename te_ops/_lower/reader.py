"""Reads the body of one TE stage into our expressions, and checks its indices."""

import math
import operator
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from te_ops._dtypes import FLOAT8, SIGNED
from te_ops._errors import BadType, BadValue, Unsupported
from te_ops._frontend import limits, markers
from te_ops._frontend.extents import (
    fix_within,
    holds,
    is_root,
    is_run_time_constant,
    size_of,
    unrounded,
)
from te_ops._frontend.values import refuse_float8
from te_ops._ir import expr
from te_ops._ir.expr import FALSE, TRUE, Node
from te_ops._ir.index import Index
from te_ops._ir.index_reader import BINARY, IndexReader
from te_ops._spec import ITEMSIZE, is_float
from te_ops._symbolic.size import assume_nonnegative, is_nonnegative

#: Gives an element of a tensor. Its indices are in range wherever the mask holds.
Fetch = Callable[[Any, Sequence[Index | Node], Node], Node]
#: Yields each (operand, guard) that it needs, is sent its value, and returns the result.
Reading = Generator[tuple[Any, Node], Node, Node]

_LOGICAL = {
    tirx.And: operator.and_,
    tirx.BitwiseAnd: operator.and_,
    tirx.Or: operator.or_,
    tirx.BitwiseOr: operator.or_,
}
# Each comparison, of two values and of the difference of two indices.
_COMPARISONS: dict[type, tuple[Callable[[Node, Node], Node], Callable[[Index], Node]]] = {
    tirx.LT: (operator.lt, lambda d: ~expr.nonneg(d)),
    tirx.LE: (operator.le, lambda d: expr.nonneg(d * -1)),
    tirx.GT: (operator.gt, lambda d: expr.nonneg(d - 1)),
    tirx.GE: (operator.ge, expr.nonneg),
    tirx.EQ: (Node.equals, lambda d: expr.nonneg(d) & expr.nonneg(d * -1)),
    tirx.NE: (lambda a, b: ~a.equals(b), lambda d: expr.nonneg(d - 1) | ~expr.nonneg(d)),
}
_FLOAT_FUNCTIONS = {
    *("fabs", "floor", "ceil", "trunc", "round", "nearbyint", "sqrt", "rsqrt", "copysign"),
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "sigmoid", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot", "fmod", "fma", "fmuladd"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}


class Unreadable(Exception):
    """The stage uses something that our expressions lack, so TVM must lower it."""


def dtype_of(value: Any) -> str:
    dtype = str(value.ty.dtype)
    if dtype not in ITEMSIZE:
        raise Unreadable(f"it computes in {dtype}")
    return dtype


def refuse_small_floats(op: Any) -> None:
    """Refuse float8 or less in a stage left to TVM, which would drop a cast to it."""
    dtypes = [t.dtype for t in (*op.input_tensors, *map(op.output, range(op.num_outputs)))]
    tvm_ffi.structural_walk(op.body, ((tirx.Cast, ir.Call), lambda e: dtypes.append(e.ty)))
    for dtype in map(str, dtypes):
        if dtype in FLOAT8:
            raise Unsupported(
                f"stage {op.name!r} is left to TVM, which cannot compute in {dtype}; "
                "cast to float32 before it, and back after it"
            )
        if re.match(r"float[468]_", dtype):
            raise Unsupported(
                f"stage {op.name!r} casts to {dtype}, and of the floats of under 16 bits only "
                f"{', '.join(FLOAT8)} are supported; round to its grid with topi.round and a scale"
            )


class Reader:
    """Reads expressions of one stage. A `guard` is the condition under which a value is used."""

    def __init__(self, stage: str, fetch: Fetch) -> None:
        self.indices = IndexReader()
        self.variables: dict[Any, Node] = {}
        #: True at the points where an index that could not be proved is out of bounds.
        self.fault = FALSE
        self._stage = stage
        self._fetch = fetch
        self._values: dict[tuple[Any, Node], Node] = {}

    def value(self, e: Any, guard: Node = TRUE) -> Node:
        """The node for a TE expression. The stack is explicit, since Python's is too short."""
        stack = [self._memoised(e, guard)]
        result: Any = None
        while stack:
            try:
                stack.append(self._memoised(*stack[-1].send(result)))
                result = None
            except StopIteration as finished:
                stack.pop()
                result = finished.value
            if len(stack) > limits.MAX_NESTING:
                found = f"an expression in stage {self._stage!r} that is nested deeper"
                raise limits.too_large(found, limits.MAX_NESTING)
        return result

    def _memoised(self, e: Any, guard: Node) -> Reading:
        # Constants are not memoised: to TVM, the zeros of all dtypes are one key.
        if type(e) in (tirx.IntImm, tirx.FloatImm):
            return expr.const(e.value, dtype_of(e))
        if (e, guard) not in self._values:
            self._values[e, guard] = yield from self._read_value(e, guard)
        return self._values[e, guard]

    def _read_value(self, e: Any, guard: Node) -> Reading:
        kind, dtype = type(e), dtype_of(e)
        if _branches(e):
            return (yield from self._read_select(e, guard))
        if kind is ir.Call:
            return (yield from self._read_call(e, guard))
        if kind is tirx.Cast:
            self._check_range(e.value, dtype)
            source = unrounded(e.value)
            if dtype != "float32" and is_root(source):
                fix_within(source, f"its root is wanted in {dtype}")
            return expr.cast((yield source, guard), dtype)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return ~(yield e.a, guard)
        if kind in BINARY or kind in _COMPARISONS:
            refuse_float8(f"stage {self._stage!r}", dtype_of(e.a))
        if kind in BINARY:
            value = expr.apply(BINARY[kind], (yield e.a, guard), (yield e.b, guard))
            # For fixed extents this product is a constant, which no multiply-add takes in.
            is_rounded = kind is tirx.Mul and is_float(dtype) and is_run_time_constant(e)
            return expr.apply("exact", value) if is_rounded else value
        if kind in _LOGICAL:
            return _LOGICAL[kind]((yield e.a, guard), (yield e.b, guard))
        if kind in _COMPARISONS:
            of_values, of_difference = _COMPARISONS[kind]
            if (a := self.indices.read(e.a)) and (b := self.indices.read(e.b)):
                return of_difference(a - b)
            return of_values((yield e.a, guard), (yield e.b, guard))
        if kind is tirx.Let:
            self.variables[e.var] = yield e.value, guard
            return (yield e.body, guard)
        if kind is not ir.Var:
            raise Unreadable(f"it contains {kind.__name__}")
        if e in self.indices.axes:
            return expr.cast(expr.index_value(self.indices.axes[e]), dtype)
        if (size := size_of(e)) is not None:
            return expr.index_value(Index((), size))
        if e not in self.variables:
            raise BadValue(
                f"stage {self._stage!r} uses the variable {e.name!r}, which has no value"
            )
        return self.variables[e]

    def _check_range(self, e: Any, dtype: str) -> None:
        """TVM refuses to cast a fixed extent to a dtype that cannot hold it."""
        if dtype == "bool" or not is_run_time_constant(e):
            return
        if (size := size_of(unrounded(e))) is not None and not holds(dtype, size):
            raise BadValue(f"stage {self._stage!r} casts {size} to {dtype}, which cannot hold it")

    def _read_select(self, e: Any, guard: Node) -> Reading:
        """A chain of else-branches is read in a loop: a concatenation makes one for each input."""
        taken = []
        while branches := _branches(e):
            condition, then, otherwise = branches
            test = yield condition, guard
            if test is TRUE:
                e = then
                continue
            if test is not FALSE:
                taken.append((test, (yield then, guard & test)))
            e, guard = otherwise, _narrowed(guard, ~test)
        result = yield e, guard
        for test, value in reversed(taken):
            result = expr.select(test, value, result)
        return result

    def _read_call(self, call: Any, guard: Node) -> Reading:
        name, args = call.op.name.partition(".")[2], list(call.args)
        if name == "tensor_load":
            return (yield from self._read_load(args[0], args[1:], guard))
        if name == "call_pure_extern":
            name = args.pop(0).value
        if not all(map(ir.is_prim_expr, args)):
            raise Unreadable(f"it calls {name}")
        values = []
        for arg in args:
            values.append((yield arg, guard))
        if name in ("likely", markers.STOP_GRADIENT, markers.WITH_SLOPE_OF, markers.ROOT_OF_EXTENT):
            return values[0]
        if name == markers.EXACT:
            may_fuse = is_float(values[0].dtype) and values[0].dtype not in FLOAT8
            return expr.apply("exact", values[0]) if may_fuse else values[0]
        if name == markers.RANDOM:
            # As an index, the position shows the rules which elements share their work.
            index = self.indices.read(args[2])
            position = expr.index_value(index) if index else values[2]
            return expr.node("random", "float32", [*values[:2], position])
        if name == "isnan":
            return expr.isnan(values[0])
        if name == "reinterpret" and "bool" not in (values[0].dtype, dtype_of(call)):
            return expr.bitcast(values[0], dtype_of(call))
        if name in _FLOAT_FUNCTIONS:
            refuse_float8(f"stage {self._stage!r}", dtype_of(call))
            if not is_float(dtype_of(call)):
                raise BadType(f"stage {self._stage!r} takes {name} of {dtype_of(call)}; cast first")
            return expr.apply(name, *(expr.cast(value, dtype_of(call)) for value in values))
        raise Unreadable(f"it calls {name}")

    def _read_load(self, tensor: Any, subscripts: Sequence[Any], guard: Node) -> Reading:
        if guard is FALSE:
            return expr.const(0, str(tensor.dtype))
        indices: list[Index | Node] = []
        mask = TRUE
        for axis, subscript in enumerate(subscripts):
            extent = _extent(tensor, axis)
            index = self.indices.read(subscript) or expr.cast((yield subscript, guard), "int64")
            indices.append(index)
            if self._proves(index, extent, TRUE):
                continue
            mask &= _inside(index, extent)
            if self._proves(index, extent, guard) or self._proves(
                index, extent, guard, assume_nonnegative
            ):
                continue
            if guard is TRUE and isinstance(index, Index) and not any(index.quotients()):
                raise BadValue(
                    f"stage {self._stage!r} reads positions {index.bounds[0]} to {index.bounds[1]}"
                    f" along axis {axis} of {tensor.name!r}, which has {extent}"
                )
            self.fault |= guard & ~_inside(index, extent)
        return self._fetch(tensor, indices, mask)

    def _proves(
        self,
        index: Index | Node,
        extent: int,
        guard: Node,
        holds: Callable[[int], bool] = is_nonnegative,
    ) -> bool:
        """Whether the index is in range wherever the guard holds."""
        if isinstance(index, Node):
            low, high = _value_bounds(index)
            return low >= 0 and high < math.inf and holds(extent - 1 - int(high))
        facts = [part.index for part in expr.conjuncts(guard) if part.op == "nonneg"]
        facts += self.indices.facts
        return index.within(extent) or (
            holds(index.lower_bound(facts)) and holds((index * -1).lower_bound(facts) + extent - 1)
        )


def _extent(tensor: Any, axis: int) -> int:
    """It has passed `spec_of`, since a tensor is lowered before its readers."""
    extent = size_of(tensor.shape[axis])
    assert extent is not None
    return extent


def _branches(e: Any) -> tuple[Any, ...]:
    """The condition and the two values of a choice; nothing for any other expression."""
    if type(e) is tirx.Select:
        return e.condition, e.true_value, e.false_value
    return tuple(e.args) if type(e) is ir.Call and e.op.name == "prim.if_then_else" else ()


def _narrowed(guard: Node, test: Node) -> Node:
    """Both conditions. `i < 3` replaces `i < 6`, or a long concatenation would pile them up."""
    rest, last = guard.args if guard.op == "and" else (TRUE, guard)
    if last.op == test.op == "nonneg" and not (slack := last.index - test.index).terms:
        if is_nonnegative(-slack.constant):
            return rest & last
        if is_nonnegative(slack.constant):
            return rest & test
    return guard & test


def _inside(index: Index | Node, extent: int) -> Node:
    if isinstance(index, Node):
        return (index >= 0) & (index < expr.index_value(Index((), extent)))
    return expr.nonneg(index) & ~expr.nonneg(index - extent)


def _value_bounds(root: Node) -> tuple[float, float]:
    """Bounds of an integer that is clamped or wrapped, as `topi.take` does it."""
    bounds: dict[Node, tuple[float, float]] = {}
    for node in expr.walk([root], enter=lambda node: node.op in ("cast", "min", "max")):
        bounds[node] = -math.inf, math.inf
        if node.op == "const":
            bounds[node] = node.attr, node.attr
        elif node.op == "cast" and node.dtype == "int64" and node.args[0].dtype in SIGNED:
            bounds[node] = bounds[node.args[0]]
        elif node.op in ("min", "max"):
            pick = min if node.op == "min" else max
            lows, highs = zip(*(bounds[arg] for arg in node.args), strict=True)
            bounds[node] = pick(lows), pick(highs)
        elif node.op == "floormod" and node.args[1].op == "const" and node.args[1].attr > 0:
            bounds[node] = 0, node.args[1].attr - 1
    return bounds[root]
