"""Subscripts: NumPy's indexing, and the elements that a `te.compute` reads."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, te

from te_ops._errors import BadType, BadValue
from te_ops._frontend.extents import size_of
from te_ops._frontend.syntax.operands import Expr, extents, is_constant, is_real, operand, resolved
from te_ops._frontend.values import broadcast_load, broadcast_shapes, shape_of
from te_ops._symbolic.size import Size, ceil_div, fix, is_nonnegative, maximum

_WHOLE = ("tirx.floor", "tirx.ceil", "tirx.round", "tirx.nearbyint", "tirx.trunc")


def subscript(tensor: te.Tensor, key: Any) -> Any:
    """`x[...]`: an element if each axis has an index or any is a loop variable; else a tensor."""
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    used = sum(part is not None and part is not ... for part in parts)
    if used > tensor.ndim:
        raise BadValue(f"`{tensor.name}` has {tensor.ndim} axes, got {used} indices")
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    if len(ellipses) > 1:
        raise BadValue("a subscript can have only one `...`")
    if any(isinstance(part, te.Tensor) for part in parts):
        return _gather(tensor, parts, tensor.ndim - used)
    indices = [part for part in parts if _is_index(part)]
    is_element = len(indices) == len(parts) == tensor.ndim
    if is_element or any(map(_has_variable, indices)):
        leading = parts[: len(indices)] if not ellipses or used < tensor.ndim else indices
        if not all(map(_is_index, leading)) or len(parts) - len(ellipses) > len(indices):
            raise BadValue(
                "inside te.compute a subscript reads one element, so each axis needs an index; "
                "slice the tensor before it"
            )
        return te.TensorSlice(tensor, tuple(map(_from_the_start, indices, tensor.shape)))
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (tensor.ndim - used)
    return _view(tensor, parts)


def further_subscript(partial: te.TensorSlice, key: Any) -> Any:
    return subscript(partial.tensor, partial.indices + (key if isinstance(key, tuple) else (key,)))


def element(tensor: te.Tensor, *indices: Any) -> Expr:
    """`x(i, j)` is `x[i, j]`."""
    if len(indices) != tensor.ndim:
        raise BadValue(f"`{tensor.name}` has {tensor.ndim} axes, got {len(indices)} indices")
    return operand(subscript(tensor, indices))


def length(tensor: te.Tensor) -> int:
    if not tensor.ndim:
        raise BadType(f"`{tensor.name}` has no axes, so it has no length and no rows")
    return fix(shape_of(tensor)[0])


def rows(tensor: te.Tensor) -> Iterator[Any]:
    return (subscript(tensor, row) for row in range(length(tensor)))


def further_rows(partial: te.TensorSlice) -> Iterator[Any]:
    if len(partial.indices) == partial.tensor.ndim:
        raise BadType(f"an element of `{partial.tensor.name}` has no rows")
    count = fix(shape_of(partial.tensor)[len(partial.indices)])
    return (further_subscript(partial, row) for row in range(count))


def _is_index(part: Any) -> bool:
    return part is not None and part is not ... and not isinstance(part, slice)


def _part(part: Any) -> Any:
    if not _is_index(part):
        return part
    index = operand(part)
    if isinstance(index, te.Tensor) and not index.ndim and index.dtype != "bool":
        index = index()
    if isinstance(index, te.Tensor) and "int" in str(index.dtype):
        return index
    if index is None or isinstance(index, te.Tensor | bool):
        found = f"{index.dtype} values" if isinstance(index, te.Tensor) else type(part).__name__
        raise BadType(
            f"a subscript takes integers, integer tensors, slices, None and `...`, got {found}; "
            "gather with a tensor or topi.take, and mask with topi.where"
        )
    if is_real(index) and not (isinstance(index, ir.Call) and index.op.name in _WHOLE):
        raise BadType("an index must be an integer, got a float; divide with `//`, or use astype")
    return index


def _has_variable(index: Any) -> bool:
    found: list[Expr] = []
    if not isinstance(index, int):
        tvm_ffi.structural_walk(index, (ir.Var, found.append))
    return any(size_of(variable) is None for variable in found)


def _from_the_start(index: Any, extent: Expr) -> Any:
    """Resolve a negative constant index. Bounds are checked later, once the branch is known."""
    is_negative = _is_position(index) and resolved(index) < 0
    return extent + resolved(index) if is_negative else index


def _is_position(index: Any) -> bool:
    return is_constant(index) and not is_real(index)


def _view(tensor: te.Tensor, parts: Sequence[Any]) -> te.Tensor:
    """`parts` has an index or a slice for each axis, and a None for each new one."""
    shape: list[int] = []
    sources: list[tuple[Any, int, int | None]] = []
    axes = enumerate(shape_of(tensor))
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        axis, extent = next(axes)
        if isinstance(part, slice):
            start, step, count = _span(part, extent)
            sources.append((start, 0 if count in (0, 1) else step, len(shape)))
            shape.append(count)
        elif _is_position(part) and not -extent <= resolved(part) < extent:
            raise BadValue(
                f"index {resolved(part)} is outside axis {axis} of `{tensor.name}`, "
                f"which has {extent}"
            )
        else:
            sources.append((_from_the_start(part, extent), 0, None))

    def read(*at: Expr) -> Expr:
        return tensor(*(i if axis is None else at[axis] * step + i for i, step, axis in sources))

    return te.compute(extents(shape), read, "subscript")


def _gather(tensor: te.Tensor, parts: Sequence[Any], unnamed: int) -> te.Tensor:
    """NumPy's advanced indexing. The indices broadcast, and their axes take the place of the first.

    They come first instead if a slice, a None or `...` stands between two indices.
    """
    chosen = [place for place, part in enumerate(parts) if _is_index(part)]
    indices = [parts[place] for place in chosen]
    if any(_has_variable(index) for index in indices if not isinstance(index, te.Tensor)):
        raise BadValue("inside te.compute a subscript reads one element, so no index is a tensor")
    view = subscript(tensor, tuple(slice(None) if _is_index(part) else part for part in parts))
    axes = [sum(unnamed if part is ... else 1 for part in parts[:place]) for place in chosen]
    shared = broadcast_shapes(*(shape_of(i) for i in indices if isinstance(i, te.Tensor)))
    first = axes[0] if chosen[-1] - chosen[0] < len(chosen) else 0
    others = [n for axis, n in enumerate(shape_of(view)) if axis not in axes]

    def read(*at: Expr) -> Expr:
        point, place = at[first : first + len(shared)], [*at[:first], *at[first + len(shared) :]]
        for axis, i in zip(axes, indices, strict=True):
            place.insert(axis, broadcast_load(i, point, shared) if isinstance(i, te.Tensor) else i)
        return element(view, *place)

    return te.compute(extents([*others[:first], *shared, *others[first:]]), read, "subscript")


def _span(part: slice, extent: int) -> tuple[int, int, int]:
    """The start, the step and the length of `range(extent)[part]`."""
    start, stop, step = map(_limit, (part.start, part.stop, part.step))
    step = 1 if step is None else fix(step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(limit: int | None, default: int) -> int:
        if limit is None:
            return default
        if limit < 0:
            return low if _is_at_most(limit + extent, low) else limit + extent
        return high if _is_at_most(high, limit) else limit

    if step > 0:
        start, stop = clamped(start, low), clamped(stop, high)
        return start, step, maximum(ceil_div(stop - start, step), 0)
    start, stop = clamped(start, high), clamped(stop, low)
    return start, step, maximum(ceil_div(start - stop, -step), 0)


def _is_at_most(a: int, b: int) -> bool:
    """For a caller to whom a tie may go either way, which spares a condition."""
    return is_nonnegative(b - a) or a < b


def _limit(limit: Any) -> int | None:
    limit = resolved(limit)
    try:
        return limit if limit is None or isinstance(limit, Size) else operator.index(limit)
    except TypeError:
        raise BadType(
            "a slice's limits must be integers that are known while tracing; make them attributes, "
            "or read the elements in a te.compute"
        ) from None
