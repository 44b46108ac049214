"""Makes a lowering of a formula, by PyTorch's rules for the dtypes of a pointwise op's operands."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from te_ops._dtypes import DTYPES, FLOAT8, INTEGERS, SIGNED
from te_ops._spec import is_float
from te_ops.torch._backend.lowerings.scalar import Scalar, number, opmath
from te_ops.torch._backend.lowerings.stages import elementwise
from te_ops.torch._backend.lowerings.table import Result, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: The dtypes in which an op may compute. PyTorch has few kernels for the wider unsigned ones.
FLOATS = frozenset(name for name in DTYPES if is_float(name) and name not in FLOAT8)
WHOLE = frozenset({*SIGNED, "uint8"})
BITS = WHOLE | {"bool"}
REALS = FLOATS | WHOLE
ALL = FLOATS | BITS

#: Up to so many calls of libm cost less than ending a region to call PyTorch.
_FEW = 256


class Promotion(enum.Enum):
    """The dtype that the operands are cast to. From there 16 bits are widened to float32."""

    #: The result's, which may be a float though they are integers.
    RESULT = enum.auto()
    #: The one that they have in common, as in a comparison.
    COMMON = enum.auto()


class Numbers(enum.Enum):
    """What becomes of the Python numbers among the positional arguments."""

    #: They are cast like the tensors, and wrap or overflow as those would.
    OPERANDS = enum.auto()
    #: The same, but PyTorch raises an error for one that does not fit.
    BOUNDS = enum.auto()
    #: The formula gets them as they are, like keywords. So a slope is not rounded to 16 bits.
    PARAMETERS = enum.auto()


def pointwise(
    ops: Any,
    formula: Callable[..., Scalar],
    takes: frozenset[str] = ALL,
    *,
    promotion: Promotion = Promotion.RESULT,
    numbers: Numbers = Numbers.OPERANDS,
    libm: Iterable[str] = (),
    unless: Callable[..., str | None] | None = None,
) -> None:
    """A row of the table, for an op or a list of ops. The formula's value is rounded once.

    `libm` names the results' dtypes for which a CPU computes it an element at a time.
    """
    ops = ops if isinstance(ops, list) else [ops]

    def operands(args: tuple[Any, ...]) -> list[Any]:
        return [x for x in args if has_dtype(x) or numbers is not Numbers.PARAMETERS]

    def why_not(out: Result, *args: Any, **options: Any) -> str | None:
        checked = () if numbers is Numbers.OPERANDS else args
        return (
            why_not_dtypes(takes, *operands(args))
            or why_not_numbers(out.dtype, *checked, *options.values())
            or (why_not_libm(out) if out.dtype in libm else None)
            or (unless(out, *args, **options) if unless else None)
        )

    @lowers(*ops, unless=why_not)
    def lowering(out: Result, *args: Any, **options: Any) -> Tensor:
        dtype = common_dtype(*operands(args)) if promotion is Promotion.COMMON else out.dtype

        def convert(x: Any) -> Any:
            is_raw = x is None or (numbers is Numbers.PARAMETERS and not isinstance(x, Scalar))
            return x if is_raw else promoted(x, dtype)

        def element(*values: Any) -> Scalar:
            return formula(*map(convert, values), **options).to(out.dtype)

        return elementwise(element, *args, name=ops[0].__name__.partition(".")[0])


def as_dtype(x: Any, dtype: str) -> Scalar:
    """An element or a number."""
    return x.to(dtype) if isinstance(x, Scalar) else number(x, dtype)


def promoted(x: Any, dtype: str) -> Scalar:
    """Rounded to the dtype, and then as PyTorch computes with it."""
    return as_dtype(x, dtype).to(opmath(dtype))


def has_dtype(x: Any) -> bool:
    """Whether it is a tensor, TE's or a fake one."""
    return hasattr(x, "ndim")


def dtype_of(x: Any) -> str:
    """Of a tensor, or of a number among no tensors."""
    if has_dtype(x):
        return str(x.dtype).removeprefix("torch.")
    return {bool: "bool", float: "float32"}.get(type(x), "int64")


def common_dtype(*operands: Any) -> str:
    """`torch.result_type`: 0-d tensors, and then numbers, count only if of a higher category."""
    ranks: dict[int, list[str]] = {}
    for x in operands:
        if x is not None:
            ranks.setdefault(int(not x.ndim) if has_dtype(x) else 2, []).append(dtype_of(x))
    return max((functools.reduce(_promote, ranks[rank]) for rank in sorted(ranks)), key=_category)


def _category(dtype: str) -> int:
    return 2 if is_float(dtype) else int(dtype != "bool")


@functools.cache
def _promote(first: str, second: str) -> str:
    dtype = torch.promote_types(getattr(torch, first), getattr(torch, second))
    return str(dtype).removeprefix("torch.")


def why_not_dtypes(takes: frozenset[str], *operands: Any) -> str | None:
    tensors = [dtype_of(x) for x in operands if has_dtype(x)]
    for dtype in tensors:
        if dtype not in ALL | takes:
            return f"it computes in {dtype}"
    if (dtype := common_dtype(*operands)) not in takes:
        return f"it computes in {dtype}"
    if is_float(dtype) and dtype not in tensors and torch.get_default_dtype() != torch.float32:
        return "its precision depends on the default dtype"
    return None


def why_not_numbers(dtype: str, *values: Any) -> str | None:
    """Where PyTorch may raise an error for a number that the dtype cannot hold."""
    return None if all(_fits(x, dtype) for x in values) else f"a number may not fit {dtype}"


def _fits(x: Any, dtype: str) -> bool:
    if isinstance(x, torch.SymInt):
        return dtype == "bfloat16" or DTYPES[dtype].itemsize >= 4
    if not isinstance(x, int | float) or dtype == "bool":
        return True
    if dtype in INTEGERS:
        limits = torch.iinfo(getattr(torch, dtype))
        return limits.min <= x <= limits.max
    return not DTYPES[dtype].largest < abs(x) < math.inf


def why_not_libm(out: Result) -> str | None:
    if out.device == "cpu" and math.prod(out.shape) > _FEW:
        return f"PyTorch vectorises it in {out.dtype}, and te-ops would call libm for each element"
    return None
