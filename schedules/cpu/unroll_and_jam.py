"""Unroll-and-jam of a nest's outermost loop, with the copies far apart in memory.

    for m in 0..8: s[c] += x[m, c] − p[c]   ->   for m in 0..4: s[c] += (x[m, c] − p[c])
                                                                      + (x[m + 4, c] − p[c])

The running sum and the table are then touched half as often, and more reads are in flight.

A run-time extent may leave a few iterations over. A reduction adds those after the others.
"""

from collections.abc import Sequence
from dataclasses import replace

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest, Write
from te_ops._symbolic.size import Size, are_constant, divides, hint
from te_ops.schedules.cpu.accumulator import combine_terms
from te_ops.schedules.cpu.cache_policy import CachePolicy
from te_ops.schedules.cpu.config import Config
from te_ops.schedules.cpu.nontemporal import MIN_RUN_BYTES

_STREAMS = 4
_MAX_NODES = 64
_MIN_POINTS = 1 << 15
_MAX_RESIDUES, _MAX_UNROLLED_NODES = 4, 400


def unroll_factor(nest: Nest, config: Config) -> int:
    """How many copies of the body to jam together."""
    most = _wanted_factor(nest, config) if _is_candidate(nest, config) else 1
    return next((n for n in range(most, 1, -1) if _splits(nest, n)), 1)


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
        return nest.axes[0] in nest.reduced and bool(config.jam or nest.size_hint >= _MIN_POINTS)
    return bool(nest.axes) and (config.jam or 1) > 1


def _splits(nest: Nest, factor: int) -> bool:
    extent = nest.axes[0].extent
    may_leave_some = isinstance(extent, Size) and bool(nest.reduced)
    return (may_leave_some or divides(factor, extent)) and hint(extent) > factor


def _wanted_factor(nest: Nest, config: Config) -> int:
    """Aim at a few streams: a core reads those faster than one, but more evict one another."""
    return config.jam or min(_STREAMS // max(len(nest.streams), 1), _MAX_NODES // len(nest.nodes))


def remainder(nest: Nest, factor: int) -> Nest | None:
    """The iterations that `unroll_and_jam` leaves over. In a call there may be none."""
    if factor == 1 or divides(factor, nest.axes[0].extent):
        return None
    whole, *others = nest.axes
    rest = Axis(whole.position, whole.extent % factor)
    mapping = {axis: Index.of(axis) for axis in others}
    return nest.reindexed(
        [rest, *others], mapping | {whole: Index.of(rest) + (whole.extent - rest.extent)}
    )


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
    return _jammed(copies)


def unroll_residues(nest: Nest, policy: CachePolicy) -> Nest:
    """Write out the short loops that indices divide by, as in the gradient of a strided window.

    With p = 0 and p = 1 written out, (p + 1) // 2 is a number, and the copies share their loads.
    """
    if nest.size_hint < _MIN_POINTS:
        return nest
    quotients = (quotient for index in nest.indices for quotient in index.quotients())
    divided = frozenset().union(*(quotient.dividend.axes for quotient in quotients))
    copies = 1
    for axis in nest.axes[-2::-1]:
        if (
            axis in divided
            and are_constant(axis.extent)
            and copies * axis.extent <= _MAX_RESIDUES
            and len(nest.nodes) * axis.extent <= _MAX_UNROLLED_NODES
            and (not nest.reduced or {axis} < nest.reduced)
            and not _cuts_nontemporal_run(nest, axis, policy)
        ):
            others = {other: Index.of(other) for other in nest.axes if other != axis}
            values = (others | {axis: Index((), i)} for i in range(axis.extent))
            nest = _jammed([nest.reindexed([*others], mapping) for mapping in values])
            copies *= axis.extent
    return nest


def _cuts_nontemporal_run(nest: Nest, axis: Axis, policy: CachePolicy) -> bool:
    return any(
        hint(write.offset.coefficient(axis)) * buffer.itemsize < MIN_RUN_BYTES
        for write in nest.writes
        for buffer in policy.nontemporal.intersection(write.buffers)
        if not write.reducer
    )


def _jammed(copies: Sequence[Nest]) -> Nest:
    writes: list[Write] = []
    for alike in zip(*(copy.writes for copy in copies), strict=True):
        if reducer := alike[0].reducer:
            terms = combine_terms(reducer, [write.values for write in alike])
            writes.append(replace(alike[0], values=tuple(terms)))
        else:
            writes += alike
    return replace(copies[0], writes=tuple(writes))
