"""`as_strided`, where it only reshapes. Global average pooling and its gradient do that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from te_ops._torch_internals.backend import statically_known_true, storage_key, sym_eq
from te_ops.torch._backend.lowerings.stages import reshape
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: The place of each op's offset among its arguments.
_OFFSETS = {aten.as_strided.default: 3, aten.as_strided_scatter.default: 4}


def drop_known_offsets(graph: fx.Graph) -> None:
    """Leave out an offset that is the operand's own. An input's may differ in the next call."""
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    given = {storage_key(x) for x in values if getattr(x, "layout", None) is torch.strided}
    for op, place in _OFFSETS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            x, offset = node.args[0].meta.get("val"), node.args[place:]
            is_made_here = x is not None and storage_key(x) not in given
            if is_made_here and offset == (0,) and statically_known_true(x.storage_offset() == 0):
                node.args = node.args[:place]


def _runs(shape: Sequence[Any], strides: Sequence[Any]) -> list[list[Any]]:
    """The length and the stride of each stretch of axes that take even steps through memory."""
    runs: list[list[Any]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if runs and statically_known_true(runs[-1][1] == extent * stride):
            runs[-1] = [runs[-1][0] * extent, stride]
        elif not statically_known_true(extent == 1):
            runs.append([extent, stride])
    return runs


def _why_not_reshape(out: Result, x: Any, shape: Any, strides: Any, offset: Any) -> str | None:
    is_same = statically_known_true(sym_eq(_runs(shape, strides), _runs(x.shape, x.stride())))
    return None if is_same and offset is None else "it reads a tensor as memory"


def _why_not_whole(out: Result, x: Any, new: Any, *view: Any) -> str | None:
    is_flat = statically_known_true(sym_eq(_runs(x.shape, x.stride()), [[x.numel(), 1]]))
    return _why_not_reshape(out, x, *view) if is_flat else "it reads a tensor as memory"


@lowers(aten.as_strided.default, kind=Kind.VIEW, unless=_why_not_reshape)
def _as_strided(out: Result, x: Tensor, *_: Any) -> Tensor:
    return reshape(x, out.shape)


@lowers(aten.as_strided_scatter.default, unless=_why_not_whole)
def _as_strided_scatter(out: Result, x: Tensor, new: Tensor, *_: Any) -> Tensor:
    return reshape(new, out.shape)
