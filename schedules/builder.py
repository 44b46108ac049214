"""Helpers for building TIR, shared by the rules of both targets."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from tvm import ir, tirx
from tvm_ffi import Array

from te_ops._ir.index import Index
from te_ops._spec import is_float
from te_ops._symbolic import size as sizes

# Only TIR's node constructors are used in this package: its operators fold floats unsafely.

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "mod": tirx.Mod,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "and": tirx.BitwiseAnd,
    "or": tirx.BitwiseOr,
    "xor": tirx.BitwiseXor,
    "not": tirx.BitwiseNot,
    "shl": tirx.LShift,
    "shr": tirx.RShift,
    "select": tirx.Select,
}


@lru_cache(maxsize=4096)
def integer(value: int, dtype: str = "int64") -> Any:
    return tirx.IntImm(dtype, value)


def constant(value: float, dtype: str) -> Any:
    if is_float(dtype):
        return tirx.FloatImm(dtype, value)
    if value >= 2**63:
        return tirx.Cast(dtype, integer(int(value) - 2**64))
    return integer(int(value), dtype)


@lru_cache(maxsize=4096)
def integers(values: tuple[int, ...], dtype: str) -> Any:
    return shuffle([integer(value, dtype) for value in values], range(len(values)))


def shuffle(vectors: Sequence[Any], picks: Sequence[int]) -> Any:
    # TIR refuses a result that is wider than its sources, so they are repeated.
    lanes = sum(vector.ty.dtype.lanes for vector in vectors)
    vectors = list(vectors) * math.ceil(len(picks) / lanes)
    return tirx.Shuffle(vectors, _lane_numbers(tuple(picks)))


@lru_cache(maxsize=1024)
def _lane_numbers(picks: tuple[int, ...]) -> Any:
    return Array([integer(pick, "int32") for pick in picks])


def typed(dtype: str, width: int) -> str:
    return f"{dtype}x{width}" if width > 1 else dtype


def pointer(address: Any, dtype: str) -> Any:
    return ir.Call("tirx.reinterpret", [address], ret_ty=ir.PointerType(ir.PrimType(dtype)))


def as_integer(address: Any) -> Any:
    return ir.Call("tirx.reinterpret", [address], ret_ty="int64")


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(integer(0, "int32"))


def floor_divide(
    value: Any,
    dividend: Index,
    divisor: int,
    width: int = 1,
    size: Callable[[int, str], Any] = integer,
) -> Any:
    """Floor division, as a cheaper unsigned division of a dividend shifted above zero.

    `size` gives a size as TIR, in a dtype.
    """
    dtype = str(value.ty.dtype)

    def spread(number: int) -> Any:
        scalar = size(number, dtype.partition("x")[0])
        return tirx.Broadcast(scalar, width) if width > 1 else scalar

    lift = sizes.maximum(0, -sizes.floor_divide(dividend.bounds[0], divisor))
    lifted = tirx.Cast(f"u{dtype}", tirx.Add(value, spread(lift * divisor)))
    quotient = tirx.Div(lifted, tirx.Cast(f"u{dtype}", spread(divisor)))
    return tirx.Sub(tirx.Cast(dtype, quotient), spread(lift))


def digits(number: Index, extents: Sequence[int]) -> list[Index]:
    """Unflatten a number into an index for each of several loops, the last fastest."""
    positions = []
    for extent in reversed(extents[1:]):
        positions.append(number % extent)
        number //= extent
    return [number, *reversed(positions)] if extents else []
