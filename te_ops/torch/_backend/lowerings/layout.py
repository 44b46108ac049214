"""The copy that the passes over a graph insert, to give a tensor other strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from te_ops.torch._backend.lowerings.table import Result, lowers, primitive

if TYPE_CHECKING:
    from tvm.te import Tensor


@primitive("restride(Tensor x, int[] order) -> Tensor")
def restride(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A dense copy. `order` lists its axes from the outermost in memory to the innermost."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


@lowers(restride)
def _restride(out: Result, x: Tensor, order: Sequence[int]) -> Tensor:
    return x
