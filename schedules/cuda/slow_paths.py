"""Finds a nest's uncoalesced accesses, for the `slow:` lines of `explain`."""

from collections.abc import Iterator, Mapping

from te_ops._ir.expr import Buffer
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import hint
from te_ops.schedules.cuda.config import DEFAULT
from te_ops.schedules.cuda.transposing import Transposing
from te_ops.schedules.philox import slow_draws

# Neighbouring threads still share a cache line when their elements are this far apart.
_NEAR = 4


def slow_paths(nest: Nest, names: Mapping[Buffer, str]) -> Iterator[str]:
    fastest = nest.axes[-1]
    transposing = not nest.reduced and Transposing.match(nest, DEFAULT)
    directions = [fastest, transposing.across.axis] if transposing else [fastest]
    for load in nest.loads:
        far_apart = all(abs(hint(load.index.coefficient(axis))) > _NEAR for axis in directions)
        if far_apart or fastest in load.args[1].axes:
            yield f"{names[load.attr]} is read one element at a time"
    for write in nest.writes:
        scattered = all(write.offset.coefficient(axis) != 1 for axis in directions)
        if scattered and write.offset.terms and not write.reducer:
            yield f"{names[write.buffers[0]]} is written one element at a time"
    yield from slow_draws(nest, directions)
