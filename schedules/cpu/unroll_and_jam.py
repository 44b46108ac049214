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
    most = _wanted_factor(nest, config) if _is_candidate(nest, config) else 1
    return next((n for n in range(most, 1, -1) if _splits_evenly(nest, n)), 1)


def why_not(nest: Nest, config: Config) -> str | None:
    """Why a nest of the kind that gains by it is not unrolled; None for any other."""
    if not _is_candidate(nest, config) or unroll_factor(nest, config) > 1:
        return None
    if (wanted := _wanted_factor(nest, config)) > 1:
        extent = nest.axes[0].extent
        return f"its outermost loop of {extent} does not split evenly into up to {wanted} loops"
    if config.jam:
        return "the configuration has jam=1"
    if (streams := 2 * len(nest.streams)) > _STREAMS:
        return f"two copies would have {streams} memory streams, and the limit is {_STREAMS}"
    return f"two copies would have {2 * len(nest.nodes)} operations, and the limit is {_MAX_NODES}"


def _is_candidate(nest: Nest, config: Config) -> bool:
    if nest.reduced:
        return nest.axes[0] in nest.reduced and bool(config.jam or nest.size >= _MIN_POINTS)
    return bool(nest.axes) and (config.jam or 1) > 1


def _splits_evenly(nest: Nest, factor: int) -> bool:
    return nest.axes[0].extent % factor == 0 and nest.axes[0].extent > factor


def _wanted_factor(nest: Nest, config: Config) -> int:
    """Aim at a few streams: a core reads those faster than one, but more evict one another."""
    return config.jam or min(_STREAMS // max(len(nest.streams), 1), _MAX_NODES // len(nest.nodes))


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
