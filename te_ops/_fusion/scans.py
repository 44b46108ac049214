"""Fuses the elementwise work that follows a scan into it.

t[i] = prefix_add(x[i]);  y[i] = t[i] / n   ->   y[i] = prefix_add(x[i]) / n
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir import axes, expr
from te_ops._ir.expr import NO_SHIFT, Buffer
from te_ops._ir.nest import Nest, Stage
from te_ops._ir.remarks import decline
from te_ops._ir.scan import Scan


def fuse_into_scans(stages: Sequence[Stage], visible: Collection[Buffer]) -> list[Stage]:
    """Takes stages as they were lowered, and normalises the scans. `visible` buffers stay written.

    A scan moves down to the first stage that reads it, if it can take on that stage's work.
    """
    readers = Counter(buffer for stage in stages for buffer in stage.reads)

    def is_needed(buffer: Buffer) -> bool:
        return readers[buffer] > 0 or buffer in visible

    unread: list[Scan] = []
    result: dict[Stage, None] = {}
    for stage in stages:
        read = [scan for scan in unread if not stage.reads.keys().isdisjoint(scan.outputs)]
        unread = [scan for scan in unread if scan not in read]
        for scan in reversed(read):
            joined = _join(scan, stage)
            if isinstance(joined, Nest):
                readers.subtract(buffer for buffer in scan.outputs if buffer in stage.reads)
                writes = (w for w in joined.writes if is_needed(w.buffers[0]))
                stage = scan.with_nest(replace(joined, writes=tuple(writes)))
                del result[scan]
            elif is_worth_a_remark(scan):
                decline("fusion into a scan", stage, joined)
        if isinstance(stage, Scan):
            unread.append(stage)
        result[stage] = None
    return [_normalise(stage) if isinstance(stage, Scan) else stage for stage in result]


def _join(scan: Scan, reader: Stage) -> Nest | str:
    """One nest for both, or the reason why there is none."""
    if not isinstance(reader, Nest) or reader.reduced or any(b.size == 0 for b in reader.written):
        return "it is not elementwise"
    writes = {write.buffers[0]: write for write in scan.nest.writes}
    loads = {load: writes[load.attr] for load in reader.loads if load.attr in writes}
    if reader.axes != scan.nest.axes or any(
        load.index != write.offset or load.args[1] is not NO_SHIFT for load, write in loads.items()
    ):
        return "it does not read each of the scan's results in its own place"
    values = {load: write.values[0] for load, write in loads.items()}
    following = reader.map_values(lambda old: expr.replace(old, values))
    return Nest(reader.axes, scan.nest.writes + following.writes)


def _normalise(scan: Scan) -> Scan:
    """A reduced axis is kept apart from its neighbours, as the scanned one must be."""
    nest = axes.sort(axes.split(replace(scan.nest, reduced=frozenset([scan.axis])), {}))
    (axis,) = nest.reduced
    return scan.with_nest(replace(nest, reduced=frozenset()), axis)
