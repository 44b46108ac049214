"""Scatters at indices that are data.

TOPI flattens the indices unchecked, so a bad one lands in another row, and applies the updates in
one serial loop. Here ordinary stages check the indices, and our own scatter does the rest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tvm import te, tirx

from te_ops._errors import BadValue
from te_ops._frontend.scatter import scatter
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    axis_of,
    cast,
    checked,
    compute,
    index,
    number,
    replaced,
    require_shape,
    wide,
)
from te_ops._frontend.values import broadcast_load, broadcast_shapes, dtype_of, shape_of
from te_ops._spec import is_float
from te_ops._symbolic.size import equal

_COMBINE = {"add": tirx.Add, "mul": tirx.Mul, "min": tirx.Min, "max": tirx.Max}


class _Updates(NamedTuple):
    """For an element of the data, there is an update at each point of `counts`."""

    counts: Sequence[int]
    #: The index of an update, given the element's and that point.
    source: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
    #: For each scattered axis, the checked positions. Their axes are the first of the updates'.
    positions: Mapping[int, Any]

    def reduced(self, how: str, shape: Sequence[int], terms: Any, name: str) -> Any:
        def term(at: Sequence[Any], point: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
            source = self.source(at, point)
            places = {axis: p(*source[: p.ndim]) for axis, p in self.positions.items()}
            return terms(*source[: terms.ndim]), places

        return scatter(how, shape, self.counts, term, name)


def _unflattened(position: Any, shape: Sequence[int]) -> list[Any]:
    places = []
    for extent in reversed(shape[1:]):
        places.append(position % index(extent))
        position = position // index(extent)
    return [position, *reversed(places)]


def _flat(places: Sequence[Any], shape: Sequence[int]) -> Any:
    pairs = zip(places, shape, strict=True)
    return reduce(lambda position, pair: position * index(pair[1]) + pair[0], pairs, index(0))


def _scatter(name: str, x: Any, where: _Updates, updates: Any, how: str) -> Any:
    if how != "update" and how not in _COMBINE:
        raise BadValue(f"the reduction must be one of {['update', *_COMBINE]}, got {how!r}")
    shape, dtype = shape_of(x), dtype_of(x)
    if 0 in shape_of(updates):
        return x
    if 0 in shape:
        raise BadValue(f"there is no place for an update in the shape {shape}")
    updates = cast(updates, dtype)
    if how == "update":
        return _overwritten(name, x, where, updates)
    running = "int64" if dtype == "bool" else wide(dtype)
    totals = where.reduced(how, shape, cast(updates, running), name)

    def element(*at: Any) -> Any:
        return _COMBINE[how](x(*at).astype(running), totals(*at)).astype(dtype)

    return compute(shape, element, name)


def _overwritten(name: str, x: Any, where: _Updates, updates: Any) -> Any:
    """The last update wins: a scatter finds its number, and a gather fetches it."""
    model, first = next(iter(where.positions.values())), min(where.positions)
    # The axes that the positions do not depend on have the same winners.
    rank = model.ndim - len(where.counts) + len(where.positions)
    span = slice(first, first + len(where.counts))
    numbers = compute(shape_of(model), lambda *at: _flat(at[span], where.counts), name)
    winners = where.reduced("max", shape_of(x)[:rank], numbers, name)

    def element(*at: Any) -> Any:
        winner = winners(*at[:rank])
        # The clamps prove the indices in range, which saves a check.
        pairs = zip(_unflattened(winner, where.counts), where.counts, strict=True)
        point = [te.max(te.min(place, index(n - 1)), index(0)) for place, n in pairs]
        return te.if_then_else(winner >= 0, updates(*where.source(at, point)), x(*at))

    return compute(shape_of(x), element, name)


@repairs("scatter_elements")
def _scatter_elements(stock: Stock, x: Any, indices: Any, updates: Any, axis: Any, how: str) -> Any:
    axis, shape, given = axis_of(x, axis), shape_of(x), shape_of(indices)
    for what, found, free in (("data", shape, axis), ("updates", shape_of(updates), None)):
        if len(found) != len(given) or any(i != free and n > found[i] for i, n in enumerate(given)):
            raise BadValue(f"indices of the shape {given} do not fit in {what} of {found}")
    position, name = checked(shape[axis], "scatter_elements"), "scatter_elements"
    whole = replaced(shape, axis, given[axis])

    def padded(element: Callable[..., Any], fill: Any) -> Any:
        """The indices may cover only a corner of the data."""

        def choice(*at: Any) -> Any:
            inside = [i < index(n) for i, n, m in zip(at, given, whole, strict=True) if n != m]
            return te.if_then_else(te.all(*inside), element(*at), fill) if inside else element(*at)

        return compute(whole if 0 not in given else given, choice, name)

    positions = padded(lambda *at: position(indices(*at)), index(-1))
    where = _Updates([given[axis]], lambda at, k: replaced(at, axis, *k), {axis: positions})
    used = padded(updates, number(0, dtype_of(updates)))
    if how != "mean":
        return _scatter(name, x, where, used, how)
    # TOPI halves after each update, which is the mean only if no index repeats.
    dtype = dtype_of(x)
    total = wide(dtype) if is_float(dtype) or dtype == "uint64" else "int64"
    sums = _scatter(name, cast(x, total), where, used, "add")
    ones = [compute(shape_of(like), lambda *_: number(1, "int64"), name) for like in (x, used)]
    counts = cast(_scatter(name, ones[0], where, ones[1], "add"), total)
    divide = tirx.Div if is_float(dtype) else tirx.FloorDiv
    return compute(shape, lambda *at: divide(sums(*at), counts(*at)).astype(dtype), name)


def _scatter_rows(
    name: str, x: Any, given: Sequence[int], places: Sequence[Any], updates: Any, how: str
) -> Any:
    """`places` give the index on each of the first axes of x, at each point of `given`."""
    if not given or not places:
        # A scatter needs an axis of terms, and one to scatter along.
        def lifted(tensor: Any) -> Any:
            return compute((1, *shape_of(tensor)), lambda _, *at: tensor(*at), name)

        later = [lambda _, *at, place=place: place(*at) for place in places]
        rows = _scatter_rows(
            name, lifted(x), (1, *given), [lambda *_: index(0), *later], lifted(updates), how
        )
        return compute(shape_of(x), lambda *at: rows(0, *at), name)

    def positions(place: Any, extent: int) -> Any:
        position = checked(extent, name)
        return compute(given, lambda *at: position(place(*at)), name)

    found = dict(enumerate(map(positions, places, shape_of(x))))
    where = _Updates(given, lambda at, point: (*point, *at[len(places) :]), found)
    return _scatter(name, x, where, updates, how)


@repairs("scatter_nd")
def _scatter_nd(stock: Stock, x: Any, indices: Any, updates: Any, how: str) -> Any:
    shape = shape_of(x)
    if not indices.ndim or shape_of(indices)[0] > x.ndim:
        raise BadValue(f"indices of the shape {shape_of(indices)} do not fit in data of {shape}")
    depth, *given = shape_of(indices)
    require_shape(updates, (*given, *shape[depth:]), "the updates")
    places = [lambda *at, axis=axis: indices(axis, *at) for axis in range(depth)]
    return _scatter_rows("scatter_nd", x, given, places, updates, how)


@repairs("index_put")
def _index_put(stock: Stock, x: Any, indices: Any, values: Any, accumulate: Any) -> Any:
    indices, shape = [indices] if isinstance(indices, te.Tensor) else list(indices), shape_of(x)
    if not 0 < len(indices) <= x.ndim:
        raise BadValue(f"{len(indices)} index tensors do not fit in data of {shape}")
    given = broadcast_shapes(*map(shape_of, indices))
    needed, own = (*given, *shape[len(indices) :]), shape_of(values)
    # TOPI also takes one value for each index as a flat list.
    is_flat = len(own) == 1 < len(needed) and equal(own[0], math.prod(needed))
    pairs = zip(own[::-1], needed[::-1], strict=False)
    fits = len(own) <= len(needed) and all(equal(n, m) or equal(n, 1) for n, m in pairs)
    if not is_flat and not fits:
        raise BadValue(f"values of the shape {own} do not broadcast to {needed}")

    def value(*at: Any) -> Any:
        return values(_flat(at, needed)) if is_flat else broadcast_load(values, at, needed)

    places = [lambda *at, tensor=tensor: broadcast_load(tensor, at, given) for tensor in indices]
    updates, how = compute(needed, value, "index_put"), "add" if accumulate else "update"
    return _scatter_rows("index_put", x, given, places, updates, how)
