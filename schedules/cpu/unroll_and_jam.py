"""Works on several distant parts of a nest at once, so that they share what stays the same.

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


def copies(nest: Nest, config: Config) -> int:
    """How many parts of the slowest axis to take at once."""
    if not nest.axes or (nest.reduced and nest.axes[0] not in nest.reduced):
        return 1
    most = min(config.jam or _wanted(nest), nest.axes[0].extent // 2)
    return next((n for n in range(most, 1, -1) if nest.axes[0].extent % n == 0), 1)


def _wanted(nest: Nest) -> int:
    """A core reads a few streams faster than one, but more would evict one another."""
    if not nest.reduced or nest.size < _MIN_POINTS:
        return 1
    return max(1, min(_STREAMS // max(len(nest.streams), 1), _MAX_NODES // len(nest.nodes)))


def jam(nest: Nest, count: int) -> Nest:
    if count == 1:
        return nest
    whole, *others = nest.axes
    part = Axis(whole.position, whole.extent // count)
    same = {axis: Index.of(axis) for axis in others}
    parts = [
        nest.reindexed([part, *others], same | {whole: Index.of(part) + i * part.extent})
        for i in range(count)
    ]
    writes: list[Write] = []
    for alike in zip(*(part.writes for part in parts), strict=True):
        if reducer := alike[0].reducer:
            terms = reducer.combine_all([write.values for write in alike])
            writes.append(replace(alike[0], values=tuple(terms)))
        else:
            writes += alike
    return replace(parts[0], writes=tuple(writes))
