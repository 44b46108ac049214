"""Loop transformations: split, reorder, collapse and merge.

`normalise` puts a nest's axes in memory order, with as few axes as its indices allow.
For `transpose(x, (0, 2, 3, 1))` summed over its first three axes, with x in NCHW:

    as written   (c, n, h, w)    x[n·CHW + c·HW + h·W + w]
    sorted       (n, c, h, w)
    collapsed    (n, c, hw)      x[n·CHW + c·HW + hw]
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

from te_ops._ir.expr import Node
from te_ops._ir.index import Axis, Index, flatten, make_axes
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import divides, gcd, hint


def normalise(nest: Nest) -> Nest:
    nest = split(nest, {})
    while factors := _split_that_removes_a_quotient(nest):
        nest = split(nest, factors)
    return sort(nest)


def sort(nest: Nest) -> Nest:
    """Put the axes in memory order, and collapse them."""
    return collapse(_regroup(nest, [[axis] for axis in memory_order(nest)]))


def split(nest: Nest, factors: Mapping[Axis, Sequence[int]]) -> Nest:
    """Split the given axes into factors, slowest first, and drop the axes of extent 1."""
    parts = [[n for n in factors.get(axis, [axis.extent]) if n not in (0, 1)] for axis in nest.axes]
    axes = make_axes(extent for part in parts for extent in part)
    if axes == nest.axes:
        return nest
    fresh = iter(axes)
    flat = [flatten([next(fresh) for _ in part]) for part in parts]
    return nest.reindexed(axes, dict(zip(nest.axes, flat, strict=True)))


def _split_that_removes_a_quotient(nest: Nest) -> dict[Axis, list[int]]:
    """`i // 6` over 24 points is just the outer axis, once i is split into 4 by 6."""
    for index in nest.indices:
        for dividend, divisor in index.quotients():
            for axis in nest.axes:
                inner = divisor // gcd(dividend.coefficient(axis), divisor)
                if inner not in (1, axis.extent) and divides(inner, axis.extent):
                    return {axis: [axis.extent // inner, inner]}
    return {}


def memory_order(nest: Nest) -> list[Axis]:
    """The axes from slowest to fastest in the order that most of the nest's bytes lie in."""
    # A scattered store costs more than a gathered load, so it counts double.
    accesses = [(load.index, load.attr.itemsize, _row_axes(nest, load)) for load in nest.loads]
    accesses += [(write.offset, 2 * write.buffers[0].itemsize, []) for write in nest.writes]
    votes: Counter[tuple[Axis, ...]] = Counter()
    for offset, weight, rows in accesses:
        moving = sorted(
            (axis for axis in nest.axes if axis in offset.axes),
            key=lambda axis: -abs(hint(offset.stride(axis)) or _slope(offset, axis)) or -math.inf,
        )
        votes[(*rows, *moving)] += weight * hint(nest.points(offset.axes.union(rows)))
    order: list[Axis] = []
    for ranked in [*(ranked for ranked, _ in votes.most_common()), nest.axes]:
        _insert_missing(order, ranked)
    return order


def _slope(index: Index, axis: Axis) -> float:
    """The average step. `i // 2` does not move in the first one, and may yet be the fastest."""
    return sum(
        hint(c)
        * (
            atom == axis
            if isinstance(atom, Axis)
            else _slope(atom.dividend, axis) / hint(atom.divisor)
        )
        for atom, c in index.terms
    )


def _row_axes(nest: Nest, load: Node) -> list[Axis]:
    """If a load reads along rows that data picks, as an embedding does, the axes that pick them."""
    picking = load.args[1].axes
    if any(load.index.coefficient(axis) == 1 for axis in load.index.axes - picking):
        return [axis for axis in nest.axes if axis in picking - load.index.axes]
    return []


def _insert_missing(order: list[Axis], ranked: Sequence[Axis]) -> None:
    """Add each axis that `order` lacks just after the one that precedes it in `ranked`."""
    position = 0
    for axis in ranked:
        if axis not in order:
            order.insert(position, axis)
        position = order.index(axis) + 1


def collapse(nest: Nest) -> Nest:
    """Merge neighbouring axes that every index steps through as one."""
    sums = {s for index in nest.indices for s in [index, *(q.dividend for q in index.quotients())]}
    groups: list[list[Axis]] = []
    for axis in nest.axes:
        outer = groups[-1][-1] if groups else None
        if (
            outer is not None
            and (outer in nest.reduced) == (axis in nest.reduced)
            and all(s.coefficient(outer) == s.coefficient(axis) * axis.extent for s in sums)
        ):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return _regroup(nest, groups)


def _regroup(nest: Nest, groups: Sequence[Sequence[Axis]]) -> Nest:
    """Make one axis of each group. Its fastest member takes over the whole range."""
    axes = make_axes(math.prod(axis.extent for axis in group) for group in groups)
    mapping = dict.fromkeys(nest.axes, Index())
    mapping |= {group[-1]: Index.of(new) for group, new in zip(groups, axes, strict=True)}
    if all(index == Index.of(axis) for axis, index in mapping.items()):
        return nest
    return nest.reindexed(axes, mapping)


def merge(first: Nest, second: Nest) -> Nest | None:
    """One nest that does the work of both, if their axes can be split to match."""
    pieces = refine(*([axis.extent for axis in nest.axes] for nest in (first, second)))
    if pieces is None:
        return None
    first = split(first, dict(zip(first.axes, pieces[0], strict=True)))
    second = split(second, dict(zip(second.axes, pieces[1], strict=True)))
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    return Nest(first.axes, first.writes + second.writes, first.reduced | second.reduced)


def refine(*shapes: Sequence[int]) -> list[list[list[int]]] | None:
    """Factors for each extent that make the shapes equal, if there are any.

    (6, 4) and (2, 12) both become (2, 3, 4).
    """
    spans = [[math.prod(shape[i:]) for i in range(len(shape) + 1)] for shape in shapes]
    cuts = sorted(dict.fromkeys(span for row in spans for span in row), key=hint, reverse=True)
    if any(row[0] != cuts[0] for row in spans) or not all(divides(b, a) for a, b in pairwise(cuts)):
        return None
    factors = [a // b for a, b in pairwise(cuts)]
    return [
        [factors[cuts.index(high) : cuts.index(low)] for high, low in pairwise(row)]
        for row in spans
    ]
