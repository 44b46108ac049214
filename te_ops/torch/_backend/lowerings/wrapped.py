"""Ops from `wrap`. They are TE already, so they fuse with their neighbours like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.results import flatten
from te_ops.torch._backend.lowerings.table import Kind, Result, lowers
from te_ops.torch._bridge.library import drop_disabled
from te_ops.torch._bridge.names import op_as_traced

if TYPE_CHECKING:
    from tvm.te import Tensor

KERNEL = torch.ops.te_ops.kernel.default


# `wrap` has chosen what its backward op reads, so the forward op is never run again.
@lowers(KERNEL, kind=Kind.REDUCTION)
def _kernel(out: Sequence[Result], name: str, tensors: Sequence[Tensor | None]) -> list[Any]:
    return drop_disabled(flatten(op_as_traced(name)(*tensors)))
