"""Unroll-and-jam of a nest's outermost loop, with the copies far apart in memory.

    for m in 0..8: s[c] += x[m, c] − p[c]   ->   for m in 0..4: s[c] += (x[m, c] − p[c])
                                                                      + (x[m + 4, c] − p[c])

The running sum and the table are then touched half as often, and more reads are in flight.
"""

from dataclasses import replace

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Write
from te_ops.schedules.cpu.config import Config

_STREAMS = 4
_MAX_NODES = 64
_MIN_POINTS = 1 << 15


def unroll_factor(nest: Nest, config: Config) -> int:
    """How many copies of the body to jam together: a divisor of the outermost extent."""
    if not nest.axes or (nest.reduced and nest.axes[0] not in nest.reduced):
        return 1
    most = min(config.jam or _default_factor(nest), nest.axes[0].extent // 2)
    return next((n for n in range(most, 1, -1) if nest.axes[0].extent % n == 0), 1)


def _default_factor(nest: Nest) -> int:
    """Aim at a few streams: a core reads those faster than one, but more evict one another."""
    if not nest.reduced or nest.size < _MIN_POINTS:
        return 1
    return max(1, min(_STREAMS // max(len(nest.streams), 1), _MAX_NODES // len(nest.nodes)))


def unroll_and_jam(nest: Nest, factor: int) -> Nest:
    if factor == 1:
        return nest
    whole, *others = nest.axes
    shortened = Axis(whole.position, whole.extent // factor)
    same = {axis: Index.of(axis) for axis in others}
    copies = [
        nest.reindexed(
            [shortened, *others], same | {whole: Index.of(shortened) + i * shortened.extent}
        )
        for i in range(factor)
    ]
    writes: list[Write] = []
    for alike in zip(*(copy.writes for copy in copies), strict=True):
        if reducer := alike[0].reducer:
            terms = reducer.combine_all([write.values for write in alike])
            writes.append(replace(alike[0], values=tuple(terms)))
        else:
            writes += alike
    return replace(copies[0], writes=tuple(writes))
