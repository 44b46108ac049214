"""The arithmetic and bitwise operators.

Where TE has the operator, the result keeps TE's dtype. The others promote as NumPy does.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from te_ops._dtypes import SIGNED, UNSIGNED
from te_ops._errors import BadType, BadValue
from te_ops._frontend import markers
from te_ops._frontend.extents import fixed, is_run_time_constant
from te_ops._frontend.intrinsics import mark
from te_ops._frontend.syntax import flooring
from te_ops._frontend.syntax.operands import (
    FLOATS,
    Expr,
    call,
    cast,
    check_computable,
    elementwise,
    is_constant,
    is_number,
    is_real,
    known,
    operand,
    operand_beside,
    resolved,
)
from te_ops._frontend.values import dtype_of, ratio, working_dtype
from te_ops._spec import ITEMSIZE, is_float
from te_ops._symbolic.size import Size, are_constant, fix

Binary = Callable[[Any, Any], Any]

#: TVM walks a product as a tree, so a longer one needs names for its squares.
_LONGEST_PRODUCT = 16
#: Up to this, no root lies so near halfway between two float32s that its last digits matter.
LARGEST_RADICAND = 2**23
#: For `operand_beside`.
_BESIDE_A_COUNT = {
    **dict.fromkeys(("add", "sub", "mul", "truediv"), (*FLOATS, "int64")),
    **dict.fromkeys(("floordiv", "mod"), ("int64",)),
}


def promoted(a: Any, b: Any) -> str:
    """NumPy's dtype for two operands, except that integers do not widen a float, as in PyTorch."""
    dtypes = {dtype_of(value) for value in (a, b) if not is_number(value)}
    if is_real(a) or is_real(b):
        floats = set(filter(is_float, dtypes))
        return floats.pop() if len(floats) == 1 else working_dtype(max(floats, default=""))
    if dtypes == {"bool"} and int in (type(a), type(b)):
        return "int64"
    dtype = np.result_type(*dtypes).name
    if is_float(dtype):
        raise BadType(f"no integer holds both {' and '.join(sorted(dtypes))}; cast one with astype")
    return dtype


def _on_operands(name: str, function: Binary) -> Binary:
    dtypes = _BESIDE_A_COUNT.get(name, ())

    def apply(left: Any, right: Any) -> Any:
        a, b = operand_beside(left, right, dtypes), operand_beside(right, left, dtypes)
        if a is None or b is None:
            return NotImplemented
        check_computable("an operator", a, b)
        return function(a, b)

    return apply


def _as_te_does(stock: Binary, a: Any, b: Any) -> Any:
    # TE passes a Python float through a float32 constant, which refuses a large one.
    if (is_real(a) or is_real(b)) and promoted(a, b) == "float64":
        a, b = (cast(v, "float64") if is_number(v) else v for v in (a, b))
    return stock(a, b)


def _scaling(stock: Binary, node: Binary, a: Any, b: Any) -> Any:
    """`*` or `/`. TE folds `x * 0` and `0 / x`, which loses NaNs and signs, and refuses `x / 0`."""
    has_zero = any(is_number(value) and value == 0 for value in (known(a), known(b)))
    if not has_zero or not (is_real(a) or is_real(b)):
        return _as_te_does(stock, a, b)
    ones = (type(v)(1) if is_number(v) else tirx.const(1, dtype_of(v)) for v in (a, b))
    dtype = dtype_of(operator.mul(*ones))
    return elementwise(stock.__name__, lambda x, y: node(cast(x, dtype), cast(y, dtype)), a, b)


def _multiply(a: Any, b: Any) -> Any:
    if all(is_number(known(value)) for value in (a, b)):
        return a * b
    return _scaling(operator.mul, tirx.Mul, a, b)


def _divide(a: Any, b: Any) -> Any:
    if _is_on_extents(a, b) and resolved(b) != 0:
        dividend, divisor = resolved(a), resolved(b)
        if are_constant(dividend, divisor):
            return _fraction(dividend / divisor)
        return ratio(dividend, divisor, "float32")
    if not (is_real(a) or is_real(b)):
        a, b = (float(v) if is_number(v) else v.astype("float32") for v in (a, b))
    return _scaling(operator.truediv, tirx.Div, a, b)


def _is_on_extents(a: Any, b: Any) -> bool:
    return all(is_number(value) or (is_constant(value) and not is_real(value)) for value in (a, b))


def _fraction(value: float) -> Expr:
    """A float32 constant that, like a Python float, keeps all its digits for a float64."""
    return tirx.FloatImm("float32", value)


def _is_integer_scalar(value: Any) -> bool:
    return not (isinstance(value, te.Tensor) or is_real(value))


def _as_numbers(name: str, function: Binary, a: Any, b: Any) -> Any:
    """Apply a function to two operands in their promoted dtype, widening booleans and halves."""
    result = promoted(a, b).replace("bool", "int8")
    typed = [dtype_of(value) for value in (a, b) if not is_number(value)]
    operands = working = result
    if is_float(result):
        working = working_dtype(result)
        if not all(map(is_float, typed)):
            # An integer may have more digits than the result.
            operands = working = "float64"

    def scalar(*values: Any) -> Expr:
        return cast(function(*(cast(cast(v, operands), working) for v in values)), result)

    return elementwise(name, scalar, a, b)


def _rounding_down(stock: Binary, node: Binary, a: Any, b: Any) -> Any:
    is_countable = all(is_number(v) or dtype_of(v) != "bool" for v in (a, b))
    if _is_integer_scalar(a) and _is_integer_scalar(b) and is_countable:
        if node in (tirx.FloorDiv, tirx.FloorMod) and is_run_time_constant(b) and not resolved(b):
            b = fixed(b)  # TVM refuses a constant 0.
        return stock(a, b)
    on_floats = flooring.remainder if node is tirx.FloorMod else flooring.quotient
    return _as_numbers(stock.__name__, on_floats if is_real(a) or is_real(b) else node, a, b)


def _power(a: Any, b: Any) -> Any:
    if is_run_time_constant(b):
        b = fixed(b)
    if _is_on_extents(a, b) and resolved(a) > 0:
        base, exponent = resolved(a), known(b)
        if isinstance(base, Size) and exponent in (1, 2) and not is_real(b) and base < 2**31:
            return cast(math.prod([base] * exponent), promoted(a, b))
        if isinstance(base, Size) and exponent in (0.5, -0.5) and base <= LARGEST_RADICAND:
            return _root(base, exponent)
        value = fix(base) ** exponent
        return _fraction(value) if isinstance(value, float) else cast(value, promoted(a, b))
    if is_real(a) or is_real(b):
        return _as_numbers("power", _float_power, a, b)
    if is_number(known(b)) and known(b) < 0:
        raise BadValue("integers have no negative powers; write the exponent as a float")
    return _as_numbers("power", _integer_power, a, b)


def _root(base: Size, exponent: float) -> Expr:
    """Square roots and quotients have the same bits on every device, which `pow` does not."""
    root = call("sqrt", cast(base, "float64"))
    value = root if exponent > 0 else tirx.Div(cast(1, "float64"), root)
    marked = mark(markers.ROOT_OF_EXTENT, value, cast(base, "int64"), cast(exponent, "float64"))
    return marked.astype("float32")


def _float_power(x: Expr, y: Expr) -> Expr:
    """x**y, with NumPy's special cases for 0.5 and -1, which vectorise."""
    exponent = y.value if isinstance(y, tirx.FloatImm) else None
    if exponent == 0.5:
        return call("sqrt", x)
    if exponent == -1:
        return tirx.Div(cast(1, dtype_of(x)), x)
    return call("pow", x, y)


def _integer_power(x: Expr, n: Expr) -> Expr:
    """x**n by squaring. A negative exponent that comes at run time truncates, as in PyTorch."""
    dtype = dtype_of(x)
    zero, one = cast(0, dtype), cast(1, dtype)
    if isinstance(n, tirx.IntImm) and n.value <= _LONGEST_PRODUCT:
        return functools.reduce(tirx.Mul, [x] * n.value) if n.value else one
    bits = n.value.bit_length() if isinstance(n, tirx.IntImm) else 8 * ITEMSIZE[dtype]
    squares = [ir.Var("square", ty=dtype) for _ in range(bits)]
    result = one
    for bit, square in enumerate(squares):
        result *= tirx.Select(((n >> cast(bit, dtype)) & one).equal(one), square, one)
    result = tirx.Select((n < zero) & ~(tirx.abs(x).equal(one)), zero, result)
    for bit, square in reversed(list(enumerate(squares))):
        result = tirx.Let(square, squares[bit - 1] * squares[bit - 1] if bit else x, result)
    return result


def _check_bits(symbol: str, *values: Any) -> None:
    if any(map(is_real, values)):
        raise BadType(
            f"`{symbol}` takes booleans and integers, got a float; a comparison beside it needs "
            "brackets, as in `(x > 0) & (x < 1)`"
        )


def _bitwise(symbol: str, stock: Binary, a: Any, b: Any) -> Any:
    _check_bits(symbol, a, b)
    if is_constant(a) and is_constant(b):  # Only then does TVM fold it, as for `if n & 1`.
        a, b = (fixed(v) if is_run_time_constant(v) else v for v in (a, b))
    if _is_integer_scalar(a) and _is_integer_scalar(b):
        return stock(a, b)
    dtype = promoted(a, b)
    return elementwise(stock.__name__, lambda x, y: stock(cast(x, dtype), cast(y, dtype)), a, b)


def _shift(symbol: str, stock: Binary, node: Binary, a: Any, b: Any) -> Any:
    _check_bits(symbol, a, b)
    return _rounding_down(stock, node, a, b)


def _negative(value: Any) -> Any:
    x = operand(value)
    dtype = dtype_of(x)
    if dtype == "bool":
        raise BadType("booleans have no `-`; write `~`, or cast with astype")
    if dtype in UNSIGNED:
        return elementwise("negative", lambda v: tirx.Sub(cast(0, dtype), v), x)
    return -x


def _absolute(value: Any) -> Any:
    x = operand(value)
    if is_real(x):
        return elementwise("abs", lambda v: call("fabs", v), x)
    return elementwise("abs", tirx.abs, x) if dtype_of(x) in SIGNED else x


def _invert(value: Any) -> Any:
    x = operand(value)
    _check_bits("~", x)
    if dtype_of(x) == "bool" and isinstance(x, tirx.IntImm):
        return cast(not x.value, "bool")
    return elementwise("invert", tirx.Not if dtype_of(x) == "bool" else operator.invert, x)


_BINARY: dict[str, Binary] = {
    "add": functools.partial(_as_te_does, operator.add),
    "sub": functools.partial(_as_te_does, operator.sub),
    "mul": _multiply,
    "truediv": _divide,
    "floordiv": functools.partial(_rounding_down, operator.floordiv, tirx.FloorDiv),
    "mod": functools.partial(_rounding_down, operator.mod, tirx.FloorMod),
    "pow": _power,
    "and": functools.partial(_bitwise, "&", operator.and_),
    "or": functools.partial(_bitwise, "|", operator.or_),
    "xor": functools.partial(_bitwise, "^", operator.xor),
    "lshift": functools.partial(_shift, "<<", operator.lshift, tirx.LShift),
    "rshift": functools.partial(_shift, ">>", operator.rshift, tirx.RShift),
}
BINARY = {name: _on_operands(name, function) for name, function in _BINARY.items()}
UNARY = {"neg": _negative, "pos": operand, "abs": _absolute, "invert": _invert}
