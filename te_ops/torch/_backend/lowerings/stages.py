"""The TE stages that lowerings are made of."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend import markers
from te_ops._frontend.lazy_tvm import te
from te_ops._frontend.values import broadcast_load, broadcast_shapes, const, dtype_of, shape_of
from te_ops.torch._backend.lowerings.scalar import Scalar, opmath

if TYPE_CHECKING:
    from tvm.te import Tensor


def is_tensor(value: Any) -> bool:
    return isinstance(value, te.Tensor)


def compute(shape: Sequence[int], element: Callable[..., Any], name: str = "compute") -> Tensor:
    """`element` gets an int64 index for each axis, and returns a `Scalar` or a TE expression."""

    def body(*at: Any) -> Any:
        value = element(*at)
        return value.expr if isinstance(value, Scalar) else value

    return te.compute([const(n, "int64") for n in shape], body, name)


def elementwise(formula: Callable[..., Scalar], *operands: Any, name: str = "map") -> Tensor:
    """The formula on an element of each tensor, with broadcasting. Other operands pass through."""
    shape = broadcast_shapes(*(shape_of(x) for x in operands if is_tensor(x)))

    def element(*at: Any) -> Scalar:
        loads = (Scalar(broadcast_load(x, at, shape)) if is_tensor(x) else x for x in operands)
        return formula(*loads)

    return compute(shape, element, name)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_of(x) == dtype else elementwise(lambda v: v.to(dtype), x, name="cast")


def stored(x: Tensor) -> Tensor:
    """x, computed once into memory, in however many passes it is read."""
    return te.compute(x.shape, lambda *at: x(*at), "stored", tag=markers.STORED)


def widen(x: Tensor) -> Tensor:
    return cast(x, opmath(dtype_of(x)))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    if shape_of(x) == tuple(shape):
        return x
    return compute(shape, lambda *at: broadcast_load(x, at, shape), "broadcast")


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """ATen's `dim` argument as sorted axes. None and [] mean all, and a 0-d tensor has none."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in dims) if x.ndim else []


def reduce(reducer: Any, x: Tensor, axes: Sequence[int], *, keepdim: bool = True) -> Tensor:
    """`reducer` is such as `te.sum`."""
    if not axes:
        return x
    shape = shape_of(x)
    inner = {a: te.reduce_axis((const(0, "int64"), const(shape[a], "int64")), "k") for a in axes}
    kept = [a for a in range(x.ndim) if keepdim or a not in axes]

    def element(*at: Any) -> Any:
        index = dict(zip(kept, at, strict=True)) | inner
        return reducer(x(*(index[a] for a in range(x.ndim))), axis=[*inner.values()])

    return compute([1 if a in axes else shape[a] for a in kept], element, "reduce")


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    old = shape_of(x)
    if old == tuple(shape):
        return x

    def element(*at: Any) -> Any:
        index: list[Any] = []
        for ours, theirs in _matching_runs(shape, old):
            flat = const(0, "int64")
            for axis in ours:
                flat = flat * const(shape[axis], "int64") + at[axis]
            index += _unravel(flat, [old[axis] for axis in theirs])
        return x(*index)

    return compute(shape, element, "reshape")


def _matching_runs(new: Sequence[int], old: Sequence[int]) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements. Only within one is there division."""

    def ends(shape: Sequence[int]) -> dict[int, int]:
        found, size = {1: 0}, 1
        for axis, extent in enumerate(shape, 1):
            size *= extent
            found[size] = axis
        return found

    ours, theirs = ends(new), ends(old)
    cuts = [(0, 0), *((ours[n], theirs[n]) for n in ours if n in theirs), (len(new), len(old))]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def _unravel(flat: Any, shape: Sequence[int]) -> list[Any]:
    index = []
    for extent in (const(n, "int64") for n in shape[:0:-1]):
        index.append(flat % extent)
        flat = flat // extent
    return [flat, *index[::-1]] if shape else []
