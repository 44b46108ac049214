"""Checks of a tensor's values, which a kernel makes as it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import compute, elementwise, widen
from te_ops.torch._backend.lowerings.table import Result, lowers, primitive

if TYPE_CHECKING:
    from tvm.te import Tensor


@primitive(
    "within(Tensor x, int low, int high, str complaint) -> Tensor",
    fake=lambda x, *_: torch.empty_like(x),
)
def within(x: torch.Tensor, low: int, high: int, complaint: str) -> torch.Tensor:
    """A copy of x, if all of it is between the bounds."""
    if not ((low <= x) & (x <= high)).all():
        raise RuntimeError(complaint)
    return x.clone()


@lowers(within)
def _lower_within(out: Result, x: Tensor, low: int, high: int, complaint: str) -> Tensor:
    """A value outside makes an index that is out of bounds, which a kernel reports."""
    table = compute([1], lambda position: Scalar(position).equals(0))

    def element(value: Scalar) -> Scalar:
        is_outside = ~((value >= low) & (value <= high))
        return where(Scalar(table(is_outside.to("int64").expr)), value, low)

    return elementwise(element, widen(x))
