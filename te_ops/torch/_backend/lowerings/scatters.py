"""Writes at indices that are data."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from te_ops._frontend.values import dtype_of, shape_of
from te_ops.torch._backend.lowerings.gathers import Subscripts, has_mask, wrapped
from te_ops.torch._backend.lowerings.pointwise import why_not_filler
from te_ops.torch._backend.lowerings.positions import (
    Point,
    at_least_1d,
    integer,
    load,
    replaced,
    tabulate,
)
from te_ops.torch._backend.lowerings.promotion import as_dtype, why_not_numbers
from te_ops.torch._backend.lowerings.scalar import Scalar, number, opmath, where
from te_ops.torch._backend.lowerings.stages import (
    broadcast,
    cast,
    elementwise,
    is_tensor,
    reshape,
    stored,
    widen,
)
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, decomposes, lowers
from te_ops.torch._core.tensor_checks import present_value

if TYPE_CHECKING:
    from tvm.te import Tensor


#: So few updates are compared with every position. More pay only if each writes a row.
_FEW, _SHORTEST_ROW = 4, 16


class _Updates(NamedTuple):
    """For each element of the result, there is an update at each point of `counts`."""

    counts: Sequence[int]
    #: From those two points to the update's index among its tensor's.
    source: Callable[[Point, Point], Point]
    #: From those two points to where it goes on each scattered axis. Out of range is nowhere.
    places: Callable[[Point, Point], Mapping[int, Scalar]]
    #: The axes of the result on which the places depend, and the scattered ones.
    axes: Collection[int]

    def totals(self, shape: Sequence[int], terms: Tensor) -> Tensor:
        return self._reduced("add", shape, lambda at, k: load(terms, self.source(at, k)))

    def added(self, x: Tensor, terms: Tensor) -> Tensor:
        dtype = _running(dtype_of(x))
        totals = self.totals(shape_of(x), cast(cast(terms, dtype_of(x)), dtype))
        return elementwise(lambda old, total: old.to(dtype) + total, x, totals)

    def written(self, x: Tensor, new: Tensor) -> Tensor:
        """The last update wins, as in eager on one thread."""
        write = self._compared if _are_few(self.counts) else self._looked_up
        return write(x, cast(new, dtype_of(x)))

    def _compared(self, x: Tensor, new: Tensor) -> Tensor:
        def element(at: Point) -> Scalar:
            value = load(x, at)
            for point in itertools.product(*map(range, self.counts)):
                k = [*map(integer, point)]
                matches = (at[axis].equals(i) for axis, i in self.places(at, k).items())
                is_hit = functools.reduce(operator.and_, matches)
                value = where(is_hit, load(new, self.source(at, k)), value)
            return value

        return tabulate(shape_of(x), element, "scatter")

    def _looked_up(self, x: Tensor, new: Tensor) -> Tensor:
        """A scatter finds the number of each winner, and a gather fetches it."""
        shape = [n if axis in self.axes else 1 for axis, n in enumerate(shape_of(x))]
        count = math.prod(self.counts)
        numbers = reshape(tabulate([count], lambda at: at[0], "numbers"), self.counts)
        winners = self._reduced("max", shape, lambda at, k: load(numbers, k))

        def element(at: Point) -> Scalar:
            winner = load(winners, [i if axis in self.axes else 0 for axis, i in enumerate(at)])
            point: list[Scalar] = []
            rest = winner
            for extent in self.counts[::-1]:
                # The clamps prove the index in range, which saves a check.
                place = rest % extent if len(point) + 1 < len(self.counts) else rest
                point, rest = [place.minimum(extent - 1).maximum(0), *point], rest // extent
            return where(winner >= 0, load(new, self.source(at, point)), load(x, at))

        return tabulate(shape_of(x), element, "scatter")

    def _reduced(
        self, how: str, shape: Sequence[int], term: Callable[[Point, Point], Scalar]
    ) -> Tensor:
        from te_ops._frontend.scatter import scatter

        def plain(axes: Sequence[Any], inner: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
            at, k = [*map(Scalar, axes)], [*map(Scalar, inner[: len(self.counts)])]
            return term(at, k).expr, {axis: i.expr for axis, i in self.places(at, k).items()}

        return scatter(how, shape, self.counts or [1], plain, "scatter")


def _are_few(counts: Sequence[Any]) -> bool:
    return all(type(n) is int for n in counts) and math.prod(counts) <= _FEW


def _why_not_written(counts: Sequence[Any], row: Sequence[Any]) -> str | None:
    """`row` is the shape that follows the last scattered axis."""
    if _are_few(counts) or math.prod(map(present_value, row)) >= _SHORTEST_ROW:
        return None
    return "PyTorch is faster at writing many single elements"


def _running(dtype: str) -> str:
    return "int64" if dtype == "bool" else opmath(dtype)


def _checked(index: Tensor, extent: int) -> Tensor:
    """The same positions. The kernel checks them because they are looked up in a table."""
    table = tabulate([extent], lambda at: at[0], "positions")
    return elementwise(lambda position: load(table, [position]), index)


def _rows(index: Tensor, axis: int) -> _Updates:
    return _Updates(
        shape_of(index),
        lambda at, k: replaced(at, axis, *k),
        lambda at, k: {axis: load(index, k)},
        [axis],
    )


def _scales_by_frequency(out: Result, *arguments: Any) -> str | None:
    return "it scales by frequency" if arguments[-1] else None


@lowers(aten.embedding_dense_backward.default, kind=Kind.REDUCTION, unless=_scales_by_frequency)
def _embedding_backward(
    out: Result, dy: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    def row(given: Scalar) -> Scalar:
        given = integer(given)
        return given if padding == -1 else where(given.equals(padding), -1, given)

    return _rows(elementwise(row, ids), 0).totals(out.shape, widen(stored(dy)))


def _along(x: Tensor, dim: int, index: Tensor) -> _Updates:
    """For `index_add` and `index_copy`."""
    dim %= x.ndim
    return _rows(_checked(at_least_1d(index), shape_of(x)[dim]), dim)


def _has_other_rank(out: Result, x: Any, dim: int, index: Any, source: Any, **_: Any) -> str | None:
    return None if x.ndim == source.ndim > 0 else "it scatters a 0-d tensor"


@lowers(aten.index_add.default, kind=Kind.REDUCTION, unless=_has_other_rank)
def _index_add(
    out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any
) -> Tensor:
    if alpha != 1:
        scale = number(alpha, out.dtype).to(_running(out.dtype))
        source = elementwise(lambda term: term.to(scale.dtype) * scale, source)
    return _along(x, dim, index).added(x, source)


def _why_not_copied(out: Result, x: Any, dim: int, index: Any, source: Any) -> str | None:
    reason = _has_other_rank(out, x, dim, index, source)
    return reason or _why_not_written(index.shape, x.shape[dim % x.ndim + 1 :])


@lowers(aten.index_copy.default, kind=Kind.REDUCTION, unless=_why_not_copied)
def _index_copy(out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along(x, dim, index).written(x, source)


def _why_not_filled(out: Result, x: Any, dim: int, index: Any, value: Any) -> str | None:
    if index.dtype is not torch.int64 or not x.ndim:
        return "its operands have unusual dtypes or shapes"
    return why_not_filler(out, value)


@lowers(
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    kind=Kind.REDUCTION,
    unless=_why_not_filled,
)
def _index_fill(out: Result, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Unlike `index_copy`, it counts a negative index from the end."""
    index, extent = at_least_1d(index), out.shape[dim]
    ones = tabulate(shape_of(index), lambda at: number(1, "int32"), "ones")
    hits = _rows(_checked(wrapped(index, extent), extent), 0).totals([extent], ones)
    hits = reshape(hits, replaced([1] * x.ndim, dim % x.ndim, extent))
    return elementwise(
        lambda n, new, old: where(n > 0, as_dtype(new, out.dtype), old), hits, value, x, name="fill"
    )


def _why_not_put(out: Result, x: Any, indices: Any, values: Any, accumulate: bool) -> str | None:
    if (reason := has_mask(out, x, indices)) or accumulate:
        return reason
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    counts = [index.numel() for index in given.values()]
    return _why_not_written(counts, x.shape[max(given) + 1 :])


@lowers(
    aten.index_put.default, aten._unsafe_index_put.default, kind=Kind.REDUCTION, unless=_why_not_put
)
def _index_put(
    out: Result, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given = Subscripts.of(x, indices)
    positions = {axis: _checked(p, out.shape[axis]) for axis, p in given.positions.items()}
    updates = _Updates(
        given.shape,
        given.in_result,
        lambda at, k: {axis: load(p, k) for axis, p in positions.items()},
        positions,
    )
    shape = given.in_result(out.shape, given.shape)
    values = broadcast(reshape(values, shape_of(values)[max(values.ndim - len(shape), 0) :]), shape)
    return (updates.added if accumulate else updates.written)(x, values)


@decomposes(aten.index_put.default)
def _assign_under_mask(x: Any, indices: Any, value: Any, accumulate: bool = False) -> Any:
    """`x[mask] = number` needs no positions."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype is not torch.bool or accumulate or value.ndim:
        return NotImplemented
    if (mask.device, value.dtype, mask.shape) != (x.device, x.dtype, x.shape[: mask.ndim]):
        return NotImplemented
    return aten.copy(x, torch.where(mask[(...,) + (None,) * (x.ndim - mask.ndim)], value, x))


def _elements(x: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[_Updates, Tensor]:
    """For `scatter`, whose index may be shorter than the other tensors along any axis."""
    index, source, dim = at_least_1d(index), at_least_1d(source), dim % x.ndim
    own = shape_of(index)
    shape = replaced(shape_of(x), dim, own[dim])

    def extended(tensor: Tensor, rest: int) -> Tensor:
        def element(at: Point) -> Scalar:
            inside = functools.reduce(operator.and_, map(operator.lt, at, own))
            return where(inside, load(tensor, at), rest)

        return tabulate(shape, element, "extended")

    places = extended(_checked(index, shape_of(x)[dim]), -1)
    updates = _Updates(
        [own[dim]],
        lambda at, k: replaced(at, dim, *k),
        lambda at, k: {dim: load(places, replaced(at, dim, *k))},
        range(x.ndim),
    )
    return updates, extended(source, 0)


@lowers(aten.scatter_add.default, kind=Kind.REDUCTION)
def _scatter_add(out: Result, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    updates, terms = _elements(x := at_least_1d(x), dim, index, source)
    return reshape(updates.added(x, terms), out.shape)


@decomposes(aten.scatter_reduce.two)
def _scatter_sum(
    x: Any, dim: int, index: Any, source: Any, how: str, include_self: bool = True
) -> Any:
    is_plain = how == "sum" and include_self
    return aten.scatter_add(x, dim, index, source) if is_plain else NotImplemented


def _why_not_value(out: Result, x: Any, dim: int, index: Any, source: Any) -> str | None:
    count = index.shape[dim] if index.ndim else 1
    return why_not_numbers(out.dtype, source) or _why_not_written([count], [])


@lowers(aten.scatter.src, aten.scatter.value, kind=Kind.REDUCTION, unless=_why_not_value)
def _scatter(out: Result, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not is_tensor(value := source):
        source = tabulate(shape_of(index), lambda at: number(value, out.dtype), "value")
    updates, new = _elements(x := at_least_1d(x), dim, index, source)
    return reshape(updates.written(x, new), out.shape)
