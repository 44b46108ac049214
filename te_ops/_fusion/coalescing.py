"""Loop coalescing: makes one axis of a nest's outermost ones, so that a slice can span them.

Group norm's sums have a row for each image and group. Its last pass keeps the two axes apart, since
gamma moves with only one of them:

    for n, g, c, p: y[n, g, c, p] = … gamma[g, c]   ->   for r, c, p: y[r, c, p] = … gamma[r % G, c]
"""

import itertools
import math
import operator
from dataclasses import replace

from te_ops._fusion.partials import with_partials
from te_ops._ir.index import Index, make_axes
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import are_constant

# A partial result stands for at least this many terms.
_MIN_TERMS = 64


def row_counts(nest: Nest) -> list[int]:
    """The points of its outermost two axes, of its outermost three, and so on."""
    extents = itertools.takewhile(are_constant, (axis.extent for axis in nest.axes[:-1]))
    return list(itertools.accumulate(extents, operator.mul))[1:]


def coalesce(nest: Nest, rows: int) -> list[Nest]:
    """The nest with an outermost axis of so many rows, or nothing if it cannot have one.

    If the first of the coalesced axes is reduced, a second nest follows that reduces over it.
    """
    if rows not in (counts := row_counts(nest)):
        return []
    depth = counts.index(rows) + 2
    outer, inner = nest.axes[:depth], nest.axes[depth:]
    finishes = []
    if reduced := nest.reduced.intersection(outer):
        if reduced != {outer[0]} or not are_constant(terms := nest.points(nest.reduced - reduced)):
            return []
        if terms < _MIN_TERMS:
            return []
        partial, finish = with_partials(nest, outer[0])
        nest, finishes = replace(partial, reduced=nest.reduced - reduced), [finish]
    row, *others = axes = make_axes([rows, *(axis.extent for axis in inner)])
    mapping = dict(zip(inner, map(Index.of, others), strict=True))
    for i, axis in enumerate(outer):
        faster = math.prod(axis.extent for axis in outer[i + 1 :])
        mapping[axis] = (
            Index.of(row) // faster - Index.of(row) // (faster * axis.extent) * axis.extent
        )
    return [nest.reindexed(axes, mapping), *finishes]
