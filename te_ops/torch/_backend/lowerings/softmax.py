"""Softmax and its logarithm."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.lazy_tvm import te
from te_ops._spec import is_float
from te_ops.torch._backend.lowerings.functions import EXP2_SERIES, ROUNDER, polynomial, power_of_two
from te_ops.torch._backend.lowerings.norms import why_not_split, widened
from te_ops.torch._backend.lowerings.reductions import total
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import axes_of, cast, elementwise, reduce, widen
from te_ops.torch._backend.lowerings.table import (
    Kind,
    Result,
    aten,
    decomposes_unless,
    lowers,
    primitive,
)

if TYPE_CHECKING:
    from tvm.te import Tensor


def _exp(x: Scalar) -> Scalar:
    return x.call("exp")


def _exp_for_sum(x: Scalar) -> Scalar:
    """Of a float32 up to 0, for a sum of at least 1, which hides any underflow."""
    x = where(x < -80, -80, x)
    shifted = x.times_plus(1 / math.log(2), ROUNDER)
    fraction = x.times_plus(1 / math.log(2), ROUNDER - shifted)
    return polynomial(fraction, EXP2_SERIES) * power_of_two(shifted)


def _exponentials(x: Tensor, dim: int, exp: Any = _exp) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's maximum, the exponentials of what is left after taking it off, and their sum."""
    x, axes = widen(x), axes_of(x, dim)
    peak = reduce(te.max, x, axes)
    terms = elementwise(lambda v, top: exp(v - top), x, peak, name="exp")
    return peak, terms, total(terms, axes)


def _why_not(x: torch.Tensor, dim: int, half_to_float: bool) -> str | None:
    if half_to_float and (x.is_cpu or x.dtype is not torch.float16):
        return "it widens only float16, and only on CUDA"
    return why_not_split(x)


def _unless_integers(out: Result, *_: Any) -> str | None:
    return None if is_float(out.dtype) else "it is not defined for integers"


@lowers(aten._softmax.default, kind=Kind.REDUCTION, unless=lambda out, *args: _why_not(*args))
def _softmax(out: Result, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    _, terms, sums = _exponentials(x, dim)
    return elementwise(lambda term, s: term * (1 / s), terms, sums)


@lowers(aten._safe_softmax.default, kind=Kind.REDUCTION, unless=_unless_integers)
def _safe_softmax(out: Result, x: Tensor, dim: int, dtype: Any) -> Tensor:
    """A row that is all masked gives zeros."""
    return elementwise(
        lambda peak, term, s: where(peak.equals(-math.inf), 0.0, term * (1 / s)),
        *_exponentials(cast(x, out.dtype), dim),
    )


@lowers(aten._softmax_backward_data.default, kind=Kind.REDUCTION)
def _softmax_backward(out: Result, dy: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    dy, y = widen(dy), widen(y)
    dot = total(elementwise(operator.mul, dy, y), axes_of(y, dim))
    return elementwise(lambda g, p, d: p * (g - d), dy, y, dot)


@primitive("softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor)")
def statistics(x: torch.Tensor, dim: int) -> Any:
    """The two terms of logsumexp. Added up, a large maximum would swallow the other."""
    peak = widened(x).amax(dim, keepdim=True)
    return peak, (x - peak).exp().sum(dim, keepdim=True).log()


@lowers(statistics, kind=Kind.REDUCTION)
def _statistics(out: Any, x: Tensor, dim: int) -> Any:
    is_cheaper = out[0].device == "cpu" and out[0].dtype == "float32"
    peak, _, sums = _exponentials(x, dim, _exp_for_sum if is_cheaper else _exp)
    return peak, elementwise(lambda s: s.call("log"), sums)


@primitive(
    "shift_logits(Tensor x, Tensor peak, Tensor log_sum) -> Tensor",
    fake=lambda x, *_: x.new_empty(x.shape),
)
def shift_logits(x: torch.Tensor, peak: torch.Tensor, log_sum: torch.Tensor) -> torch.Tensor:
    return ((x - peak) - log_sum).to(x.dtype).contiguous()


@lowers(shift_logits)
def _shift_logits(out: Result, x: Tensor, peak: Tensor, log_sum: Tensor) -> Tensor:
    return elementwise(lambda v, top, rest: (v - top) - rest, widen(x), peak, log_sum)


@decomposes_unless(aten._log_softmax.default, _why_not)
def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """In two nodes, so that cross-entropy can save the logits and store nothing of their size."""
    x = widened(x) if half_to_float else x
    return shift_logits(x, *statistics(x, dim))


@lowers(aten._log_softmax_backward_data.default, kind=Kind.REDUCTION)
def _log_softmax_backward(out: Result, dy: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    dy, y = widen(dy), widen(y)
    sums = total(dy, axes_of(y, dim))
    return elementwise(lambda g, log_p, s: g - log_p.call("exp") * s, dy, y, sums)
