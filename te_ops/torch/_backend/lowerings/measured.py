"""Gradients that take the forward op's input only to measure it, so that it need not be saved."""

from typing import Any

import torch

from te_ops._torch_internals.backend import suggested_memory_format
from te_ops.torch._backend.lowerings.promotion import dtype_of
from te_ops.torch._backend.lowerings.table import LOWERINGS, Result, decomposes


def measures_its_input(op: Any) -> None:
    """For an op of `(dy, x, ...)` with a lowering. It is traced with a blank in the place of x."""

    @decomposes(op)
    def with_blank(dy: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
        why_not, out = LOWERINGS[op].unless, Result(x.shape, dtype_of(x), x.device.type)
        is_blank = all(type(stride) is int and stride == 0 for stride in x.stride())
        if is_blank or (why_not and why_not(out, dy, x, *rest)):
            return NotImplemented
        blank = torch.empty_strided(x.shape, [0] * x.ndim, dtype=x.dtype, device=x.device)
        return op(dy, blank, *rest).contiguous(memory_format=suggested_memory_format(x))
