"""The ops that rewrites put in a graph, as cheaper ways to the operands of a quantiser."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from te_ops.ops._quantize import groups
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import elementwise, reshape
from te_ops.torch._backend.lowerings.table import Kind, Result, lowers, primitive

if TYPE_CHECKING:
    from tvm.te import Tensor


@primitive("largest(Tensor x, bool keepdim) -> Tensor")
def largest(x: torch.Tensor, keepdim: bool) -> torch.Tensor:
    return x.abs().amax(-1, keepdim)


@lowers(largest, kind=Kind.REDUCTION)
def _largest(out: Result, x: Tensor, keepdim: bool) -> Tensor:
    return reshape(groups.largest(x), out.shape)


@primitive("extremes(Tensor x, bool keepdim) -> (Tensor, Tensor)")
def extremes(x: torch.Tensor, keepdim: bool) -> Any:
    return x.amin(-1, keepdim), x.amax(-1, keepdim)


@lowers(extremes, kind=Kind.REDUCTION)
def _extremes(out: Any, x: Tensor, keepdim: bool) -> list[Tensor]:
    def with_nan(end: Scalar, other: Scalar) -> Scalar:
        return where(other.equals(other), end, other)

    ends = groups.extremes(x)
    return [reshape(elementwise(with_nan, *pair), out[0].shape) for pair in (ends, ends[::-1])]


@primitive("unscale(Tensor x, Tensor factor) -> Tensor")
def unscale(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """A float32 quotient, which may be off in its last place."""
    return x / factor


@lowers(unscale)
def _unscale(out: Result, x: Tensor, factor: Tensor) -> Tensor:
    def element(x: Scalar, factor: Scalar) -> Scalar:
        # A dead channel's factor may be so small that it has no reciprocal.
        boost = where(factor.maximum(-factor) < 2.0**-100, factor.like(2.0**32), 1.0)
        return x * boost * (1 / (factor * boost))

    return elementwise(element, x, factor)
