"""Horizontal fusion: orders the stages, and merges independent nests of one size."""

import bisect
import graphlib
from collections.abc import Iterable, Sequence

from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir import axes
from te_ops._ir.expr import Buffer
from te_ops._ir.nest import LOOKAHEAD, Nest, Stage
from te_ops._ir.remarks import decline

# A nest with fewer points than this share of the largest is not worth a remark.
_REMARK_SHARE = 1 / 16


def merge_siblings(stages: Sequence[Stage]) -> list[Stage]:
    """The merged stages. The smallest ready one runs first, so large ones get ready together."""
    needs = _dependencies(stages)
    _postpone_to_shared_reads(needs)
    order = graphlib.TopologicalSorter(needs)
    order.prepare()
    ranks = {stage: (*_priority(stage), position) for position, stage in enumerate(stages)}
    merged: list[Stage] = []
    ready: list[Stage] = []
    while order.is_active():
        for stage in order.get_ready():
            bisect.insort(ready, stage, key=ranks.__getitem__)
        group, members = ready[0], [ready[0]]
        for other in ready[1:LOOKAHEAD]:
            if isinstance(group, Nest) and isinstance(other, Nest) and other.size == group.size:
                both = axes.merge(group, other)
                if both:
                    group = both
                    members.append(other)
        merged.append(group)
        order.done(*members)
        ready[:LOOKAHEAD] = [stage for stage in ready[:LOOKAHEAD] if stage not in members]
    _remark_on_unmerged(merged)
    return merged


def _remark_on_unmerged(stages: Sequence[Stage]) -> None:
    """Say why each large nest is apart from the last one of its size."""
    least = _REMARK_SHARE * max((stage.size_hint for stage in stages), default=0)
    last: dict[int, tuple[int, Nest]] = {}
    for place, nest in enumerate(stages):
        if isinstance(nest, Nest) and nest.size_hint >= least and is_worth_a_remark(nest):
            start, earlier = last.get(nest.size_hint, (place, nest))
            if 0 < place - start <= LOOKAHEAD and (
                reason := _why_apart(earlier, stages[start + 1 : place], nest)
            ):
                decline("sibling fusion", nest, reason)
            last[nest.size_hint] = place, nest


def _why_apart(earlier: Nest, between: Sequence[Stage], nest: Nest) -> str | None:
    def needs(buffers: Iterable[Buffer]) -> bool:
        derived = set(buffers)
        for stage in between:
            if not derived.isdisjoint(stage.reads):
                derived.update(stage.written)
        return not derived.isdisjoint(nest.reads)

    if needs(b for write in earlier.writes if write.reducer for b in write.buffers):
        return "it needs the result of a reduction in the previous nest of its size"
    if needs(earlier.written):
        return "it needs an array that the previous nest of its size stores"
    theirs, ours = (tuple(axis.extent for axis in n.axes) for n in (earlier, nest))
    if axes.refine(theirs, ours) is None:
        return f"its loops {ours} cannot be split to match the previous nest's {theirs}"
    if not axes.merge(earlier, nest):
        return "it reduces other axes than the previous nest of its size"
    if needs(b for stage in between for b in stage.written):
        return "it needs a stage that runs after the previous nest of its size"
    return None


def _priority(stage: Stage) -> tuple[int, bool]:
    return stage.size_hint, not (isinstance(stage, Nest) and stage.reduced)


def _dependencies(stages: Sequence[Stage]) -> dict[Stage, set[Stage]]:
    writer: dict[Buffer, Stage] = {buffer: stage for stage in stages for buffer in stage.written}
    return {stage: {writer[b] for b in stage.reads if b in writer} for stage in stages}


def _postpone_to_shared_reads(needs: dict[Stage, set[Stage]]) -> None:
    """Delay a large nest until a later pass that reads its data anyway, if that delays no other.

    In batch norm's gradient, Σdy could run beside Σx, but it is free beside Σdy·(x − mean).
    """
    size = max((stage.size_hint for stage in needs), default=0)
    level: dict[Stage, int] = {}
    for stage, sources in needs.items():
        level[stage] = max((level[s] for s in sources), default=0) + (stage.size_hint == size)
    big = [stage for stage in needs if isinstance(stage, Nest) and stage.size_hint == size]
    places = {nest: place for place, nest in enumerate(big)}
    data = {nest: {b for b, _ in nest.streams if b in nest.reads} for nest in big}

    latest = dict.fromkeys(needs, max(level.values(), default=0))
    for stage in reversed(needs):
        if isinstance(stage, Nest) and stage in data:
            for host in big[max(0, places[stage] - LOOKAHEAD) : places[stage] + LOOKAHEAD]:
                in_time = level[stage] < level[host] <= latest[stage]
                if in_time and data[stage] <= data[host] and axes.merge(stage, host):
                    needs[stage] |= needs[host]
                    level[stage] = level[host]
                    break
            latest[stage] = level[stage]
        for source in needs[stage]:
            latest[source] = min(latest[source], latest[stage] - (stage.size_hint == size))
