"""A TE tensor during lowering: an expression for its elements, and its buffer if it is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from te_ops._errors import BadValue, Unsupported
from te_ops._frontend.extents import size_of
from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, Buffer, Node
from te_ops._ir.index import Index, dot, make_axes
from te_ops._spec import ITEMSIZE, MAX_RANK, Spec, dense_strides
from te_ops._symbolic.size import Size, fix


def key_of(tensor: Any) -> tuple[Any, int]:
    """A dictionary key for a tensor, which overloads `==` and so cannot be one."""
    return tensor.op, tensor.value_index


def spec_of(tensor: Any, order: Sequence[int] | None = None) -> Spec:
    if str(tensor.dtype) not in ITEMSIZE:
        raise Unsupported(f"tensor {tensor.name!r} has the unsupported dtype {tensor.dtype}")
    if tensor.ndim > MAX_RANK:
        raise BadValue(
            f"tensor {tensor.name!r} has {tensor.ndim} axes, and the limit is {MAX_RANK}"
        )
    shape = [n for n in map(size_of, tensor.shape) if n is not None and n >= 0]
    if len(shape) < tensor.ndim:
        raise BadValue(f"tensor {tensor.name!r} needs fixed sizes of 0 or more, got {tensor.shape}")
    return Spec(map(nonempty_or_zero, shape), str(tensor.dtype), order=order)


def nonempty_or_zero(extent: int) -> int:
    """An axis of a run-time extent has at least one point. An empty one is fixed."""
    if isinstance(extent, Size) and extent < 1:
        return max(fix(extent, "it leaves an axis empty"), 0)
    return max(extent, 0) if not isinstance(extent, Size) else extent


@dataclass(frozen=True)
class Storage:
    """A stored tensor's buffer, and its layout there."""

    buffer: Buffer
    spec: Spec

    @staticmethod
    def of(spec: Spec) -> "Storage":
        return Storage(Buffer(spec.dtype, math.prod(spec.shape)), spec)

    @property
    def offset(self) -> Index:
        strides = dense_strides(self.spec.shape, self.spec.order)
        return dot(map(Index.of, make_axes(self.spec.shape)), strides)

    def load(self, indices: Sequence[Index | Node], mask: Node) -> Node:
        offset, shift = Index(), NO_SHIFT
        strides = dense_strides(self.spec.shape, self.spec.order)
        for index, stride in zip(indices, strides, strict=True):
            if isinstance(index, Index):
                offset += index * stride
            else:
                shift += index * expr.index_value(Index((), stride))
        return expr.load(self.buffer, offset, mask, shift)


@dataclass
class Tensor:
    """A tensor's element as an expression of its own axes."""

    shape: tuple[int, ...]
    element: Node
    storage: Storage | None = None
    copies: dict[tuple[Any, ...], Node] = field(default_factory=dict)

    @staticmethod
    def stored_in(storage: Storage) -> "Tensor":
        return Tensor(storage.spec.shape, expr.load(storage.buffer, storage.offset), storage)
