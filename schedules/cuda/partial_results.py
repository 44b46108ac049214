"""Splits a reduction with few results among many blocks. A second launch combines their parts."""

from te_ops._fusion.blocks import with_partials
from te_ops._ir.index import Axis
from te_ops._ir.nest import Nest
from te_ops.schedules.cuda.points import ceil_div

_PART = -2
# So many steps take about as long as a second launch.
_FEW_STEPS = 4


def part_axis(parts: int) -> Axis:
    return Axis(_PART, parts)


def count_parts(steps: int, tasks: int, blocks: int) -> int:
    """How many parts to cut the steps of each task into, to come near so many blocks."""
    if steps <= _FEW_STEPS or 2 * tasks > blocks:
        return 1
    return ceil_div(steps, ceil_div(steps, blocks // tasks))


def split(nest: Nest, parts: int) -> tuple[Nest, Nest]:
    """The nest that makes partial results, and the one that reduces all that its outputs lack."""
    return with_partials(nest, part_axis(parts))
