"""Layer, RMS and group norm.

Forward is a node for the statistics and a pointwise node, which backward can compute again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.values import shape_of
from te_ops._torch_internals.backend import suggested_memory_format
from te_ops.torch._backend.lowerings.reductions import average, moments, total
from te_ops.torch._backend.lowerings.scalar import Scalar
from te_ops.torch._backend.lowerings.stages import elementwise, reshape, widen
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

_HALVES = torch.float16, torch.bfloat16


def widened(x: Any) -> Any:
    """A PyTorch tensor, if there is one, in the dtype of its arithmetic."""
    return x.float() if x is not None and x.dtype in _HALVES else x


def empty_statistics(x: torch.Tensor, shape: Sequence[int]) -> tuple[torch.Tensor, ...]:
    """Two of them, for a primitive's fake results."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)


def why_not_split(x: torch.Tensor, *parameters: Any, shape: Sequence[int] = ()) -> str | None:
    """Why PyTorch must run the op whole, if only to raise its own error."""
    given = [p for p in parameters if p is not None]
    allowed = [{x.dtype}, {torch.float32}] if x.dtype in _HALVES else [{x.dtype}]
    if not (x.is_cpu or (x.is_cuda and not torch.version.hip)):
        return f"te-ops has no kernels for {x.device.type}"
    if x.dtype not in (*_HALVES, torch.float32, torch.float64):
        return f"it is not defined for {x.dtype}"
    if any(isinstance(n, int) and n == 0 for n in x.shape):
        return "a tensor has no elements"
    if given and {p.dtype for p in given} not in allowed:
        return "its parameters have unusual dtypes"
    if any(tuple(p.shape) != tuple(shape) for p in given):
        return "its parameters have unusual shapes"
    return None


def saved(statistic: torch.Tensor, x: torch.Tensor, *parameters: Any) -> torch.Tensor:
    """On the CPU, eager rounds its statistics to the dtype of the parameters, or else of x."""
    model = next((p for p in parameters if p is not None), x)
    return statistic.to(model.dtype) if x.is_cpu else statistic


@primitive(
    "norm_statistics(Tensor x, int rank, float eps) -> (Tensor, Tensor)",
    fake=lambda x, rank, eps: empty_statistics(x, [*x.shape[:-rank], *[1] * rank]),
)
def statistics(x: torch.Tensor, rank: int, eps: float) -> Any:
    """The mean and the inverse deviation over the last `rank` axes."""
    variance, mean = torch.var_mean(widened(x), [*range(-rank, 0)], correction=0, keepdim=True)
    return mean.contiguous(), (variance + eps).rsqrt().contiguous()


@lowers(statistics, kind=Kind.REDUCTION)
def _statistics(out: Any, x: Tensor, rank: int, eps: float) -> Any:
    mean, variance = moments(x, range(x.ndim - rank, x.ndim))
    return mean, elementwise(lambda v: (v + eps).call("rsqrt"), variance)


@primitive(
    "normalise(Tensor x, Tensor? mean, Tensor rstd, Tensor? weight, Tensor? bias) -> Tensor",
    fake=lambda x, *_: torch.empty_like(x),
)
def normalise(x: torch.Tensor, *operands: Any) -> torch.Tensor:
    return torch.empty_like(x).copy_(_affine(widened(x), *operands))


@lowers(normalise)
def _normalise(out: Result, *operands: Any) -> Tensor:
    return elementwise(_affine, *map(_widen, operands), name="normalise")


def _affine(x: Any, mean: Any, rstd: Any, weight: Any = None, bias: Any = None) -> Any:
    y = (x if mean is None else x - mean) * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _widen(x: Tensor | None) -> Any:
    return None if x is None else widen(x)


def _why_not_rows(x: torch.Tensor, shape: Sequence[int], *parameters_and_eps: Any) -> str | None:
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        return "its input does not end with the normalised shape"
    return why_not_split(x, *parameters_and_eps[:-1], shape=shape)


def _why_not_groups(x: torch.Tensor, weight: Any, bias: Any, *sizes_and_eps: Any) -> str | None:
    _, channels, _, groups, _ = sizes_and_eps
    if x.ndim < 2 or x.shape[1] != channels or channels % groups:
        return "its channels do not divide into the groups"
    return why_not_split(x, weight, bias, shape=[channels])


@decomposes_unless(aten.native_layer_norm.default, _why_not_rows)
def _layer_norm(x: torch.Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    mean, rstd = statistics(x, len(shape), eps)
    y = normalise(x, mean, rstd, weight, bias).contiguous()
    return y, saved(mean, x, weight, bias), saved(rstd, x, weight, bias)


@decomposes_unless(aten._fused_rms_norm.default, _why_not_rows)
def _rms_norm(x: torch.Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    wide = widened(x)
    square = (wide * wide).mean([*range(-len(shape), 0)], keepdim=True)
    rstd = (square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    y = normalise(x, None, rstd, weight, None)
    return y.contiguous(
        memory_format=suggested_memory_format(x) if x.is_cpu else torch.contiguous_format
    ), rstd.contiguous()


@decomposes_unless(aten.native_group_norm.default, _why_not_groups)
def _group_norm(x: torch.Tensor, weight: Any, bias: Any, *sizes_and_eps: Any) -> Any:
    batch, _, _, groups, eps = sizes_and_eps
    grouped, spread = x.unflatten(1, (groups, -1)), (groups, -1, *[1] * (x.ndim - 2))
    mean, rstd = statistics(grouped, x.ndim - 1, eps)
    parameters = (None if p is None else p.view(spread) for p in (weight, bias))
    y = normalise(grouped, mean, rstd, *parameters).flatten(1, 2)
    # Here CUDA rounds the statistics too.
    kept = (saved(s, x, weight, bias) if x.is_cpu else s.to(x.dtype) for s in (mean, rstd))
    y = y.contiguous(memory_format=suggested_memory_format(x))
    return y, *(s.view(batch, groups) for s in kept)


@lowers(aten.native_layer_norm_backward.default, kind=Kind.REDUCTION)
def _layer_norm_backward(
    out: Any, dy: Tensor, x: Tensor, shape: Any, mean: Any, rstd: Tensor, weight: Any, *_: Any
) -> Any:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    per_row = (*shape_of(x)[: len(outer)], *[1] * len(inner))
    mean, rstd = (None if s is None else reshape(widen(s), per_row) for s in (mean, rstd))
    dy, unit = widen(dy), elementwise(_affine, widen(x), mean, rstd)
    g = _times(dy, weight)
    offset = None if mean is None else average(g, inner)
    dx = elementwise(_input_gradient, g, unit, rstd, offset, average(_times(g, unit), inner))
    return dx, total(_times(dy, unit), outer, keepdim=False), total(dy, outer, keepdim=False)


@lowers(aten._fused_rms_norm_backward.default, kind=Kind.REDUCTION)
def _rms_norm_backward(out: Any, dy: Tensor, x: Tensor, shape: Any, *rest: Any) -> Any:
    return _layer_norm_backward(out, dy, x, shape, None, *rest)[:2]


@lowers(aten.native_group_norm_backward.default, kind=Kind.REDUCTION)
def _group_norm_backward(
    out: Any, dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *sizes: Any
) -> Any:
    """All four sums follow from two for each channel of each image."""
    batch, channels, *plane = shape = shape_of(x)
    groups, ones = sizes[3], [1] * len(plane)
    size = channels // groups
    dy, x = (reshape(widen(t), (batch, groups, size, *plane)) for t in (dy, x))
    mean, rstd = (reshape(widen(s), (batch, groups, 1, *ones)) for s in (mean, rstd))
    weight = None if weight is None else reshape(weight, (groups, size, *ones))
    unit, count = elementwise(_affine, x, mean, rstd), size * math.prod(plane)
    sums = [total(term, range(3, x.ndim)) for term in (dy, _times(dy, unit))]
    offset, slope = (elementwise(lambda t: t / count, total(_times(s, weight), [2])) for s in sums)
    dx = elementwise(_input_gradient, _times(dy, weight), unit, rstd, offset, slope)
    dbias, dweight = (reshape(total(s, [0]), [channels]) for s in sums)
    return reshape(dx, shape), dweight, dbias


def _input_gradient(g: Scalar, unit: Scalar, rstd: Scalar, offset: Any, slope: Scalar) -> Scalar:
    """`g` is the gradient of `unit`. `offset` and `slope` are the means of g and of g·unit."""
    return ((g if offset is None else g - offset) - unit * slope) * rstd


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else elementwise(operator.mul, x, widen(factor))
