"""Loop fission: takes apart the writes of a nest that sibling fusion has merged.

A core follows only so many streams at once, and has only so many registers, so two light passes
over a block in cache may beat one heavy pass.
"""

from te_ops._ir import axes
from te_ops._ir.expr import Buffer
from te_ops._ir.nest import Nest, Write


def fission(nest: Nest) -> list[Nest]:
    """A nest for each set of arrays that is reduced, and then the elementwise writes.

    Those come last, and stay together if they read an array in common, so that an output may
    still overwrite any input that it is computed from.
    """
    streamed = {write: _streamed(nest, write) for write in nest.writes}
    reductions: dict[frozenset[Buffer], list[Write]] = {}
    plain: dict[frozenset[Buffer], list[Write]] = {}
    for write in sorted(nest.writes, key=lambda write: -len(streamed[write])):
        ours = streamed[write]
        if write.reducer:
            host = next((theirs for theirs in reductions if ours <= theirs), ours)
            reductions.setdefault(host, []).append(write)
        else:
            linked = [theirs for theirs in plain if ours & theirs or ours == theirs]
            joined = [other for theirs in linked for other in plain.pop(theirs)]
            plain[ours.union(*linked)] = [*joined, write]
    parts = [Nest(nest.axes, tuple(writes), nest.reduced) for writes in reductions.values()]
    parts += [Nest(nest.axes, tuple(writes)) for writes in plain.values()]
    return list(map(axes.normalise, parts)) if len(parts) > 1 else [nest]


def _streamed(nest: Nest, write: Write) -> frozenset[Buffer]:
    alone = Nest(nest.axes, (write,))
    return frozenset(buffer for buffer, _ in alone.streams if buffer in alone.reads)
