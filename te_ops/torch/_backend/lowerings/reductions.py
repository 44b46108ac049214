"""Sums, products, extrema, moments, vector norms and scans."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.lazy_tvm import te, tirx
from te_ops._frontend.values import const, dtype_of, shape_of
from te_ops._spec import is_float
from te_ops._symbolic.size import is_nonnegative
from te_ops.lang import topi
from te_ops.torch._backend.lowerings.scalar import Scalar, number, where
from te_ops.torch._backend.lowerings.stages import (
    axes_of,
    cast,
    elementwise,
    reduce,
    reshape,
    widen,
)
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, decomposes, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def total(x: Tensor, axes: Sequence[int], *, keepdim: bool = True) -> Tensor:
    return reduce(te.sum, widen(x), axes, keepdim=keepdim)


def _extremum(name: str, x: Tensor, axes: Sequence[int], *, keepdim: bool = True) -> Tensor:
    """`name` is "max" or "min". TVM has neither for bool."""
    reducer = getattr(te, name)
    if dtype_of(x) == "bool":
        combine = tirx.Or if name == "max" else tirx.And
        reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda _: const(name == "min"), name)
    return reduce(reducer, x, axes, keepdim=keepdim)


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    return elementwise(lambda t: t / _count(x, axes), total(x, axes), name="mean")


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in two passes.

    The second also finds the first's rounding error, so equal values have exactly their mean.
    """
    x = widen(x)
    guess = average(x, axes)
    rest = elementwise(operator.sub, x, guess)
    error, square = average(rest, axes), average(elementwise(lambda d: d * d, rest), axes)
    mean = elementwise(lambda m, e: where(e.equals(e), m + e, m), guess, error)
    return mean, elementwise(lambda s, e: (s - e * e).maximum(0), square, error)


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(shape_of(x)[axis] for axis in axes)


def _reduces(*ops: Any, unless: Any = None) -> Any:
    """Register a function `(result, x, axes, *options)` whose results keep every axis."""

    def register(function: Any) -> Any:
        @lowers(*ops, kind=Kind.REDUCTION, unless=unless)
        def lowering(out: Any, x: Tensor, dim: Any = None, keepdim: Any = None, **more: Any) -> Any:
            results = function(out, x, axes_of(x, dim), **more)
            if isinstance(out, Result):
                return reshape(results, out.shape)
            return [reshape(y, result.shape) for y, result in zip(results, out, strict=True)]

        return function

    return register


def _unless_integers(out: Any, x: torch.Tensor, *_: Any, **__: Any) -> str | None:
    return None if x.is_floating_point() else "it is not defined for integers"


@_reduces(aten.sum.default, aten.sum.dim_IntList)
def _sum(out: Result, x: Tensor, axes: list[int]) -> Tensor:
    x = cast(x, out.dtype)
    return _extremum("max", x, axes) if out.dtype == "bool" else total(x, axes)


@_reduces(aten.mean.default, aten.mean.dim)
def _mean(out: Result, x: Tensor, axes: list[int]) -> Tensor:
    return average(cast(x, out.dtype), axes)


@_reduces(aten.prod.default, aten.prod.dim_int)
def _prod(out: Result, x: Tensor, axes: list[int]) -> Tensor:
    product = te.comm_reducer(lambda a, b: a * b, lambda dtype: const(1, dtype), "prod")
    x = widen(cast(x, out.dtype))
    return _extremum("min", x, axes) if out.dtype == "bool" else reduce(product, x, axes)


_reduces(aten.amax.default, aten.max.default)(lambda out, x, axes: _extremum("max", x, axes))
_reduces(aten.amin.default, aten.min.default)(lambda out, x, axes: _extremum("min", x, axes))


@lowers(aten.aminmax.default, kind=Kind.REDUCTION)
def _aminmax(out: Any, x: Tensor, *, dim: int | None, keepdim: bool) -> Any:
    return [_extremum(name, x, axes_of(x, dim), keepdim=keepdim) for name in ("min", "max")]


def _truth(name: str, out: Result, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Here alone an empty `dim` means no axis."""
    axes = [] if dim in ([], ()) else axes_of(x, dim)
    return _extremum(name, cast(x, "bool"), axes, keepdim=keepdim)


for _op, _name in ((aten.any, "max"), (aten.all, "min")):
    lowers(_op.default, _op.dim, _op.dims, kind=Kind.REDUCTION)(functools.partial(_truth, _name))


def _winner(beats: Any, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """The value that beats the rest, and its first position among them. NaN beats every number."""
    x = cast(x, "uint8") if dtype_of(x) == "bool" else widen(x)
    shape, zero = shape_of(x), const(0, "int64")
    if not axes:
        return x, te.compute((), lambda: zero)
    # Positions as narrow as the values fill a vector's lanes.
    index = "int32" if is_nonnegative(2**31 - 1 - _count(x, axes)) else "int64"
    inner = {a: te.reduce_axis((zero, const(shape[a], "int64")), "k") for a in axes}
    position = functools.reduce(lambda p, a: p * const(shape[a], "int64") + inner[a], axes, zero)

    def combine(left: Any, right: Any) -> Any:
        i, a, j, b = map(Scalar, (*left, *right))
        first = beats(a, b) | (a.equals(b) & (i < j))
        return where(first, i, j).expr, where(beats(a, b), a, b).expr

    def identity(_: Any, dtype: Any) -> Any:
        return const(-1, index), (te.min_value if beats is operator.gt else te.max_value)(dtype)

    def element(*at: Any) -> Any:
        pair = position.astype(index), x(*(inner.get(a, i) for a, i in enumerate(at)))
        return te.comm_reducer(combine, identity, "winner")(pair, axis=[*inner.values()])

    kept = [const(1 if a in axes else n, "int64") for a, n in enumerate(shape)]
    return tuple(te.compute(kept, element, "winner"))[::-1]


def _unless_bool(out: Result, x: torch.Tensor, *_: Any) -> str | None:
    return "it is not defined for bool" if x.dtype is torch.bool else None


_reduces(aten.max.dim)(lambda out, *operands: _winner(operator.gt, *operands))
_reduces(aten.min.dim)(lambda out, *operands: _winner(operator.lt, *operands))
_reduces(aten.argmax.default, unless=_unless_bool)(lambda _, *xs: _winner(operator.gt, *xs)[1])
_reduces(aten.argmin.default, unless=_unless_bool)(lambda _, *xs: _winner(operator.lt, *xs)[1])


@_reduces(aten.var_mean.correction, unless=_unless_integers)
def _var_mean(out: Any, x: Tensor, axes: list[int], *, correction: Any) -> tuple[Tensor, Tensor]:
    mean, variance = moments(x, axes)
    count = number(_count(x, axes), "float64")
    factor = count / (count - (1 if correction is None else correction)).maximum(0)
    return elementwise(lambda v: v * factor.to(v.dtype), variance), mean


@_reduces(aten.std_mean.correction, unless=_unless_integers)
def _std_mean(*operands: Any, correction: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*operands, correction=correction)
    return elementwise(lambda v: v.call("sqrt"), variance), mean


_reduces(aten.var.correction, unless=_unless_integers)(lambda *xs, **kw: _var_mean(*xs, **kw)[0])
_reduces(aten.std.correction, unless=_unless_integers)(lambda *xs, **kw: _std_mean(*xs, **kw)[0])


@lowers(aten.linalg_vector_norm.default, kind=Kind.REDUCTION, unless=_unless_integers)
def _vector_norm(out: Result, x: Tensor, order: float, dim: Any, keepdim: bool) -> Tensor:
    x, axes = widen(cast(x, out.dtype)), axes_of(x, dim)

    def over(reducer: Any, term: Any) -> Tensor:
        return reduce(reducer, elementwise(term, x), axes, keepdim=keepdim)

    if order == 0:
        return over(te.sum, lambda v: v.differs(0).to(v.dtype))
    if order in (1, math.inf, -math.inf) or _count(x, axes) == 1:
        reducer = {math.inf: te.max, -math.inf: te.min}.get(order, te.sum)
        return over(reducer, lambda v: v.call("fabs"))
    if order == 2:
        return elementwise(lambda s: s.call("sqrt"), over(te.sum, lambda v: v * v))
    powers = over(te.sum, lambda v: v.call("fabs").call("pow", order))
    return elementwise(lambda s: s.call("pow", 1 / order), powers)


@decomposes(aten._foreach_norm.Scalar)
def _foreach_norm(tensors: Sequence[torch.Tensor], order: float = 2, dtype: Any = None) -> Any:
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


def _unless_no_axes(out: Result, x: Any, dim: Sequence[int], keepdim: bool) -> str | None:
    return None if dim else "it names no axis"


@_reduces(aten.logsumexp.default, unless=_unless_no_axes)
def _logsumexp(out: Result, x: Tensor, axes: list[int]) -> Tensor:
    x = widen(cast(x, out.dtype))
    # inf − inf would be NaN.
    peak = elementwise(lambda m: where(m.call("fabs") < math.inf, m, 0.0), reduce(te.max, x, axes))
    sums = total(elementwise(lambda v, top: (v - top).call("exp"), x, peak), axes)
    return elementwise(lambda s, top: s.call("log") + top, sums, peak)


@lowers(aten.cumsum.default, kind=Kind.REDUCTION)
def _cumsum(out: Result, x: Tensor, dim: int) -> Tensor:
    return topi.cumsum(cast(x, out.dtype), dim % x.ndim) if x.ndim else x


def _unless_floats(out: Result, *_: Any) -> str | None:
    reason = "regrouped, its factors could overflow where PyTorch's do not"
    return reason if is_float(out.dtype) else None


@lowers(aten.cumprod.default, kind=Kind.REDUCTION, unless=_unless_floats)
def _cumprod(out: Result, x: Tensor, dim: int) -> Tensor:
    return topi.cumprod(cast(x, out.dtype), dim % x.ndim) if x.ndim else x
